"""Gives each result of a region, a branch or a loop the memory that its caller takes it to have.

The caller's kernels add a result's offset to a pointer that has it already, and so read other
memory. The caller also reuses a region's result, though that may be an operand or another result.
Gradients are results too: those of a ``cat`` are slices, and those of a sum are one tensor.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map_only

from ...support.patching import Stock, find
from ...support.tensors import certainly, is_dense, span
from ...tracing import naming
from ...tracing.graphs import (
    IS_PIECE,
    REGION,
    graphs_of,
    owner_of,
    storage_at,
    subgraph_at,
    tensor_at,
    viewed,
)
from . import compiles
from .compiles import or_eager
from .region_modes import name_in_these_modes
from .region_writes import kernel_that_writes_an_operand

_FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor")
_READS_BESIDE = (
    "inductor_dedup cannot compile `as_strided` with an offset or past the end of a slice that a "
    "nested_compile_region returns. Return the whole tensor, and take the slice outside."
)


def _has_an_offset(node: object) -> bool:
    tensor = tensor_at(node) if isinstance(node, Node) and storage_at(node) else None
    return tensor is not None and not certainly(tensor.storage_offset() == 0)


def _may_have_an_offset(result: Node) -> bool:
    """The views of a copy that a pass has dropped still count from the start of that copy."""
    while source := viewed(result):
        if _has_an_offset(result):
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


def make_subgraph(original: Stock, caller: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Add the copies just before a subgraph is lowered, when no pass can drop them."""
    call = caller.current_node
    is_called = call is not None and isinstance(call.target, torch._ops.HigherOrderOperator)
    if is_called and IS_PIECE not in gm.meta:
        with or_eager():
            _copy_results(gm, is_region=any(op is REGION for op in (call.target, *call.args)))
    return original(caller, gm, *args, **kwargs)


def _stays_within(restrided: Node) -> bool:
    source, view = tensor_at(restrided.all_input_nodes[0]), tensor_at(restrided)
    has_its_start = len(restrided.args) <= 3 and "storage_offset" not in restrided.kwargs
    return has_its_start and is_dense(source) and certainly(span(view) <= span(source))


def _reads_beside_a_copy(graph: Graph) -> bool:
    """For a graph of Dynamo's, in which each ``as_strided`` is the user's."""
    slices = set()
    for call in graph.find_nodes(op="call_function", target=REGION):
        results = subgraph_at(call.args[0]).output_node().args[0]
        slices |= {storage_at(pick) for pick in call.users if _has_an_offset(results[pick.args[1]])}
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    views = (node for node in calls if "as_strided" in str(node.target))
    return any(storage_at(i.all_input_nodes[0]) in slices and not _stays_within(i) for i in views)


def call_subgraph(
    original: Stock, op: object, body: object, name: str | None, *operands: Any
) -> Any:
    """Have the caller traced for those copies, as torch does for a branch or a loop.

    Torch finds a view that an op writes by its offset in the fake tensor's storage.
    """
    if not (graph := compiles.graph.get()):
        return original(op, body, name, *operands)
    if (renamed := name_in_these_modes(name)) != name and not graph.has_regions:
        graph.has_regions = True
        with or_eager():
            is_refused = any(map(_reads_beside_a_copy, graphs_of(naming.graph.get())))
        if is_refused:  # and not left to eager, where Dynamo would compile the region by itself
            raise RuntimeError(_READS_BESIDE)
    if renamed != name and isinstance(body, GraphModule):
        with or_eager():
            is_written_out = kernel_that_writes_an_operand(body) is not None
        if is_written_out:
            return torch.fx.Interpreter(body).run(*operands)
    results = original(op, body, renamed, *operands)
    return tree_map_only(_FakeTensor, _without_offset, results)


def _without_offset(fake: torch.Tensor) -> torch.Tensor:
    if fake.layout != torch.strided or certainly(fake.storage_offset() == 0):
        return fake
    return fake.new_empty_strided(fake.shape, fake.stride())
