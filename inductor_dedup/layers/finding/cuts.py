"""Finds the places between steps at which a graph can be cut without losing a fusion.

A cut lies next to a barrier: a user kernel, an opaque op or attention. It never separates a value
from a reader that Inductor might fuse with it, nor a tensor from the step that writes it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from . import roles
from .descriptions import subgraph_of
from .roles import Role
from .steps import Steps

_EVERYWHERE = 3  # stretches between barriers; a tensor used in so many belongs to no one layer


@dataclass(eq=False)
class _Memory:
    """The storage of a tensor and of its views."""

    maker: _Operation | None = None
    uses: list[tuple[_Operation, bool]] = field(default_factory=list)  # True for a write


@dataclass(frozen=True, eq=False)
class _Operation:
    """A step, or a node in the body of one."""

    step: int
    role: Role
    barriers_before: int


class _Flow:
    """Every operation in order, looking into autograd functions and checkpoints."""

    def __init__(self, steps: Steps, role_of_matmul: Role) -> None:
        self._role, self._matmul = steps.role, role_of_matmul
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
        if node not in held:
            viewed = roles.aliased_input(node) if self._role[node] is Role.DERIVED else None
            held[node] = self._memory(viewed, held) if viewed else self._new(node, None)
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
            self.operations.append(this := _Operation(step, role, self._barriers))
            self._barriers += role is Role.BARRIER
            written = self._written(node, described=described)
            for source in node.all_input_nodes:
                for memory in filter(None, tree_leaves(self._memory(source, held))):
                    memory.uses.append((this, source in written))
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


def _stretches(uses: list[tuple[_Operation, bool]]) -> int:
    return len({operation.barriers_before for operation, _ in uses})


def _fusions(memory: _Memory, *, relaxed: bool) -> Iterator[tuple[int, int]]:
    """The pairs of steps that Inductor might fuse through this memory."""
    maker, stored = memory.maker, relaxed or _stretches(memory.uses) >= _EVERYWHERE
    for user, writes in memory.uses:
        if maker and maker.role in (Role.FUSIBLE, Role.MATMUL) and user.role is Role.FUSIBLE:
            read_back = stored and user.barriers_before > maker.barriers_before
            if not read_back:
                yield maker.step, user.step
        stored |= user.role is not Role.FUSIBLE
        if writes:
            maker, stored = user, relaxed


def find_cuts(steps: Steps, *, relaxed: bool, fuses_matmuls: bool) -> tuple[list[int], list[int]]:
    """The steps that a piece may start at, and how many operations each step holds.

    ``relaxed`` also cuts a value from a reader behind a barrier, which costs a store. Steps that
    belong with something far away, such as a write to an input, are marked to stay outside.
    """
    flow = _Flow(steps, Role.FUSIBLE if fuses_matmuls else Role.MATMUL)
    ties = [0] * (len(steps.row) + 1)

    def keep_outside(index: int, why: str) -> None:
        steps.row[index].outside_because = steps.row[index].outside_because or why

    def is_near(first: int, last: int) -> bool:
        return last - first <= len(steps.row) // 3

    for memory in flow.memories:
        pairs, writes = list(_fusions(memory, relaxed=relaxed)), [u for u in memory.uses if u[1]]
        born = memory.maker.step if memory.maker and _stretches(writes) < _EVERYWHERE else None
        for writer, _ in writes:
            if born is not None and is_near(born, writer.step):
                pairs.append((born, writer.step))
            elif not memory.maker or memory.maker.step != writer.step:
                keep_outside(writer.step, "it writes a tensor from outside")
        for first, last in pairs:
            if is_near(first, last):
                ties[first + 1] += 1
                ties[last + 1] -= 1
            else:
                for end in (first, last):
                    keep_outside(end, "it may fuse with a node far away")
    tied, weights = list(itertools.accumulate(ties)), [0] * len(steps.row)
    for operation in flow.operations:
        weights[operation.step] += 1
    ends = _Operation(-1, Role.BARRIER, 0), _Operation(len(steps.row) - 1, Role.BARRIER, 0)
    cuts: set[int] = set()  # the last step is the graph's output
    for before, after in itertools.pairwise((ends[0], *flow.operations, ends[1])):
        if Role.BARRIER in (before.role, after.role):
            cuts.update(range(before.step + 1, after.step + 1))
    return sorted(cut for cut in cuts if not tied[cut]), weights
