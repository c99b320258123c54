"""Finds the *exposed* tensors among those that a graph saves for its backward pass.

A saved tensor is exposed if the program can reach its memory, through an input or a result of the
graph, and eager mode's backward pass would not read that memory. The program may overwrite it.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import certainly, span
from ...tracing.graphs import (
    OPERAND_READS,
    READS,
    Reads,
    backward_nodes,
    base_of,
    reads_by_operand,
    storage_at,
    tensor_at,
    viewed,
)
from .copies import Place

_EXPOSURE = "inductor_dedup_exposure"  # in the meta of a tensor that the forward graph saves
_EXPOSURES = "inductor_dedup_exposures"  # of AOTAutograd's facts about a graph, which it caches
_TracingContext = find("torch._guards:TracingContext")
_AS_STRIDED = torch.ops.aten.as_strided.default
_REGION = torch.ops.higher_order.invoke_subgraph  # a call of a `nested_compile_region`
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")  # their backward pass repeats them

_Memory = tuple[int | None, str | None]
"""A storage, and the input that leads to it. Two inputs may share one only in the first call."""


class Exposure(NamedTuple):
    """How a backward graph uses an exposed tensor."""

    exposed_parts: tuple[Place, ...] | None
    """What the backward graph reads and eager mode does not. None if that may be any of it."""
    eager_parts: tuple[Place, ...] | None
    """What eager mode reads too, and so must not get old values. None if we cannot say where."""
    reads_beyond: bool
    """Whether a copy has to hold the whole storage."""
    has_cuda_graph: bool = False
    """Whether a tensor at a new address would have the backward graph recorded again."""


def exposures(facts: object) -> dict[int, Exposure]:
    """The exposed tensors of a graph, by their position among those that it saves."""
    return getattr(facts, _EXPOSURES, {})


def _reachable(graph: Graph, results: int) -> list[Node]:
    """The nodes whose memory the program may hold, once the forward pass has run."""

    def calls(target: Any) -> list[Node]:
        return list(graph.find_nodes(op="call_function", target=target))

    nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0][:results]]
    nodes += [write.args[1] for write in calls(torch.ops.aten.copy_.default)]  # computed in place
    nodes += [result for call in calls(_REGION) for result in call.users]  # may be its operands
    return [node for node in nodes if isinstance(node, Node) and storage_at(node) is not None]


def _memory(node: Node) -> _Memory:
    base = base_of(node)
    return storage_at(node), base.name if base.op == "placeholder" else None


def _asks_a_size(node: Node) -> bool:
    return str(node.target).startswith("aten.sym_")


def _run_in_eagers_backward_pass(joint: Graph) -> set[Node]:
    """A Function's ``backward`` may begin with ops that have no tag, and use no gradient.

    From torch 2.10 every op of the forward pass has one, until Inductor's passes replace some.
    """
    nodes = list(joint.nodes)
    tagged = [i for i, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward"]
    later = nodes[tagged[-1] :] if tagged else []
    calls = (node for node in later if node.op == "call_function")
    untagged = {node for node in calls if not node.meta.get("partitioner_tag")}
    return backward_nodes(joint) | untagged | {node for node in nodes if "recompute" in node.meta}


def _operand_reads(joint: GraphModule, node: Node) -> dict[Node, Reads]:
    """What a node of the backward pass reads of each operand."""
    if _asks_a_size(node) or str(node.target) in _CONTROL_FLOW:
        return {}
    if node.target is _REGION:  # which has been partitioned, and so marked, already
        region, _, *operands = node.args
        inputs = getattr(joint, region.target).graph.find_nodes(op="placeholder")
        return reads_by_operand(operands, inputs)
    of_a_routine: dict[Node, Reads] = node.meta.pop(OPERAND_READS, {})
    return dict.fromkeys(node.all_input_nodes, Reads.AS_EAGER) | of_a_routine


def _is_a_regions_copy(joint: GraphModule, node: Node) -> bool:
    """Whether a region has saved an operand that is a copy, which Inductor's passes may drop."""
    if node.target is not operator.getitem or node.args[0].target is not _REGION:
        return False
    region, _, *operands = node.args[0].args
    graph = getattr(joint, region.target).graph
    passed = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=False))
    operand = passed.get(base_of(graph.output_node().args[0][node.args[1]]))
    return isinstance(operand, Node) and base_of(operand).target is torch.ops.aten.clone.default


