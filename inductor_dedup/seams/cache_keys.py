"""The keys of Inductor's FX-graph cache and AOTAutograd's cache, and hits in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .patching import Patches, find

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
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


def kernels_inside_ops(gm: Any) -> list[Any]:
    """The kernels that torch knows to be inside the ``triton_op`` calls of ``gm``."""
    kernels_of = find("torch._library.triton:get_triton_kernels_for_op")
    kernels = []
    for target in dict.fromkeys(node.target for node in _nodes(gm)):
        if isinstance(target, torch._ops.OpOverloadPacket):
            kernels += [
                k for name in target.overloads() for k in kernels_of(getattr(target, name)._name)
            ]
        elif isinstance(target, torch._ops.OpOverload):
            kernels += kernels_of(target._name)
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


def ignore_side_table_indices(patches: Patches, when: Callable[[Any], bool]) -> None:
    """Hash a graph for AOTAutograd as Inductor's own cache does, if ``when(graph)``."""
    find(f"{_AOT_PICKLER}._reduce_graph_module", "self", "gm")

    def pickler(original: Any, self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(self, gm, *args, **kwargs)
        if when(gm):
            self.dispatch_table[type(gm)] = self._reduce_graph_module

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
