"""Rewrites Dynamo's graph so that each occurrence of a piece is one call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..tracing.graphs import inputs_first
from .finding import roles
from .finding.descriptions import layout_of, size_from
from .finding.repeats import Occurrence
from .finding.roles import Role
from .finding.steps import Step, Steps
from .reasons import UnshareableError


@dataclass(frozen=True)
class Piece:
    """A run of Dynamo's nodes, as a graph of its own that returns a tuple of tensors."""

    root: GraphModule  # holds its subgraphs
    graph: Graph
    common: frozenset[int]  # the inputs that are one tensor in every call
    static: tuple[int, ...]  # the parameters and buffers, which cost nothing to save

    def run(self, *args: Any) -> tuple[torch.Tensor, ...]:
        return tuple(torch.fx.Interpreter(self.root, graph=self.graph).run(*args))


class _Copier:
    """Copies nodes into a new graph. A view or a size is made again when it is first needed."""

    def __init__(self, steps: Steps) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self._steps = steps

    def __call__(self, wanted: Node) -> Node:
        for node in inputs_first(wanted, self.copies, is_leaf=self._is_size):
            if self._is_size(node):
                self.copies[node] = self._size(node)
            else:
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        return self.copies[wanted]

    def _is_size(self, node: Node) -> bool:
        return self._steps.role[node] is Role.SIZE

    def _size(self, node: Node) -> Node:
        layout = layout_of(roles.value_of(node))
        symbols = self._steps.symbols

        def size(*values: Any) -> Any:
            return size_from(layout, dict(zip(symbols, values, strict=True)))

        return self.graph.call_function(size, tuple(map(self, symbols.values())))


def _is_static(node: Node) -> bool:
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(roles.value_of(node), torch.nn.Parameter)


def _inputs(steps: Steps, occurrence: Occurrence) -> list[Node]:
    """What a call is given: its tensors, and the symbols that Inductor computes sizes from."""
    return list(dict.fromkeys((*occurrence.inputs, *steps.symbols.values())))


def _uses(steps: Steps, node: Node) -> Iterator[tuple[Node, Step]]:
    """Each step that is given ``node`` or something derived from it, with what it is given."""
    derived = [node]
    seen = {node}
    for given in derived:  # which grows
        for user in given.users:
            if steps.role[user] is not Role.DERIVED:
                if user in steps.step_of:
                    yield given, steps.step_of[user]
            elif user not in seen:
                seen.add(user)
                derived.append(user)


def _final_view(steps: Steps, occurrence: Occurrence, output: Node) -> Node:
    """The one view of all of ``output`` that is used afterwards, if no piece can hold its users."""
    uses = [(view, step) for view, step in _uses(steps, output) if step not in occurrence.steps]
    view = uses[0][0]
    for other, step in uses:
        if other is not view or not step.outside_because or steps.role[step.node] is Role.STATE:
            return output
    if steps.period[view] != steps.period[output] or steps.sources[view] != [output]:
        return output
    whole = roles.value_of(output)
    part = roles.value_of(view)
    tensors = isinstance(whole, torch.Tensor) and isinstance(part, torch.Tensor)
    return view if tensors and roles.fills(part, whole) else output


def _ending_in_views(steps: Steps, occurrences: list[Occurrence]) -> list[Occurrence]:
    """Move the views that lead to an op such as attention into the piece, to be traced once."""
    columns = []
    for column in zip(*(each.outputs for each in occurrences), strict=True):
        views = tuple(map(functools.partial(_final_view, steps), occurrences, column))
        alike = False
        with contextlib.suppress(UnshareableError):
            derived = all(view is not output for view, output in zip(views, column, strict=True))
            alike = derived and len({steps.describe(view).number for view in views}) == 1
        columns.append(views if alike else column)
    rows = zip(occurrences, *columns, strict=True)
    return [replace(each, outputs=outputs) for each, *outputs in rows]


def _extract(steps: Steps, occurrences: list[Occurrence]) -> Piece:
    copy = _Copier(steps)
    first = occurrences[0]
    for node in _inputs(steps, first):
        copy.copies[node] = copy.graph.placeholder(node.name)
    for node in (member for step in first.steps for member in step.members):
        copy(node)
    copy.graph.output(tuple(map(copy, first.outputs)))
    columns = list(enumerate(zip(*(each.inputs for each in occurrences), strict=True)))
    common = frozenset(index for index, column in columns if len(set(column)) == 1)
    static = tuple(index for index, column in columns if all(map(_is_static, column)))
    return Piece(steps.gm, copy.graph, common, static)


def fold(
    steps: Steps, pieces: list[list[Occurrence]], caller: Callable[[Piece], Callable[..., Any]]
) -> Graph:
    """The graph with a call of ``caller(piece)`` in the place of each occurrence."""
    copy = _Copier(steps)
    calls: dict[Step, tuple[Callable[..., Any], Occurrence]] = {}
    for occurrences in (_ending_in_views(steps, each) for each in pieces):
        call = caller(_extract(steps, occurrences))
        calls |= {each.steps[0]: (call, each) for each in occurrences}
    inside = {step for _, each in calls.values() for step in each.steps}
    for node in steps.gm.graph.nodes:
        if steps.role[node] is Role.INPUT:
            copy(node)
    for step in steps.row:
        if step in calls:
            call, each = calls[step]
            results = copy.graph.call_function(call, tuple(map(copy, _inputs(steps, each))))
            results.meta["stack_trace"] = step.node.meta.get("stack_trace")
            for index, node in enumerate(each.outputs):
                copy.copies[node] = copy.graph.call_function(operator.getitem, (results, index))
        elif step not in inside:
            for node in step.members:
                copy(node)
    return copy.graph
