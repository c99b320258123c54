"""Reads Dynamo's graph as a row of steps: the nodes that do work, in the order of the program."""

from __future__ import annotations

from dataclasses import dataclass, field

import sympy
import torch
from torch.fx import GraphModule, Node

from ...support.patching import find
from ...tracing.declarations import jit_function
from ...tracing.graphs import kernel_at, nodes_of
from ..reasons import Reason, Refusal, UnshareableError
from . import roles
from .descriptions import Describer, Description
from .roles import Role

_free_symbols = find("torch.fx.experimental.symbolic_shapes:free_symbols")

# With these, a view or a gradient depends on more than the nodes that lead to it.
_CHANGES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("set_", "resize_", "resize_as_", "resize_storage_bytes_", "detach_", "requires_grad_"),
}
_WATCHES_GRADIENTS = {
    *("grad", "backward", "retain_grad", "accumulate_grad_"),
    *("_enter_dual_level", "_make_dual"),  # forward mode, for which a piece has no formula
}
_NO_STEPS = (Role.INPUT, Role.DERIVED, Role.SIZE, Role.EMPTY)


@dataclass(eq=False)
class Step:
    """A node that does work, with the allocations that it is first to use, and its results."""

    node: Node
    members: list[Node] = field(default_factory=list)
    described: list[Description] = field(default_factory=list)  # of each member
    outside_because: Refusal | None = None  # why no piece may hold it

    @property
    def key(self) -> object:
        """Equal for steps that do the same."""
        return self if self.outside_because else tuple(each.number for each in self.described)

    @property
    def title(self) -> str:
        """What the user calls it."""
        name = roles.name_of(self.node)
        return str(jit_function(kernel_at(self.node)).__name__) if name == roles.LAUNCH else name

    def keep_outside(self, refusal: Refusal) -> None:
        """The first reason is the one that the report gives."""
        self.outside_because = self.outside_because or refusal


def _check_node(node: Node) -> None:
    """Raises for a node that keeps its whole graph from being shared."""
    name = roles.name_of(node) if node.op.startswith("call") else ""
    if name in _CHANGES_IN_PLACE:
        raise Reason.CHANGES_IN_PLACE.error(name)
    if name in _WATCHES_GRADIENTS or "_hook" in name or "_grad_increment" in name:
        raise Reason.WATCHES_GRADIENTS.error(name)
    if roles.is_convolution(node):
        raise Reason.CONVOLUTION.error()


def _symbols_of(gm: GraphModule) -> dict[sympy.Symbol, Node]:
    """The graph's input for each of its symbolic sizes."""
    inputs = ((roles.value_of(node), node) for node in gm.graph.find_nodes(op="placeholder"))
    sizes = ((value.node.expr, node) for value, node in inputs if isinstance(value, torch.SymInt))
    return {expression: node for expression, node in sizes if expression.is_Symbol}


class Steps:
    """The steps of one graph, and the role of each node in it and in its subgraphs."""

    def __init__(self, gm: GraphModule) -> None:
        self.gm = gm
        self.symbols = _symbols_of(gm)
        self.role: dict[Node, Role] = {}
        for node in nodes_of(gm):
            _check_node(node)
            self.role[node] = roles.role_of(node)
        self.role.update(dict.fromkeys(filter(self._is_known_size, gm.graph.nodes), Role.SIZE))

        self.period: dict[Node, int] = {}  # how often the modes have changed before each node
        changes = 0
        for node in gm.graph.nodes:
            self.period[node] = changes
            changes += self.role[node] is Role.STATE
        pinned = set(filter(self._cannot_move, gm.graph.nodes))
        self.role.update(dict.fromkeys(pinned, Role.FUSIBLE))

        self.describe = Describer(self.role)
        self.sources: dict[Node, list[Node]] = {}  # each node's inputs, behind views and sizes
        self.row: list[Step] = []
        self.step_of: dict[Node, Step] = {}
        for node in gm.graph.nodes:
            self._read(node, is_pinned=node in pinned)

    def _is_known_size(self, node: Node) -> bool:
        if self.role[node] is not Role.DERIVED or roles.name_of(node) not in ("size", "numel"):
            return False
        return set(_free_symbols(roles.value_of(node))) <= self.symbols.keys()

    def _cannot_move(self, node: Node) -> bool:
        """A view or an allocation is made where it is used, unless the modes differ there."""
        if self.role[node] not in (Role.DERIVED, Role.EMPTY) or not roles.tensors_of(node):
            return False
        return any(self.period[user] != self.period[node] for user in node.users)

    def _read(self, node: Node, *, is_pinned: bool) -> None:
        """Nodes come in order, so no chain of views is walked twice."""
        sources = []
        for given in node.all_input_nodes:
            sources += self.sources[given] if self.role[given] is Role.DERIVED else [given]
        self.sources[node] = list(dict.fromkeys(sources))

        role = self.role[node]
        if role is Role.DERIVED:
            self.describe.prepare(node)
        elif role is Role.PART and (whole := self.step_of.get(node.args[0])):
            self._add(whole, node)
        elif role not in _NO_STEPS:
            step = Step(node)
            self.row.append(step)
            if is_pinned or role is Role.STATE:
                step.keep_outside(Reason.MODE_CHANGE.refusal())
            self._add(step, node)

    def _add(self, step: Step, node: Node) -> None:
        self.step_of[node] = step
        for source in self.sources[node]:
            if self.role[source] is Role.EMPTY and source not in self.step_of:
                self._add(step, source)
        step.members.append(node)
        try:
            if not step.outside_because:
                step.described.append(self.describe(node))
        except UnshareableError as error:
            step.keep_outside(error.refusal)
