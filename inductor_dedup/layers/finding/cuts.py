"""Finds the places between steps at which a graph can be cut without losing a fusion.

A cut lies next to a barrier: a user kernel, an opaque op or attention. It never separates a value
from a reader that Inductor might fuse with it, nor a tensor from the step that writes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..reasons import Reason
from . import roles
from .descriptions import subgraph_of
from .roles import Role
from .steps import Steps

_EVERYWHERE = 3  # stretches between barriers; a tensor used in so many belongs to no one layer


@dataclass(eq=False)
class _Memory:
    """The storage of a tensor and of its views."""

    maker: _Operation | None = None
    uses: list[_Use] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Operation:
    """A step, or a node in the body of one."""

    step: int
    role: Role
    barriers_before: int


class _Use(NamedTuple):
    operation: _Operation
    writes: bool


class _Flow:
    """Every operation in order, looking into autograd functions and checkpoints."""

    def __init__(self, steps: Steps, role_of_matmul: Role) -> None:
        self._role = steps.role
        self._matmul = role_of_matmul
        self.operations: list[_Operation] = []
        self.memories: list[_Memory] = []
        self._barriers = 0
        self._writes: dict[object, list[int]] = {}
        self._describe = steps.describe
        held: dict[Node, Any] = {}
        for index, step in enumerate(steps.row):
            for node in step.members:
                self._visit(node, index, held, described=not step.outside_because)

    def _memory(self, node: Node, held: dict[Node, Any]) -> Any:
        """The memory that a node's result lies in: a list for several results, None for none."""
        views = []
        while node not in held:
            viewed = roles.aliased_input(node) if self._role[node] is Role.DERIVED else None
            if viewed:
                views.append(node)
                node = viewed
            else:
                held[node] = self._new(node, None)
        held.update(dict.fromkeys(views, held[node]))
        return held[node]

    def _new(self, node: Node, maker: _Operation | None) -> _Memory | None:
        if not roles.tensors_of(node):
            return None
        self.memories.append(_Memory(maker))
        return self.memories[-1]

    def _written(self, node: Node, *, described: bool) -> list[Node]:
        """Analysing a launch is slow, so it is done once for those that are alike."""
        if not described or roles.name_of(node) != roles.LAUNCH:
            return roles.written_by(node)
        given = tree_leaves(node.kwargs)
        key = self._describe(node).number, tuple(map(given.index, node.all_input_nodes))
        if key not in self._writes:
            self._writes[key] = list(map(given.index, roles.written_by(node)))
        return [given[index] for index in self._writes[key]]

    def _visit(self, node: Node, step: int, held: dict[Node, Any], *, described: bool) -> None:
        role = self._matmul if self._role[node] is Role.MATMUL else self._role[node]
        if role is Role.PART:
            whole = self._memory(node.all_input_nodes[0], held)
            if isinstance(whole, (tuple, list)):
                held[node] = whole[node.args[1]]
            else:
                held[node] = whole and self._new(node, whole.maker)
        elif roles.name_of(node) in roles.WRAPPERS:
            held[node] = self._visit_body(node, step, held, described=described)
        elif role is Role.EMPTY:
            held[node] = self._new(node, _Operation(step, role, self._barriers))
        elif role not in (Role.INPUT, Role.DERIVED, Role.STATE):
            this = _Operation(step, role, self._barriers)
            self.operations.append(this)
            self._barriers += role is Role.BARRIER
            written = self._written(node, described=described)
            for source in node.all_input_nodes:
                for memory in filter(None, tree_leaves(self._memory(source, held))):
                    memory.uses.append(_Use(this, writes=source in written))
            alias = roles.aliased_input(node)
            held[node] = self._memory(alias, held) if alias else self._new(node, this)

    def _visit_body(self, node: Node, step: int, held: dict[Node, Any], *, described: bool) -> Any:
        graph = subgraph_of(node.all_input_nodes[0]).graph
        given = zip(graph.find_nodes(op="placeholder")[::-1], node.args[::-1], strict=False)
        inner = {name: self._memory(arg, held) for name, arg in given if isinstance(arg, Node)}
        for each in graph.nodes:
            self._visit(each, step, inner, described=described)
        returned = graph.output_node().args[0]
        if roles.name_of(node) == roles.WRAPPERS[0]:
            returned = returned[0]  # the rest is saved for the backward pass
        if isinstance(returned, Node):
            return self._memory(returned, inner)
        return [self._memory(each, inner) if isinstance(each, Node) else None for each in returned]


