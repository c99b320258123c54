"""Keeps a copy of a graph's input that was taken before a kernel overwrites that input.

Inductor drops copies as no-ops, so whatever uses one later, such as the backward graph or another
input that it is stored in, sees the new values. Torch 2.15 keeps the copy, but its backward graph
may still make it again from the input. No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

import torch

from ...context import Context
from ...support.patching import Patches, find

_PASSES = "torch._inductor.fx_passes.post_grad"


def _hidden() -> None:
    """Stands in for the target of a copy while stock looks for no-ops."""


def keep_copies_of_inputs(context: Context, patches: Patches) -> None:
    """Hide such copies from the pass that removes no-ops."""
    functional = find("torch._higher_order_ops.triton_kernel_wrap:triton_kernel_wrapper_functional")
    must_save = find("torch.utils.checkpoint:CheckpointPolicy.MUST_SAVE")
    no_ops = find(f"{_PASSES}:noop_registry")
    storage = find("torch._inductor.fx_utils:get_node_storage")

    def copies_in(graph: Any) -> dict[Any, Any]:
        if not graph.find_nodes(op="call_function", target=functional):
            return {}
        stores = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        overwritten = {storage(store.args[0]) for store in stores} - {None}
        copies = {}
        for node in graph.nodes if overwritten else ():
            if node.target in no_ops and storage(node) not in overwritten:  # a view is no copy
                where = no_ops[node.target][1]
                source = node.args[where] if isinstance(where, int) else node.all_input_nodes[0]
                if isinstance(source, torch.fx.Node) and storage(source) in overwritten:
                    copies[node] = node.target
        return copies

    def remove(original: Any, graph: Any) -> Any:
        copies = {}
        with context.faults.catching("views"):
            copies = copies_in(graph) if context.enabled() else {}
        for node in copies:
            node.target = _hidden
            node.meta["recompute"] = must_save  # or the backward graph would make it again
        try:
            return original(graph)
        finally:
            for node, target in copies.items():
                node.target = target

    patches.wrap(f"{_PASSES}:remove_noop_ops", remove, "graph")
