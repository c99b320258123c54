"""Saves for the backward pass what a graph has computed from an input that it then overwrites.

To save memory, the backward graph computes cheap values again from the graph's inputs. It would
read what a kernel or an op has written there since.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.graphs import backward_nodes, storage_at
from ...tracing.versions import overwritten_inputs
from .compiles import or_eager

_OLD_VALUE = "inductor_dedup_old_value"  # in a node's meta
_PARTITIONERS = "torch._functorch.partitioners"
_MUST_SAVE = find("torch.utils.checkpoint:CheckpointPolicy.MUST_SAVE")


def _readers_of_old_values(graph: Graph) -> list[Node]:
    """The forward pass's ops that read an overwritten input, or a view of it.

    One in a checkpoint has a policy already, and eager mode too runs it again on the new values.
    """
    if not (overwritten := overwritten_inputs(graph)):
        return []
    backward = backward_nodes(graph)
    return [
        node
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and "recompute" not in node.meta
        and node not in backward
        and not isinstance(node.meta.get("val"), torch.SymInt)
        and storage_at(node) not in overwritten
        and not overwritten.isdisjoint(map(storage_at, node.all_input_nodes))
    ]


def never_compute_again(context: Context, patches: Patches) -> None:
    """Act where each of torch's partitioners marks what it must save."""

    def mark(original: Stock, joint: GraphModule) -> None:
        original(joint)
        with or_eager():
            for node in _readers_of_old_values(joint.graph) if context.enabled() else ():
                node.meta.update({"recompute": _MUST_SAVE, _OLD_VALUE: True})

    def choose(original: Stock, joint: Graph, facts: object, memory_budget: float = 1) -> Any:
        """With no budget at all, older releases save only the inputs, whatever is marked."""
        if memory_budget == 0 and any(_OLD_VALUE in node.meta for node in joint.nodes):
            memory_budget = sys.float_info.epsilon
        return original(joint, facts, memory_budget)

    patches.wrap(f"{_PARTITIONERS}:force_save_bw_mutation_src", mark, "joint_module")
    parameters = "joint_graph", "node_info", "memory_budget"
    patches.wrap(f"{_PARTITIONERS}:choose_saved_values_set", choose, *parameters)
