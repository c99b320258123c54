"""Keeps the copies that Inductor would drop as no-ops, though a kernel's write would show it.

- A copy of a graph's input that was taken before the graph overwrites that input. Whatever uses it
  later, such as the backward graph or ``previous.copy_(state)``, would see the new values.
  Torch 2.15 keeps the copy, but a host's own pass, such as vLLM's, may still drop it.
  No release up to 2.16 makes this needless.
- A copy that gives a result memory of its own, as in ``y.clone(), y.clone()``. The kernel may come
  after the graph. Needless from torch 2.16, but for a copy of an input that a kernel has written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.graphs import storage_at
from ...tracing.no_ops import copies_that_would_merge
from ...tracing.versions import overwritten_inputs
from .compiles import or_eager

if TYPE_CHECKING:
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver


_PASSES = "torch._inductor.fx_passes.post_grad"
_NO_OPS = find(f"{_PASSES}:noop_registry")


def _copies_in(graph: Graph) -> list[Node]:
    """The nodes that may be mere copies of an input which the graph overwrites."""
    overwritten = overwritten_inputs(graph)
    copies = []
    for node in graph.nodes if overwritten else ():
        if node.target in _NO_OPS and storage_at(node) not in overwritten:  # a view is no copy
            where = _NO_OPS[node.target][1]
            source = node.args[where] if isinstance(where, int) else node.all_input_nodes[0]
            if isinstance(source, Node) and storage_at(source) in overwritten:
                copies.append(node)
    return copies


def _disguised(target: Callable[..., Any]) -> Callable[..., Any]:
    """Does what ``target`` does, but no pass knows it."""

    def kept_copy(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return kept_copy


@contextlib.contextmanager
def _hiding_copies(graph: Graph) -> Iterator[None]:
    with or_eager():
        copies = (*_copies_in(graph), *copies_that_would_merge(graph))
        targets = {node: node.target for node in copies}
    for node, target in targets.items():
        node.target = _disguised(target)
    try:
        yield
    finally:
        for node, target in targets.items():
            node.target = target


def keep_copies(context: Context, patches: Patches) -> None:
    """Hide such copies from Inductor's pass that removes no-ops, and from custom passes."""

    def remove_no_ops(original: Stock, graph: Graph) -> Any:
        with _hiding_copies(graph) if context.enabled() else contextlib.nullcontext():
            return original(graph)

    def apply_pass(
        original: Stock, observer: GraphTransformObserver, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (observer.passname.startswith("post_grad_custom") and context.enabled()):
            return original(observer, *args, **kwargs)
        with _hiding_copies(observer.gm.graph):
            return original(observer, *args, **kwargs)

    patches.wrap(f"{_PASSES}:remove_noop_ops", remove_no_ops, "graph")
    observer = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
    patches.wrap(f"{observer}.apply_graph_pass", apply_pass, "self", "pass_fn")
