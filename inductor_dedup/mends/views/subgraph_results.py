"""Gives each result of a region, a branch or a loop the memory that its caller takes it to have.

The caller's kernels add a result's offset to a pointer that has it already, and so read other
memory. The caller also reuses a region's result, though that may be an operand or another result.
Gradients are results too: those of a ``cat`` are slices, and those of a sum are one tensor.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock
from ...support.tensors import certainly
from ...tracing.graphs import IS_PIECE, REGION, owner_of, storage_at, tensor_at, viewed
from .compiles import or_eager


def _may_have_an_offset(result: Node) -> bool:
    """The views of a copy that a pass has dropped still count from the start of that copy."""
    while source := viewed(result):
        if (tensor := tensor_at(result)) is not None and not certainly(
            tensor.storage_offset() == 0
        ):
            return True
        result = source
    return False


def _copy_results(gm: GraphModule, *, is_region: bool) -> None:
    output = gm.graph.output_node()
    taken: set[object] = {each for each in gm.graph.nodes if each.op in ("placeholder", "get_attr")}

    def on_its_own(result: Node) -> Node:
        if storage_at(result) is None:
            return result
        if not (_may_have_an_offset(result) or (is_region and owner_of(result) in taken)):
            taken.add(owner_of(result))
            return result
        with gm.graph.inserting_before(output):
            copy = gm.graph.call_function(torch.ops.aten.clone.default, (result,))
        with (tensor := tensor_at(result)).fake_mode:
            copy.meta["val"] = tensor.clone()
        return copy

    output.args = torch.fx.map_arg(output.args, on_its_own)


def give_own_memory(context: Context, patches: Patches) -> None:
    """Add the copies just before a subgraph is lowered, when no pass can drop them."""

    def make_subgraph(original: Stock, caller: Any, gm: GraphModule, *args: Any, **kw: Any) -> Any:
        call = caller.current_node
        is_called = call is not None and isinstance(call.target, torch._ops.HigherOrderOperator)
        if is_called and IS_PIECE not in gm.meta and context.enabled():
            with or_eager():
                _copy_results(gm, is_region=any(op is REGION for op in (call.target, *call.args)))
        return original(caller, gm, *args, **kw)

    patches.wrap("torch._inductor.graph:GraphLowering.make_subgraph", make_subgraph, "self", "gm")
