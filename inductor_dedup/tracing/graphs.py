"""Finds the user kernels that an FX graph launches."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime.jit import KernelInterface

from ..support.patching import find

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_LIBRARIES = {"torch", "triton", "numpy", *sys.stdlib_module_names}


def nodes_of(gm: Any) -> Iterator[Any]:
    """The nodes of ``gm`` and of its subgraphs."""
    for module in gm.modules() if gm is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def launched_kernels(gm: Any) -> list[Any]:
    """The kernel at each launch in ``gm`` and its subgraphs, in order."""
    launches = [
        find(f"{_HOPS}:triton_kernel_wrapper_{kind}") for kind in ("mutation", "functional")
    ]
    table = find(f"{_HOPS}:kernel_side_table")
    return [table.get_kernel(n.kwargs["kernel_idx"]) for n in nodes_of(gm) if n.target in launches]


def _code_names(code: types.CodeType) -> list[str]:
    nested = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _code_names(inner))]


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _named_by(function: types.FunctionType) -> list[Any]:
    """What a function's names could stand for, through any chain of the user's modules."""
    names = list(dict.fromkeys(_code_names(function.__code__)))
    found = [*inspect.getclosurevars(function).nonlocals.values()]
    found += map(function.__globals__.get, names)
    opened = set()
    for value in found:  # which grows, by each module once
        if isinstance(value, types.ModuleType) and id(value) not in opened:
            opened.add(id(value))
            found += map(vars(value).get, names if _is_users(value.__name__) else ())
    return found


def _kernels_reached_by(body: Any) -> Iterator[Any]:
    """The kernels that a function could launch, through the user's functions and modules."""
    values, seen = [body], set()
    for value in values:  # which grows, by each function once
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, KernelInterface):
                yield value
            elif isinstance(value, types.FunctionType) and _is_users(value.__module__):
                values += _named_by(value)


def triton_op_name(target: Any) -> str | None:
    """The name of the ``triton_op`` that a node calls, if it calls one."""
    name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", None)
    known = find("torch._library.triton:triton_ops_to_kernels")
    return name if isinstance(name, str) and name in known else None


def kernels_inside_ops(gm: Any) -> list[Any]:
    """The kernels inside the ``triton_op`` calls of ``gm``, which AOTAutograd has yet to open.

    Torch keeps a list, but misses a kernel behind ``torch.library.wrap_triton`` spelt in full.
    """
    known = find("torch._library.triton:triton_ops_to_kernels")
    definitions = find("torch._library.custom_ops:OPDEFS")
    kernels = []
    for target in dict.fromkeys(node.target for node in nodes_of(gm)):
        if name := triton_op_name(target):
            body = getattr(definitions.get(name), "_abstract_fn", None)
            kernels += [*known[name], *_kernels_reached_by(body)]
    return kernels
