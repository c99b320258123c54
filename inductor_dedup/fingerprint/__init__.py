"""Describes kernels and values by what they are, so that copies compare equal.

Nothing here patches torch or depends on its version.
"""

from .source import describe, describe_fields, source_of
from .values import IndescribableError, scalar_class

__all__ = ["IndescribableError", "describe", "describe_fields", "scalar_class", "source_of"]
