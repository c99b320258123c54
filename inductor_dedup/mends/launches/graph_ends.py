"""Calls the corrections that need a graph's results, when Dynamo has traced all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import plain_tensors, storage_if_any
from ...tracing.graphs import input_storages, tensor_at
from ...tracing.launch import fake_value
from . import shared_results, twins

_Fake = find("torch._subclasses:FakeTensor")
_Unsupported = find("torch._dynamo.exc:Unsupported")


def _plain_results(variables: Sequence[Any], graph: Graph) -> dict[int, Any]:
    """By place, the fake tensors that are strided, and that no subclass or transform wraps.

    AOTAutograd does not follow a view into an input such as a DTensor, so those are left out too.
    """
    inputs = map(tensor_at, graph.find_nodes(op="placeholder"))
    inside = (tensor for each in inputs for name, tensor in plain_tensors(each) if name)
    others = {None, *map(storage_if_any, inside)}
    values = enumerate(map(fake_value, variables))
    return {at: v for at, v in values if isinstance(v, _Fake) and storage_if_any(v) not in others}


def check_results(context: Context, patches: Patches) -> None:
    """Act where Dynamo writes the bytecode that calls a graph. ``rv`` are its results."""

    def call_graph(original: Stock, output: Any, tx: Any, rv: Any, root: Any) -> Any:
        if not context.enabled() or output.export or torch.is_inference_mode_enabled():
            return original(output, tx, rv, root)
        is_wrong = False
        afterwards = []
        with context.faults.catching("launches"):
            results = _plain_results(rv, output.graph)
            of_inputs = input_storages(output.graph)
            is_wrong = shared_results.lose_a_gradient(results.values(), of_inputs)
            if found := twins.among(results, of_inputs):
                afterwards = twins.renewing(found, output)
        if is_wrong:
            raise _Unsupported(
                "inductor_dedup cannot compile a graph that ends with an autograd.Function's "
                "result in another tensor's memory, because its gradient would be wrong. Clone it."
            )
        made = original(output, tx, rv, root)
        bytecode = made[0] if isinstance(made, tuple) else made  # a tuple from torch 2.13
        bytecode.extend(afterwards)
        return made

    path = "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph"
    patches.wrap(path, call_graph, "self", "tx", "rv", "root")
