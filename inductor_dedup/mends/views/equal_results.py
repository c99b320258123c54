"""Keeps two results apart that a training graph computes in the same way.

Torch computes equal values once. It spares those that the graph returns, since either may be
overwritten later. But it misses an op with several results, and what a dropped copy was made of.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.graphs import backward_nodes, base_of, returned_storages, storage_at
from .compiles import or_eager

_MARK = "inductor_dedup_twin"  # a keyword argument, which makes two calls unequal


def _possible_twins(graph: Graph) -> list[Node]:
    """The calls that make a result's memory and that torch misses, but for the first of each op."""
    results = graph.output_node().all_input_nodes
    spared = returned_storages(graph)
    bases = (base_of(each) for each in results if storage_at(each) is not None)
    makers = (each.args[0] if each.target is operator.getitem else each for each in bases)
    calls = {each for each in makers if storage_at(each) not in spared} - backward_nodes(graph)
    first: dict[object, Node] = {}
    return [each for each in sorted(calls) if first.setdefault(each.target, each) is not each]


def _unmark(graph: Graph) -> None:
    for node in graph.nodes:
        if _MARK in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _MARK}


def keep_apart(context: Context, patches: Patches) -> None:
    def merge_equal_values(original: Stock, graph: Graph, /, *args: Any, **kwargs: Any) -> Graph:
        with or_eager():
            for number, call in enumerate(_possible_twins(graph) if context.enabled() else ()):
                call.update_kwarg(_MARK, number)
        try:
            merged: Graph = original(graph, *args, **kwargs)
        finally:
            _unmark(graph)
        _unmark(merged)
        return merged

    patches.wrap("torch._functorch.partitioners:fx_graph_cse", merge_equal_values, "fx_g")
