"""Finds a constant whose class overrides a method, which its copy in a kernel's text would not.

The ``names`` stage rebuilds an enum, a named tuple or a dataclass from its data. A method that is
merely missing raises an error. One that replaces an inherited method, as ``__eq__`` or ``__bool__``
does, would silently give way to that.
"""

from __future__ import annotations

from contextlib import suppress

from ...fingerprint import source_of
from ...support.origins import is_library
from ...tracing.declarations import jit_function
from ...tracing.launch import TracedLaunch
from ..names.module_text import Namespace, UnwritableError

# These have done their work before the launch, or only make text.
_HARMLESS = {"__init__", "__new__", "__post_init__", "__repr__", "__hash__", "_missing_"}


def _override_in(kind: type) -> str | None:
    inherited = {name for base in kind.__mro__ if is_library(base.__module__) for name in dir(base)}
    for owner in kind.__mro__:
        for name, member in vars(owner).items():
            function = getattr(member, "fget", member)
            if not hasattr(function, "__globals__") or name in _HARMLESS:
                continue
            is_generated = function.__code__.co_filename.startswith("<")  # by `dataclass`, say
            if is_generated or is_library(function.__globals__.get("__name__")):
                continue
            if name in inherited or name.startswith("__"):
                return f"{owner.__name__}.{name}"
    return None


def lost_method(launch: TracedLaunch) -> str | None:
    """Why a compiled graph could misread one of the launch's constants, or None."""
    function = jit_function(launch.kernel)
    namespace = Namespace()
    if source_of(function).unique_because:  # or it reads no class of the user's
        namespace.function(function, function.src)
    for value in launch.constexpr_values():
        with suppress(UnwritableError):
            namespace.write(value)
    for kind in namespace.classes:
        if override := _override_in(kind):
            return f"Inductor's copy of the kernel would lack the method {override}"
    return None
