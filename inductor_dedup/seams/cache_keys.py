"""The keys of Inductor's FX-graph cache and AOTAutograd's cache, and hits in them."""

from __future__ import annotations

import inspect
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.runtime.jit import KernelInterface

from .patching import Patches, find

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_LIBRARIES = {"torch", "triton", "numpy", *sys.stdlib_module_names}
_INDEX = re.compile(r"\b(kernel_idx|constant_args_idx) = \d+")
_AOT_PICKLER = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCachePickler"


def _nodes(gm: Any) -> Iterator[Any]:
    for module in gm.modules() if gm is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def launched_kernels(gm: Any) -> list[Any]:
    """The kernel at each launch in ``gm`` and its subgraphs, in order."""
    launches = [
        find(f"{_HOPS}:triton_kernel_wrapper_{kind}") for kind in ("mutation", "functional")
    ]
    table = find(f"{_HOPS}:kernel_side_table")
    return [table.get_kernel(n.kwargs["kernel_idx"]) for n in _nodes(gm) if n.target in launches]


def _code_names(code: types.CodeType) -> list[str]:
    nested = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _code_names(inner))]


def _kernels_named_by(value: Any, names: list[str], seen: set[int]) -> Iterator[Any]:
    """The kernels that a function could launch, through the user's functions and modules."""
    if isinstance(value, types.ModuleType):
        package = value.__name__.partition(".")[0]
        for name in () if package in _LIBRARIES else names:
            rest = [other for other in names if other != name]
            yield from _kernels_named_by(vars(value).get(name), rest, seen)
    elif id(value) in seen:
        return
    elif isinstance(value, KernelInterface):
        seen.add(id(value))
        yield value
    elif isinstance(value, types.FunctionType):
        seen.add(id(value))
        if str(value.__module__).partition(".")[0] not in _LIBRARIES:
            names = _code_names(value.__code__)
            cells = inspect.getclosurevars(value).nonlocals.values()
            for member in (*cells, *map(value.__globals__.get, names)):
                yield from _kernels_named_by(member, names, seen)


def kernels_inside_ops(gm: Any) -> list[Any]:
    """The kernels inside the ``triton_op`` calls of ``gm``, which AOTAutograd has yet to open.

    Torch keeps a list, but misses a kernel behind ``torch.library.wrap_triton`` spelt in full.
    """
    known = find("torch._library.triton:triton_ops_to_kernels")
    definitions = find("torch._library.custom_ops:OPDEFS")
    kernels = []
    for target in dict.fromkeys(node.target for node in _nodes(gm)):
        name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", None)
        if isinstance(name, str) and name in known:
            body = getattr(definitions.get(name), "_abstract_fn", None)
            kernels += [*known[name], *_kernels_named_by(body, [], set())]
    return kernels


def extend_keys(patches: Patches, extra: Callable[[Any], object]) -> None:
    """Add ``extra(graph)`` to both keys, unless it is None."""

    def details(original: Any, self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(self, gm, *args, **kwargs)
        if (value := extra(gm)) is not None:
            self.inductor_dedup = value

    patches.wrap("torch._inductor.codecache:FxGraphHashDetails.__init__", details, "self", "gm")


def is_inference(gm: Any) -> bool:
    """Whether ``gm``, as Dynamo traced it, certainly gets no backward graph."""
    for node in _nodes(gm):
        if node.op in ("call_function", "call_method"):
            name = str(getattr(node.target, "__name__", node.target))
            if "grad" in name or "inference_mode" in name or node.kwargs.get("requires_grad"):
                return False  # it may turn gradients on
        elif node.op != "output" and torch.is_grad_enabled():
            value = node.meta.get("example_value", node.meta.get("val"))
            if value is None or getattr(value, "requires_grad", False):
                return False
    return True


def _without_indices(reduced: Any) -> Any:
    """A graph module's pickle form, with the side table's indices taken out of its code."""
    if isinstance(reduced, tuple):
        return tuple(map(_without_indices, reduced))
    if isinstance(reduced, dict) and isinstance(reduced.get("_code"), str):
        return {**reduced, "_code": _INDEX.sub("", reduced["_code"])}
    return reduced


def ignore_side_table_indices(patches: Patches, when: Callable[[Any], bool]) -> None:
    """Leave the indices out of AOTAutograd's key, as Inductor's does, if ``when(graph)``."""
    own_reducer = "_reduce_graph_module_for_cache_key"  # in later releases

    def pickler(original: Any, self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(self, gm, *args, **kwargs)
        if not when(gm):
            return
        if reduce := getattr(type(self), own_reducer, None):
            this = weakref.proxy(self)
            setattr(self, own_reducer, lambda module: _without_indices(reduce(this, module)))
        else:
            self.dispatch_table[type(gm)] = lambda module: _without_indices(module.__reduce__())

    patches.wrap(f"{_AOT_PICKLER}.__init__", pickler, "self", "gm")


def on_hit(patches: Patches, hit: Callable[[], None]) -> None:
    """Call ``hit`` when a graph that holds user kernels is loaded from a cache."""

    def post_compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if "custom_kernel=True" in getattr(result[0], "source_code", ""):
            hit()
        return result

    patches.wrap(
        "torch._inductor.codecache:FxGraphCache.cache_hit_post_compile", post_compile, "graph"
    )
