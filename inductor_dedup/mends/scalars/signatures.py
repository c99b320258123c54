"""Gives the scalars in a kernel's signature the types that eager Triton would.

Torch 2.11 to 2.14 make a Python float fp64, and before 2.12 a large literal int fails to compile.
No release up to 2.16 gets a large negative int, a float made from sizes or an annotation right.
"""

from __future__ import annotations

import contextvars
import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import sympy

from ...context import Context
from ...support import inductor_config
from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...tracing.sites import Site

_IN_CPP = ("i32", "i64", "fp32")  # all that a C++ wrapper can pass
_IN_PYTHON = (*_IN_CPP, "u32", "u64", "fp64")
# The call site that Inductor is defining, for when it makes the signature.
_site: contextvars.ContextVar[Site | None] = contextvars.ContextVar("site", default=None)


def defining(site: Site) -> AbstractContextManager[None]:
    """Around the definition for ``site``."""
    return scoped(_site, site)


def _type_of(value: Any, *, is_float: bool) -> str | None:
    """Eager Triton's type for a value. None where stock's is right: a bool, a size, or an i32."""
    if is_float or isinstance(value, (float, sympy.Float)):
        return "fp32"
    if isinstance(value, (int, sympy.Integer)) and not -(2**31) <= value < 2**31:
        return "u64" if value >= 2**63 else "i64"
    return None


def correct_types(context: Context, patches: Patches) -> None:
    """Correct each signature as Inductor makes it for a user kernel."""
    scalar = find("torch._inductor.codegen.common:SizeArg")

    def signature(original: Stock, arguments: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        if (site := _site.get()) is None:
            return original(arguments, *args, **kwargs)
        types = {}
        annotated = {}
        with context.faults.catching("scalars"):
            values = {each.name: each.expr for each in arguments if isinstance(each, scalar)}
            for name, value in values.items():
                if kind := _type_of(value, is_float=name in site.symbolic_floats):
                    types[name] = kind
            passable = _IN_CPP if inductor_config.wraps_in_cpp() else _IN_PYTHON
            parameters = (p for p in site.arguments["kernel"].params if p.name in values)
            annotated = {p.name: p.annotation for p in parameters if p.annotation in passable}
            # Stock would fail on these, or guard on them as if they were sizes.
            harmless = sympy.Integer(2)
            arguments = [
                dataclasses.replace(each, expr=harmless) if each.name in types else each
                for each in arguments
            ]
        inferred = {**original(arguments, *args, **kwargs), **types}
        site.inferred_types.update((name, inferred[name]) for name in annotated)
        return {**inferred, **annotated}

    patches.wrap("torch._inductor.codegen.wrapper:signature_to_meta", signature)