def _extent(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    """In bytes: where a tensor starts, where it ends, and how much of that it holds."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = math.prod(size for size, stride in steps if not certainly(stride == 0))
    start, width = tensor.storage_offset(), tensor.element_size()
    return start * width, (start + span(tensor)) * width, elements * width


def _covers(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    (start, end, held), within = _extent(outer), _extent(inner)
    if all(certainly(a == b) for a, b in zip((start, end, held), within, strict=True)):
        return True
    return all(map(certainly, (held == end - start, start <= within[0], within[1] <= end)))


def _views(given: Node, is_last: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """A tensor, its views, and theirs."""
    views = [given]
    for view in views:  # which grows
        yield view
        if not is_last(view):
            views += filter(viewed, view.users)


def _is_read(view: Node) -> bool:
    return not all(viewed(each) or _asks_a_size(each) for each in view.users)


def _parts(views: list[Node], whole: Node) -> tuple[Place, ...] | None:
    """Where each view lies, from the start of ``whole``. None if that may differ between calls."""
    if any(storage_at(view) != storage_at(whole) for view in views):
        return None  # it was traced as a view of a copy, which Inductor has since dropped
    first = tensor_at(whole)
    parts = []
    for view in map(tensor_at, views):
        offset = view.storage_offset() - first.storage_offset()
        is_fixed = all(isinstance(each, int) for each in (offset, *view.shape, *view.stride()))
        if not is_fixed or view.element_size() != first.element_size():
            return None
        parts.append(Place.of(view)._replace(offset=offset))
    return tuple(parts)


class _EagerReads:
    """What eager mode's backward pass reads of the memory that the program can reach.

    This is asked before Inductor's passes, which drop copies: eager mode saves the copy.
    """

    def __init__(self, joint: GraphModule, results: int) -> None:
        self._tensors: dict[_Memory, list[torch.Tensor]] = defaultdict(list)
        self._in_subgraphs: dict[_Memory, Reads] = defaultdict(lambda: Reads(0))
        reachable = set(map(storage_at, _reachable(joint.graph, results)))
        for node in joint.graph.output_node().args[0][results:]:
            # A jagged gradient is made of its input's offsets, which a copy could not stand for.
            if isinstance(node, Node) and storage_at(node) in reachable:
                self._tensors[_memory(node)].append(tensor_at(node))
        for node in _run_in_eagers_backward_pass(joint.graph):
            for operand, reads in _operand_reads(joint, node).items():
                if storage_at(operand) not in reachable or _is_a_regions_copy(joint, operand):
                    continue
                if Reads.EXPOSED in reads:
                    self._in_subgraphs[_memory(operand)] |= reads
                else:
                    self._tensors[_memory(operand)].append(tensor_at(operand))

    def mark(self, saved: Node, given: Node) -> None:
        """Mark an exposed tensor: ``saved`` by the forward graph, ``given`` to the backward one."""

        def is_eagers(view: Node) -> bool:
            in_eager = self._tensors.get((storage_at(view), _memory(saved)[1]), ())
            return any(_covers(each, tensor_at(view)) for each in in_eager)

        views = {view: is_eagers(view) for view in _views(given, is_last=is_eagers)}
        eagers = [view for view in views if views[view]]
        if not (exposed := [view for view in views if not views[view] and _is_read(view)]):
            return
        within = self._in_subgraphs[_memory(saved)]
        reads = Reads.EXPOSED | within | (Reads.AS_EAGER if eagers else Reads(0))
        strided = (tensor_at(view) for view in _views(given) if view.target is _AS_STRIDED)
        if not all(_covers(tensor_at(given), each) for each in strided):
            reads |= Reads.BEYOND
        given.meta[READS] = reads
        is_whole = given in exposed or Reads.BEYOND in reads
        saved.meta[_EXPOSURE] = Exposure(
            exposed_parts=None if is_whole else _parts(exposed, given),
            eager_parts=None if Reads.AS_EAGER in within else _parts(eagers, given),
            reads_beyond=Reads.BEYOND in reads,
        )


def _reachable_saved(forward: Graph, backward: Graph, results: int) -> Iterator[tuple[Node, Node]]:
    """Each such tensor's node in the forward graph, and its input to the backward one."""
    reachable = set(map(base_of, _reachable(forward, results)))
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for saved in forward.output_node().args[0][results:]:
        if (given := inputs.get(getattr(saved, "name", None))) and base_of(saved) in reachable:
            yield saved, given


def mark_saved_tensors(context: Context, patches: Patches) -> None:
    """Mark the nodes when a graph is partitioned, and note their places once those are final."""

    def partition(
        original: Stock, joint: GraphModule, /, *args: Any, num_fwd_outputs: int, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        reads = None
        with context.faults.catching("saved"):
            reads = _EagerReads(joint, num_fwd_outputs) if context.enabled() else None
        forward, backward = original(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        if reads is not None:
            with context.faults.catching("saved"):
                for pair in _reachable_saved(forward.graph, backward.graph, num_fwd_outputs):
                    reads.mark(*pair)
        return forward, backward

    def compile_forward(original: Stock, gm: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        exposed: dict[int, Exposure] = {}
        with context.faults.catching("saved"):
            if facts := getattr(_TracingContext.try_get(), "fw_metadata", None):
                saved = gm.graph.output_node().args[0][facts.num_forward :]
                marks = (getattr(each, "meta", {}).get(_EXPOSURE) for each in saved)
                exposed = {i: mark for i, mark in enumerate(marks) if mark}
        compiled = original(gm, *args, **kwargs)
        if exposed:
            with context.faults.catching("saved"):
                is_recorded = bool(kwargs["compiler_config_extra"].cudagraphs)  # final only now
                for i, mark in exposed.items():
                    exposed[i] = mark._replace(has_cuda_graph=is_recorded)
                setattr(facts, _EXPOSURES, exposed)
        return compiled

    module = "torch._inductor.compile_fx"
    patches.wrap(f"{module}:partition_fn", partition, "gm")
    patches.wrap(f"{module}:compile_fx_forward", compile_forward, "gm")
