"""Trims a piece's ATen graphs to routines: graphs whose outputs are dense tensors of their own.

Inductor takes it that nothing a subgraph returns shares memory with anything else. So a view is
made by whoever needs it: the caller for a result, and the backward routine for a saved tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from ..support.tensors import is_dense
from ..tracing.graphs import IS_COPY, IS_EXPOSED, base_of, inputs_first, viewed
from .finding.descriptions import layout_of, size_from
from .finding.roles import fills
from .reasons import Reason
from .tracing import Traced, blank_like

Values = dict[Node, Any]
"""What the nodes of a piece's graphs are in the trace of the whole graph, at one call."""
Symbols = Mapping[sympy.Expr, torch.SymInt]
"""The same for the symbolic sizes."""

MAY_CHANGE = "saved_tensor_with_no_vc_check"
"""Torch's mark on a tensor kept as ``ctx.name``, which may be written before the backward pass."""

ROUTINES: weakref.WeakValueDictionary[int, Routine] = weakref.WeakValueDictionary()  # by id


@functools.cache
def routine_op() -> torch._ops.OpOverload:
    """The op that stands for a routine until Inductor is given the graph. It never runs."""

    def results(number: int, *_: object) -> list[torch.Tensor]:
        return [blank_like(node.meta["val"]) for node in ROUTINES[number].outputs]

    name = "inductor_dedup::routine"
    schema = "(int routine, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
    torch.library.define(name, schema, tags=(torch.Tag.flexible_layout,))
    torch.library.register_fake(name, results)
    return torch.ops.inductor_dedup.routine.default


def _views_up_to(node: Node) -> list[Node]:
    """The views that lead from a base to ``node``, in order."""
    views = []
    while source := viewed(node):
        views.append(node)
        node = source
    return views[::-1]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, torch.SymInt))


def _fills_its_base(node: Node) -> bool:
    return fills(node.meta["val"], base_of(node).meta["val"])


def replay(wanted: Node, known: Values, symbols: Symbols) -> Any:
    """Compute a node in the trace of the whole graph, from the values in ``known``."""
    for node in inputs_first(wanted, known, is_leaf=_is_size):
        if _is_size(node):
            known[node] = size_from(layout_of(node.meta["val"]), symbols)
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            with torch._C._DisableAutocast():
                known[node] = node.target(*args, **kwargs)
    return known[wanted]


@dataclass(frozen=True, eq=False)
class Routine:
    """A graph to compile once, and the nodes that its inputs and outputs stand for."""

    module: GraphModule
    inputs: list[Node]  # the tensors, then the sizes
    outputs: list[Node]
    results: list[Node | None]  # what the caller wants: views of those, or of the inputs
    to_copy: frozenset[int]  # the results that only happen to share memory

    def call(self, known: Values, symbols: Symbols) -> list[torch.Tensor | None]:
        """Trace one call, whose arguments are in ``known``. Its outputs are added there."""
        ROUTINES[id(self)] = self
        given = [replay(node, known, symbols) for node in self.inputs]
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        if self.outputs:
            outputs = routine_op()(id(self), tensors, given[len(tensors) :])
            known.update(zip(self.outputs, outputs, strict=True))

        results = []
        for index, node in enumerate(self.results):
            compute = _copy_of if index in self.to_copy else replay
            results.append(node and compute(node, known, symbols))
        return results


def _copy_of(result: Node, known: Values, symbols: Symbols) -> Any:
    """A result in memory of its own, with its strides. A plain copy would close its gaps."""
    base = base_of(result)
    if is_dense(base.meta["val"]):
        return replay(result, {base: replay(base, known, symbols).clone()}, symbols)
    value = replay(result, known, symbols)
    # No copy that a pass has dropped had gaps, so a result with gaps is a view in stock too.
    return value.clone() if is_dense(result.meta["val"]) else value


def _choose_outputs(
    results: Sequence[Node | None], given: Sequence[Node], saved: Sequence[Node]
) -> tuple[list[Node], frozenset[int]]:
    """What a routine returns for these results, and which of them its caller has to copy."""
    bases = Counter(base_of(node) for node in results if node)
    shared = {*given, *saved, *(base for base, count in bases.items() if count > 1)}
    outputs = dict.fromkeys(saved)
    to_copy = set()
    taken = set(given)
    for index, node in enumerate(results):
        if node is None:
            continue
        base = base_of(node)
        is_returned_itself = _fills_its_base(node) and (node is base or base not in shared)
        outputs[node if is_returned_itself else base] = None
        if base in taken or not is_returned_itself:
            to_copy.add(index)
        taken.add(base)
    return [node for node in outputs if node not in given], frozenset(to_copy)


def _routine(
    gm: GraphModule,
    results: Sequence[Node | None],
    saved: Sequence[Node] = (),
    hoisted: Iterable[Node] = (),
) -> Routine:
    given = [*gm.graph.find_nodes(op="placeholder"), *hoisted]
    outputs, to_copy = _choose_outputs(results, given, saved)
    if not all(map(_fills_its_base, outputs)):
        raise Reason.GAPS.error()

    graph = Graph()
    inputs: dict[Node, Node] = {}
    copies: Values = {}
    for node in sorted(given, key=_is_size):
        if _is_size(node) and isinstance(number := layout_of(node.meta["val"]), int):
            copies[node] = number  # guards have fixed it by now
        else:
            copies[node] = inputs[node] = graph.placeholder(node.name)
            inputs[node].meta["val"] = node.meta["val"]
    for node in gm.graph.nodes:
        if node not in copies and node.op != "output":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    graph.eliminate_dead_code()
    for node, placeholder in list(inputs.items()):
        if not placeholder.users and not _is_size(node):
            graph.erase_node(inputs.pop(node))
    return Routine(GraphModule({}, graph), list(inputs), outputs, list(results), to_copy)


