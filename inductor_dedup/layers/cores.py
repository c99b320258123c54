"""Trims a piece's ATen graphs to cores: graphs whose outputs are dense tensors of their own.

Inductor takes it that nothing a subgraph returns shares memory with anything else. So a view is
made by whoever needs it: by the caller for an output, and by the backward core for a saved tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..support.tensors import is_dense
from .finding.descriptions import UnshareableError, layout_of, size_from
from .finding.roles import fills
from .tracing import Traced

aten = torch.ops.aten


def _viewed(node: Node) -> Node | None:
    """What ``node`` is a view of."""
    inner: Any = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(inner.target, "is_view", False) or inner.target is aten._unsafe_view.default
    return node.all_input_nodes[0] if is_view else None


def _base(node: Node) -> Node:
    return _base(viewed) if (viewed := _viewed(node)) else node


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, torch.SymInt))


def _fills_its_base(node: Node) -> bool:
    return fills(node.meta["val"], _base(node).meta["val"])


def replay(node: Node, known: dict[Node, Any], sizes: dict[Any, Any]) -> Any:
    """Compute ``node`` in the trace of the whole graph, from the values in ``known``."""
    if node not in known and _is_size(node):
        known[node] = size_from(layout_of(node.meta["val"]), sizes)
    elif node not in known:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: replay(n, known, sizes))
        with torch._C._DisableAutocast():
            known[node] = node.target(*args, **kwargs)
    return known[node]


@dataclass(frozen=True, eq=False)
class Core:
    """A graph to compile once, and the nodes that its inputs and outputs stand for."""

    module: GraphModule
    inputs: list[Node]  # the tensors, then the sizes
    outputs: list[Node]
    results: list[Node | None]  # what the caller wants: views of those, or of the inputs
    to_copy: frozenset[int]  # the results that only happen to share memory

    def collect(self, known: dict[Node, Any], sizes: dict[Any, Any]) -> list[Any]:
        """The results, once ``known`` has the inputs and the outputs."""
        found = []
        for index, node in enumerate(self.results):
            values = known
            if node and index in self.to_copy:
                # Copying the view itself would close its gaps, and so change its strides.
                values = {_base(node): replay(_base(node), known, sizes).clone()}
            found.append(node and replay(node, values, sizes))
        return found


def _core(
    gm: GraphModule,
    results: Sequence[Node | None],
    saved: Iterable[Node] = (),
    hoisted: Iterable[Node] = (),
) -> Core:
    given = [*gm.graph.find_nodes(op="placeholder"), *hoisted]
    bases = [node and _base(node) for node in results]
    shared = {*given, *saved, *(base for base in bases if bases.count(base) > 1)}
    outputs, to_copy = dict.fromkeys(saved), set()
    for index, (node, base) in enumerate(zip(results, bases, strict=True)):
        if node and base:
            direct = _fills_its_base(node) and (base not in shared or node is base)
            outputs[node if direct else base] = None
            if not direct or base in given or base in bases[:index]:
                to_copy.add(index)
    made = [node for node in outputs if node not in given]
    if not all(map(_fills_its_base, made)):
        raise UnshareableError("a result has gaps in its memory")

    graph, copies = Graph(), dict[Node, Any]()  # a size that is fixed by now becomes a number
    for node in sorted(given, key=_is_size):
        if _is_tensor(node) or not isinstance(layout_of(node.meta["val"]), int):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]
    inputs = dict(copies)
    copies |= {node: layout_of(node.meta["val"]) for node in given if node not in inputs}
    for node in gm.graph.nodes:
        if node not in copies and node.op != "output":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in made))
    graph.eliminate_dead_code()
    for node, copy in list(inputs.items()):
        if not copy.users and not _is_size(node):
            graph.erase_node(inputs.pop(node))
    return Core(GraphModule({}, graph), list(inputs), made, list(results), frozenset(to_copy))


def _common_work(gm: GraphModule, common: frozenset[int]) -> list[Node]:
    """What every call would compute alike only to store it, such as attention's mask."""
    inputs = gm.graph.find_nodes(op="placeholder")
    alike = {node for index, node in enumerate(inputs) if index in common or _is_size(node)}
    is_pure: Callable[[Any], bool] = lambda op: (  # noqa: E731
        getattr(op, "namespace", None) in ("aten", "prims") and "empty" not in op.name()
    )
    for node in gm.graph.nodes:
        if (is_pure(node.target) or _is_size(node)) and alike.issuperset(node.all_input_nodes):
            alike.add(node)
    found = []
    for node in gm.graph.nodes:
        if node not in alike and "attention" in str(node.target):
            found += [_base(each) for each in node.all_input_nodes if each in alike]
    return [node for node in dict.fromkeys(found) if node not in inputs and _is_tensor(node)]


