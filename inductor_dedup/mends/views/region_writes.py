"""Keeps what a ``nested_compile_region`` writes to its operands, and the order of reads around it.

AOTAutograd does not see a kernel's write there, and drops it. Such a region is written out,
and a frame with such a branch or loop is left to eager.
Inductor's scheduler does not see an op's write, and may move a later read ahead of the call.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, map_arg

from ...context import Context
from ...support.patching import Patches, Stock, find, find_function
from ...support.tensors import storage_if_any
from ...tracing.declarations import jit_function
from ...tracing.graphs import CONTROL_FLOW, input_storages, kernel_at, nodes_of, results_of
from .compiles import OverlapError, or_eager

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_launch = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
_written_by = find_function(f"{_HOPS}:get_mutated_tensors")
_MutationOutput = find("torch._inductor.ir:MutationOutput")
_NoneLayout = find("torch._inductor.ir:NoneLayout")
_V = find("torch._inductor.virtualized:V")


def kernel_that_writes_an_operand(body: GraphModule) -> str | None:
    """For a subgraph of Dynamo's."""
    operands = input_storages(body.graph)
    for launch in (node for node in nodes_of(body) if node.target is _launch):
        call = launch.kwargs
        values = dict(map_arg(call["kwargs"], lambda node: results_of(node)[0]))
        given = {name for name in values if storage_if_any(values[name]) in operands}
        kernel = call["kernel_idx"], call["constant_args_idx"]
        if given and given & set(_written_by(*kernel, values, call["tma_descriptor_metadata"])):
            return str(jit_function(kernel_at(launch)).__name__)
    return None


def refuse_in_control_flow(gm: GraphModule | None) -> None:
    """A branch or a loop loses such a write too, and cannot be written out."""
    calls = (node for node in nodes_of(gm) if node.op == "call_function")
    for call in (node for node in calls if str(node.target) in CONTROL_FLOW):
        attributes = (each for each in call.all_input_nodes if each.op == "get_attr")
        for body in (getattr(call.graph.owning_module, each.target) for each in attributes):
            if isinstance(body, GraphModule) and (kernel := kernel_that_writes_an_operand(body)):
                raise OverlapError(kernel, f"it writes an operand of the `{call.target}` around it")


def declare(context: Context, patches: Patches) -> None:
    def new_call(original: Stock, call: Any, subgraph: Any, operands: Any, layout: Any) -> None:
        with or_eager():
            inputs = zip(subgraph.graph.graph_input_names, operands, strict=False)
            names = subgraph.graph.mutated_buffers if context.enabled() else ()
            written = [operand for name, operand in inputs if name in names]
            for operand in written:  # what still needs the old values is computed before the call
                _V.graph.mark_buffer_mutated(operand.get_name())
        original(call, subgraph, operands, layout)
        with or_eager():
            for operand in written:
                nothing = _NoneLayout(device=operand.get_device())
                call.mutation_outputs.append(_MutationOutput(nothing, operand, call))

    path = "torch._inductor.ir:InvokeSubgraph.__init__"
    patches.wrap(path, new_call, "self", "subgraph", "operands", "layout")
