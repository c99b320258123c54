"""Dynamo backends that compile a model in the two ways that vLLM does.

Both go through `standalone_compile`, which tunes at compile time. Neither captures CUDA graphs:
vLLM does that itself, after compiling.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.utils import set_customized_partition_wrappers
from torch.fx.passes.split_module import split_module


def _standalone(gm: torch.fx.GraphModule, *, partitions: bool) -> Callable[..., Any]:
    inputs = [node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder")]
    options = {"config_patches": {"graph_partition": partitions}}
    return torch._inductor.standalone_compile(
        gm, inputs, dynamic_shapes="from_graph", options=options
    )


def one_graph(gm: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    """Inductor partitions the graph at each attention."""
    set_customized_partition_wrappers(lambda partition, metadata: partition)
    try:
        return _standalone(gm, partitions=True)
    finally:
        set_customized_partition_wrappers(None)


class _AlreadyCompiled(BaseException):
    """Passes through torch's handlers, and carries the earlier piece."""


def _is_attention(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith("probe.attention")


def split_at_attention(gm: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    """Each piece is compiled alone, unless an earlier one has the same AOTAutograd key."""
    nodes = list(gm.graph.nodes)
    before = itertools.accumulate(map(_is_attention, nodes))
    piece = {n: 2 * count - _is_attention(n) for n, count in zip(nodes, before, strict=True)}
    whole = split_module(gm, None, piece.__getitem__, keep_original_order=True)
    by_key = {}
    keys = []
    stock_key = autograd_cache.autograd_cache_key

    def key_or_stop(*args: Any, **kwargs: Any) -> Any:
        answer = stock_key(*args, **kwargs)
        if answer[0] in by_key:
            raise _AlreadyCompiled(by_key[answer[0]])
        keys.append(answer[0])
        return answer

    with (
        torch._functorch.config.patch(autograd_cache_normalize_inputs=True),
        mock.patch.object(autograd_cache, "autograd_cache_key", key_or_stop),
    ):
        for name, module in whole.named_children():
            if any(map(_is_attention, module.graph.nodes)):
                continue
            try:
                compiled = _standalone(module, partitions=False)
            except _AlreadyCompiled as stop:
                compiled = stop.args[0]
            while keys:
                by_key[keys.pop()] = compiled
            vars(whole)[name] = compiled
    return whole


BACKENDS = {"graph": one_graph, "split": split_at_attention}