def _is_pure(op: torch._ops.OpOverload) -> bool:
    return getattr(op, "namespace", None) in ("aten", "prims") and "empty" not in op.name()


def _common_work(gm: GraphModule, common: frozenset[int]) -> list[Node]:
    """What every call would compute alike only to store it, such as attention's mask."""
    inputs = gm.graph.find_nodes(op="placeholder")
    alike = {node for index, node in enumerate(inputs) if index in common or _is_size(node)}
    for node in gm.graph.nodes:
        if (_is_pure(node.target) or _is_size(node)) and alike.issuperset(node.all_input_nodes):
            alike.add(node)
    found = []
    for node in gm.graph.nodes:
        if node not in alike and "attention" in str(node.target):
            found += [base_of(each) for each in node.all_input_nodes if each in alike]
    return [node for node in dict.fromkeys(found) if node not in inputs and is_tensor(node)]


def _save_bases(traced: Traced, sizes: list[Node]) -> tuple[list[Node], GraphModule]:
    """What the forward graph has to save, and a backward graph that takes it in that form."""
    assert traced.backward is not None
    returned = traced.forward.graph.output_node().args[0]
    saved = list(filter(is_tensor, returned[len(traced.differentiable) :]))
    inputs = traced.backward.graph.find_nodes(op="placeholder")
    tensors = list(filter(is_tensor, inputs))  # the saved ones, then the gradients
    is_all_known = all(is_tensor(node) or _is_size(node) for node in inputs)
    if not is_all_known or len(tensors) != len(saved) + sum(traced.differentiable):
        raise RuntimeError("a layer's backward pass takes more than tensors and sizes")

    bases = list(dict.fromkeys(map(base_of, saved)))
    for node in saved:
        if node.meta.get(MAY_CHANGE):
            base_of(node).meta[MAY_CHANGE] = True
    views = dict.fromkeys(view for node in saved for view in _views_up_to(node))
    read_by_views = [node for view in views for node in view.all_input_nodes]
    all_sizes = dict.fromkeys(filter(_is_size, (*sizes, *read_by_views, *inputs)))
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in (*bases, *tensors[len(saved) :], *all_sizes):
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta["val"] = node.meta["val"]
    for view in views:
        copies[view] = graph.node_copy(view, copies.__getitem__)
    for node, stands_for in zip(tensors, saved, strict=False):
        copies[node] = copies[stands_for]
        for mark in node.meta.keys() & {IS_EXPOSED, IS_COPY}:
            copies[base_of(stands_for)].meta[mark] = True
    graph.output(graph.graph_copy(traced.backward.graph, copies))
    return bases, GraphModule({}, graph)


@dataclass(frozen=True)
class Routines:
    """The routines of one piece. The backward one takes ``saved``, then the results' gradients."""

    arguments: list[Node]
    forward: Routine
    hoisted: list[Node]  # inputs of the forward routine that the caller computes once for all calls
    differentiable: list[bool]  # for each result
    saved: list[Node]
    counts_offsets: bool  # it takes views by their place in a storage, which it takes to start at 0
    backward: Routine | None = None
    backward_arguments: Sequence[Node] = ()
    gradients: Hashable = ()  # the layouts that the backward routine takes them in

    def saves_the_same(self, other: Routines) -> bool:
        """Whether the backward routine of either can follow the forward routine of the other."""
        return _outline(self) == _outline(other)


def _outline(routines: Routines) -> Hashable:
    """The forward graph and what it saves, with each node named by its place."""
    nodes = routines.arguments[0].graph.nodes
    places = {node: f"%{index}" for index, node in enumerate(nodes)}

    def line(node: Node) -> Hashable:
        kwargs = dict(node.kwargs)
        if "kernel_idx" in kwargs:  # the piece decides these, but each trace numbers them anew
            del kwargs["kernel_idx"], kwargs["constant_args_idx"]
        arguments = repr(torch.fx.map_arg((node.args, kwargs), places.__getitem__))
        return node.target if node.op == "call_function" else node.op, arguments

    return tuple(map(line, nodes)), tuple(places[node] for node in routines.saved)


def _counts_offsets(traced: Traced) -> bool:
    graphs = (gm.graph for gm in (traced.forward, traced.backward) if gm)
    targets = (str(node.target) for graph in graphs for node in graph.nodes)
    return any("as_strided" in name or "auto_functionalized" in name for name in targets)


def make_routines(traced: Traced, common: frozenset[int]) -> Routines:
    """Turn a piece's graphs into the routines that are compiled for it.

    ``common`` has the positions of the inputs that are one tensor in every call.
    """
    arguments = traced.forward.graph.find_nodes(op="placeholder")
    results = traced.forward.graph.output_node().args[0][: len(traced.differentiable)]
    if not all(is_dense(node.meta["val"]) for node in results):
        raise Reason.GAPS.error()
    hoisted = _common_work(traced.forward, common)
    counts_offsets = _counts_offsets(traced)
    if not traced.backward:
        forward = _routine(traced.forward, results, (), hoisted)
        return Routines(arguments, forward, hoisted, traced.differentiable, [], counts_offsets)

    saved, gm = _save_bases(traced, list(filter(_is_size, arguments)))
    return Routines(
        arguments,
        forward=_routine(traced.forward, results, saved, hoisted),
        hoisted=hoisted,
        differentiable=traced.differentiable,
        saved=saved,
        counts_offsets=counts_offsets,
        backward=_routine(gm, gm.graph.output_node().args[0]),
        backward_arguments=list(filter(is_tensor, gm.graph.find_nodes(op="placeholder"))),
        gradients=traced.gradients,
    )