def _stretches(uses: list[_Use]) -> int:
    return len({operation.barriers_before for operation, _ in uses})


def _fusions(memory: _Memory, *, relaxed: bool) -> Iterator[tuple[int, int]]:
    """The pairs of steps that Inductor might fuse through this memory."""
    maker = memory.maker
    is_stored = relaxed or _stretches(memory.uses) >= _EVERYWHERE
    for user, writes in memory.uses:
        if maker and maker.role in (Role.FUSIBLE, Role.MATMUL) and user.role is Role.FUSIBLE:
            is_read_back = is_stored and user.barriers_before > maker.barriers_before
            if not is_read_back:
                yield maker.step, user.step
        is_stored |= user.role is not Role.FUSIBLE
        if writes:
            maker = user
            is_stored = relaxed


class _Ties:
    """The stretches of the row that no cut may divide."""

    def __init__(self, steps: Steps) -> None:
        self._row = steps.row
        self._changes = [0] * (len(steps.row) + 1)  # in the number of ties, from step to step

    def are_near(self, first: int, last: int) -> bool:
        """A tie over more than a third of the graph would leave nothing that could repeat."""
        return last - first <= len(self._row) // 3

    def add(self, first: int, last: int) -> None:
        """Keep two steps in one piece or, if they are far apart, both out of any."""
        if self.are_near(first, last):
            self._changes[first + 1] += 1
            self._changes[last + 1] -= 1
        else:
            self._row[first].keep_outside(Reason.FUSES_FAR_AWAY.refusal())
            self._row[last].keep_outside(Reason.FUSES_FAR_AWAY.refusal())

    def add_writes(self, memory: _Memory) -> None:
        """A piece may write only what it has made."""
        writes = [use for use in memory.uses if use.writes]
        born = memory.maker.step if memory.maker else None
        is_local = _stretches(writes) < _EVERYWHERE
        for writer, _ in writes:
            if born is not None and is_local and self.are_near(born, writer.step):
                self.add(born, writer.step)
            elif born != writer.step:
                self._row[writer.step].keep_outside(Reason.WRITES_OUTSIDE.refusal())

    def uncut(self) -> set[int]:
        """The steps that no piece may start at."""
        return {step for step, ties in enumerate(itertools.accumulate(self._changes)) if ties}


def _beside_barriers(operations: list[_Operation], last_step: int) -> set[int]:
    """The steps that follow a barrier, or are one. The graph's two ends count as barriers."""
    start = _Operation(-1, Role.BARRIER, 0)
    end = _Operation(last_step, Role.BARRIER, 0)
    places: set[int] = set()
    for before, after in itertools.pairwise((start, *operations, end)):
        if Role.BARRIER in (before.role, after.role):
            places.update(range(before.step + 1, after.step + 1))
    return places


def find_cuts(steps: Steps, *, relaxed: bool, fuses_matmuls: bool) -> tuple[list[int], list[int]]:
    """The steps that a piece may start at, and how many operations each step holds.

    ``relaxed`` also cuts a value from a reader behind a barrier, which costs a store. Steps that
    belong with something far away, such as a write to an input, are marked to stay outside.
    """
    flow = _Flow(steps, Role.FUSIBLE if fuses_matmuls else Role.MATMUL)
    ties = _Ties(steps)
    for memory in flow.memories:
        ties.add_writes(memory)
        for first, last in _fusions(memory, relaxed=relaxed):
            ties.add(first, last)
    weights = [0] * len(steps.row)
    for operation in flow.operations:
        weights[operation.step] += 1
    cuts = _beside_barriers(flow.operations, len(steps.row) - 1) - ties.uncut()
    return sorted(cuts), weights
