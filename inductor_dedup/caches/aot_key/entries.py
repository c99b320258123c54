"""Makes an entry of AOTAutograd's cache serve wherever a fresh compile would."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ...support.patching import find
from ...tracing.graphs import nodes_of

_retains_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph")
_clone = find("torch._inductor.utils:clone_preserve_strides")
_GraphPickler = find("torch.fx._graph_pickler:GraphPickler")
_PicklerOptions = find("torch.fx._graph_pickler:Options")

Backward = Callable[[list[Any]], Any]


def _sparing(backward: Backward, donated: list[int]) -> Backward:
    def run(arguments: list[Any]) -> Any:
        if _retains_graph():
            for index in donated:
                if isinstance(arguments[index], torch.Tensor):
                    arguments[index] = _clone(arguments[index])
        return backward(arguments)

    return functools.update_wrapper(run, backward)


def allowing_retained_graphs(entry: Any) -> Any:
    """An entry that does the same, and whose backward graph also runs under ``retain_graph=True``.

    A backward graph may overwrite the saved tensors that are *donated* to it. Stock compiles it at
    its first call, and donates nothing if that call retains the graph. A cached one was compiled
    for another process's call, so stock would raise. We give such a call copies of those tensors.
    """
    donated = entry.runtime_metadata.bw_donated_idxs
    if not donated or entry.compiled_bw is None:
        return entry
    entry = copy.copy(entry)  # torch may yet pickle the one that it has loaded
    entry.runtime_metadata = copy.copy(entry.runtime_metadata)
    entry.runtime_metadata.bw_donated_idxs = []
    entry.compiled_bw = copy.copy(entry.compiled_bw)
    finish = entry.compiled_bw.post_compile
    entry.compiled_bw.post_compile = lambda *a, **k: _sparing(finish(*a, **k), donated)
    return entry


def store_without_tracing(stored: Any, backward: GraphModule) -> None:
    """Keep an entry's copy of its backward graph, for compiled autograd, as a list of nodes.

    Stock keeps its code, and traces that again: the subgraphs at every hit, and the rest on demand.
    Some releases cannot trace a launch or the call of a shared layer.
    """
    modules = [module for module in backward.modules() if isinstance(module, GraphModule)]
    notes = {holder: holder.meta for holder in (*modules, *nodes_of(backward))}
    try:
        for holder in notes:
            holder.meta = {}  # which holds fake tensors
        with contextlib.suppress(Exception):  # then stock's form stays
            stored.args = (_GraphPickler.dumps(backward, _PicklerOptions(ops_filter=None)), None)
            stored.fn = _GraphPickler.loads
    finally:
        for holder, meta in notes.items():
            holder.meta = meta
