"""Reads Dynamo's graph as a row of steps: the nodes that do work, in the order of the program."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from ...support.patching import find
from ...tracing.declarations import jit_function
from ...tracing.graphs import nodes_of
from . import roles
from .descriptions import Describer, Description, UnshareableError
from .roles import Role

# With these, a view or a gradient depends on more than the nodes that lead to it.
_CHANGES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("set_", "resize_", "resize_as_", "resize_storage_bytes_", "detach_", "requires_grad_"),
}
_WATCHES_GRADIENTS = {"grad", "backward", "retain_grad", "accumulate_grad_"}


@dataclass(eq=False)
class Step:
    """A node that does work, with the allocations that it is first to use, and its results."""

    node: Node
    members: list[Node]
    described: list[Description] = field(default_factory=list)  # of each member
    outside_because: str | None = None  # why no piece may hold it

    @property
    def key(self) -> object:
        """Equal for steps that do the same."""
        return self if self.outside_because else tuple(each.number for each in self.described)

    @property
    def title(self) -> str:
        """What the user calls it."""
        if roles.name_of(self.node) != roles.LAUNCH:
            return roles.name_of(self.node)
        table = find("torch._higher_order_ops.triton_kernel_wrap:kernel_side_table")
        return str(jit_function(table.get_kernel(self.node.kwargs["kernel_idx"])).__name__)


def check_node(node: Node) -> None:
    """Raises for a node that keeps its whole graph from being shared."""
    name = roles.name_of(node) if node.op.startswith("call") else ""
    if name in _CHANGES_IN_PLACE:
        raise UnshareableError(f"{name} changes what a tensor is, in place")
    if name in _WATCHES_GRADIENTS or "_hook" in name or "_grad_increment" in name:
        raise UnshareableError(f"{name} looks at gradients inside the graph")


class Steps:
    """The steps of one graph, and the role of each node in it and in its subgraphs."""

    def __init__(self, gm: GraphModule) -> None:
        self.gm = gm
        self.role: dict[Node, Role] = {}
        for node in nodes_of(gm):
            check_node(node)
            self.role[node] = Role.STATE if node.op == "output" else roles.role_of(node)
        self.symbols = {
            value.node.expr: node
            for node in gm.graph.find_nodes(op="placeholder")
            if isinstance(value := roles.value_of(node), torch.SymInt) and value.node.expr.is_Symbol
        }
        self.role.update(dict.fromkeys(filter(self._is_known_size, gm.graph.nodes), Role.SIZE))
        self.period: dict[Node, int] = {}  # how often the modes have changed before each node
        pinned = self._pin_what_cannot_move()
        self.describe = Describer(self.role)
        self.row: list[Step] = []
        self.step_of: dict[Node, Step] = {}
        for node in gm.graph.nodes:
            if self.role[node] is Role.PART and (whole := self.step_of.get(node.args[0])):
                self._add(whole, node)
            elif self.role[node] not in (Role.INPUT, Role.DERIVED, Role.SIZE, Role.EMPTY):
                self.row.append(step := Step(node, []))
                if node in pinned or self.role[node] is Role.STATE:
                    step.outside_because = "the grad mode or autocast changes there"
                self._add(step, node)

    def _is_known_size(self, node: Node) -> bool:
        if self.role[node] is not Role.DERIVED or roles.name_of(node) not in ("size", "numel"):
            return False
        used = find("torch.fx.experimental.symbolic_shapes:free_symbols")(roles.value_of(node))
        return set(used) <= self.symbols.keys()

    def _pin_what_cannot_move(self) -> set[Node]:
        """A view or an allocation is made where it is used, unless the modes differ there."""
        changes, period = 0, self.period
        for node in self.gm.graph.nodes:
            period[node] = changes
            changes += self.role[node] is Role.STATE
        pinned = set()
        for node in self.gm.graph.nodes:
            moves = self.role[node] in (Role.DERIVED, Role.EMPTY) and roles.tensors_of(node)
            if moves and any(period[user] != period[node] for user in node.users):
                pinned.add(node)
        self.role.update(dict.fromkeys(pinned, Role.FUSIBLE))
        return pinned

    def sources(self, node: Node) -> list[Node]:
        """The inputs of ``node``, with views and sizes traced back to what they are made from."""
        inputs = node.all_input_nodes
        found = (self.sources(n) if self.role[n] is Role.DERIVED else [n] for n in inputs)
        return list(dict.fromkeys(each for some in found for each in some))

    def _add(self, step: Step, node: Node) -> None:
        self.step_of[node] = step
        for source in self.sources(node):
            if self.role[source] is Role.EMPTY and source not in self.step_of:
                self._add(step, source)
        step.members.append(node)
        try:
            if not step.outside_because:
                step.described.append(self.describe(node))
        except UnshareableError as why:
            step.outside_because = str(why)
