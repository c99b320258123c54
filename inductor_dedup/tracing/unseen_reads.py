"""Tells whether some code could read more than `reach.py` has found.

Whoever would reuse a result of that code must then run it again.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch

from ..support.dispatch import DEFINITIONS, TORCHS_OPS, op_named, python_kernels
from ..support.inspecting import home_of
from ..support.origins import is_standard, is_users, package_of
from .graphs import fake_function
from .members import instructions_of
from .reach import CachedFunction, Reach

_PURE_MODULES = frozenset(  # of Python's own
    {"builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools"}
    | {"typing", "types", "collections", "dataclasses", "enum", "abc", "contextlib", "numbers"}
    | {"re", "warnings", "logging", "reprlib", "_collections"}
)
_OPEN_ENDED_BUILTINS = frozenset(
    {"getattr", "hasattr", "vars", "dir", "globals", "eval", "exec", "__import__"}
    | {"open", "input", "id", "hash"}
)
_OPEN_ENDED_NAMES = frozenset(
    {"getattr", "hasattr", "attrgetter", "methodcaller", "__dict__", "environ", "getenv"}
    | {"__getattribute__", "__globals__", "__subclasses__", "initial_seed", "knobs"}
    | {"mem_get_info", "memory_allocated", "memory_reserved", "load_library"}
    | {"isEnabledFor", "getEffectiveLevel", "filters", "asdict", "astuple"}
)
_OPEN_ENDED_INSTRUCTIONS = {"IMPORT_NAME": "imports a module", "MATCH_CLASS": "matches a class"}
_FIXED_BY_THE_RELEASE = (*TORCHS_OPS, "c10d_functional::", "fsdp::", "quantized_decomposed::")
_TRACED_KEYS = ("CompositeImplicit", "Functionalize")  # the starts of dispatch keys
_KEYS_OF_A_DEFINITION = ("Autograd", "Autocast")  # which `custom_op` fills from what we can read


def _python_keys(op: str) -> list[str]:
    """The dispatch keys for which ``Library.impl`` has given it a kernel."""
    start = f"{op.replace('::', '/')}/"
    kernels = (each for each in list(python_kernels) if each.startswith(start))
    return [each.removeprefix(start) or "CompositeImplicitAutograd" for each in kernels]


def hides_python(op: str) -> bool:
    """Whether tracing this op may run a kernel from ``Library.impl`` or ``py_impl``."""
    if op.startswith(_FIXED_BY_THE_RELEASE):
        return False
    traced = _TRACED_KEYS if op in DEFINITIONS else (*_TRACED_KEYS, *_KEYS_OF_A_DEFINITION)
    is_registered = any(key.startswith(traced) for key in _python_keys(op))
    return is_registered or any(is_users(home_of(k)) for k in op_named(op).py_kernels.values())


def _hides_its_results(op: str) -> bool:
    """For an op inside another's code, whose results no node of the graph shows."""
    is_theirs = not op.startswith(_FIXED_BY_THE_RELEASE)
    return is_theirs and "Meta" in _python_keys(op) and fake_function(op) is None


def unseen_reads(reach: Reach) -> Iterator[str]:
    """Each way in which the code could, as what follows "the code" in a sentence."""
    yield from (f"uses {name}" for name in reach.names if name in _OPEN_ENDED_NAMES)
    for value in reach.values:
        yield from _about(value)
    for value in reach.unopened:
        is_a_tensor = issubclass(type(value), torch.Tensor)
        what = "tensor that is not an argument" if is_a_tensor else type(value).__name__
        yield f"reads a {what}"
    for op in reach.ops:
        if hides_python(op) or _hides_its_results(op):
            yield f"calls {op}, whose Python we cannot find"


def _about(value: Any) -> Iterator[str]:
    kind = type(value)
    home = value.__module__ if kind is types.BuiltinFunctionType else None
    package = package_of(home or home_of(value))
    if (is_standard(package) and package not in _PURE_MODULES) or package == "numpy":
        yield f"uses {package}"
    elif kind is types.BuiltinFunctionType and package == "builtins":
        if value.__name__ in _OPEN_ENDED_BUILTINS:
            yield f"uses {value.__name__}"
    elif kind is CachedFunction and is_users(home_of(value.__wrapped__)):
        yield f"calls {value.__qualname__}, which keeps its results"
    elif kind is types.FunctionType and is_users(package) and package != "einops":
        for instruction in instructions_of(value.__code__):
            if does := _OPEN_ENDED_INSTRUCTIONS.get(instruction.opname):
                yield f"{does} in {value.__qualname__}"