def _save_bases(traced: Traced, sizes: list[Node]) -> tuple[list[Node], GraphModule]:
    """What the forward graph has to save, and a backward graph that takes it in that form."""
    assert traced.backward is not None
    returned: Any = traced.forward.graph.output_node().args[0]
    saved = list(filter(_is_tensor, returned[len(traced.differentiable) :]))
    inputs = traced.backward.graph.find_nodes(op="placeholder")
    tensors = list(filter(_is_tensor, inputs))
    unknown = [node for node in inputs if not (_is_tensor(node) or _is_size(node))]
    if unknown or len(tensors) != len(saved) + sum(traced.differentiable):
        raise UnshareableError("its backward pass takes more than tensors and sizes")
    graph, copies = Graph(), dict[Node, Node]()
    bases = list(dict.fromkeys(map(_base, saved)))
    needed = [n for node in saved for view in _chain(node) for n in view.all_input_nodes]
    more_sizes = dict.fromkeys(filter(_is_size, (*sizes, *needed, *inputs)))
    for node in (*bases, *tensors[len(saved) :], *more_sizes):
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta["val"] = node.meta["val"]
    for node, stands_for in zip(tensors, saved, strict=False):
        for view in _chain(stands_for):
            copies[view] = copies.get(view) or graph.node_copy(view, copies.__getitem__)
        copies[node] = copies[stands_for]
    graph.output(graph.graph_copy(traced.backward.graph, copies))
    return bases, GraphModule({}, graph)


def _chain(node: Node) -> list[Node]:
    """The views that lead from a base to ``node``."""
    return [*_chain(viewed), node] if (viewed := _viewed(node)) else []


@dataclass(frozen=True)
class Cores:
    """The cores of one piece. The backward one is given ``saved``, then the outputs' gradients."""

    arguments: list[Node]
    forward: Core
    hoisted: list[Node]  # inputs of the forward core that the caller computes, once for all calls
    differentiable: list[bool]
    saved: list[Node]
    backward: Core | None = None
    backward_arguments: Sequence[Node] = ()
    gradients: Hashable = ()  # the layouts that the backward core takes them in

    def saves_the_same(self, other: Cores) -> bool:
        """Whether the backward core of either can follow the forward core of the other."""
        return _outline(self) == _outline(other)


def _outline(cores: Cores) -> Hashable:
    """The forward graph and what it saves, with each node named by its place."""
    nodes = cores.arguments[0].graph.nodes
    places = {node: f"%{index}" for index, node in enumerate(nodes)}

    def line(node: Node) -> Hashable:
        kwargs = dict(node.kwargs)
        if "kernel_idx" in kwargs:  # the piece decides these, but each trace numbers them anew
            del kwargs["kernel_idx"], kwargs["constant_args_idx"]
        arguments = repr(torch.fx.map_arg((node.args, kwargs), places.__getitem__))
        return node.target if node.op == "call_function" else node.op, arguments

    return tuple(map(line, nodes)), tuple(places[node] for node in cores.saved)


def make_cores(traced: Traced, common: frozenset[int]) -> Cores:
    arguments = traced.forward.graph.find_nodes(op="placeholder")
    results: Any = traced.forward.graph.output_node().args[0]
    results = results[: len(traced.differentiable)]
    if not all(is_dense(node.meta["val"]) for node in results):
        raise UnshareableError("a result has gaps in its memory")
    hoisted = _common_work(traced.forward, common)
    if not traced.backward:
        forward = _core(traced.forward, results, (), hoisted)
        return Cores(arguments, forward, hoisted, traced.differentiable, [])
    saved, gm = _save_bases(traced, list(filter(_is_size, arguments)))
    forward = _core(traced.forward, results, saved, hoisted)
    backward = _core(gm, gm.graph.output_node().args[0])
    given = list(filter(_is_tensor, gm.graph.find_nodes(op="placeholder")))
    return Cores(
        arguments, forward, hoisted, traced.differentiable, saved, backward, given, traced.gradients
    )
