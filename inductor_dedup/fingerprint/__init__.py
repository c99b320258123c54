"""Says when two things are the same. Nothing here patches torch or depends on its version."""

from .identities import Analysis, Binary, Declaration, Definition, TuningKey, digest
from .source import Source, describe, describe_fields, source_of
from .values import Fields, IndescribableError, scalar_class

__all__ = [
    "Analysis",
    "Binary",
    "Declaration",
    "Definition",
    "Fields",
    "IndescribableError",
    "Source",
    "TuningKey",
    "describe",
    "describe_fields",
    "digest",
    "scalar_class",
    "source_of",
]
