"""Describes what a node of Dynamo's graph does, leaving out which tensors it does it to.

Two nodes with one description compile alike. Names, classes and source lines play no part, and a
launch is described by its kernel's fingerprint.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...fingerprint import IndescribableError, describe, source_of
from ...support.patching import find
from ...tracing.declarations import jit_function, kernel_facts
from . import roles
from .roles import Role

_LITERALS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device)
_LITERALS += (torch.layout, torch.memory_format)  # type: ignore[assignment]
_SYMBOLIC = (torch.SymInt, torch.SymBool)
_HOPS = "torch._higher_order_ops.triton_kernel_wrap"


class UnshareableError(Exception):
    """Part of a graph has to be compiled where it stands. The message says why, for the report."""


class Description(NamedTuple):
    number: int  # equal for nodes that do the same
    reads: tuple[Node, ...]  # what they do it to, looking through views and sizes


def _size(size: Any) -> Hashable:
    if not isinstance(size, _SYMBOLIC):
        return int(size)
    if find("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")(size):
        raise UnshareableError("a size depends on the data")
    expression: Any = size.node.expr
    return int(expression) if expression.is_Integer else expression


def layout_of(value: Any) -> Hashable:
    """What compiled code may assume about a value."""
    if isinstance(value, torch.Tensor):
        if not roles.is_plain(value):
            raise UnshareableError("it works on a tensor subclass, or on no plain tensor")
        sizes = tuple(map(_size, (*value.shape, *value.stride())))
        return value.dtype, value.device, sizes, value.requires_grad
    if isinstance(value, (tuple, list)):
        return tuple(map(layout_of, value))
    if isinstance(value, (int, *_SYMBOLIC)):
        return _size(value)
    if value is not None:
        raise UnshareableError(f"it works on a {type(value).__name__}")
    return None


def size_from(layout: Any, symbols: dict[Any, Any]) -> Any:
    """The size or shape that ``layout_of`` described, computed from the symbols' present values."""
    if isinstance(layout, (int, tuple)):
        return (
            layout if isinstance(layout, int) else torch.Size(size_from(n, symbols) for n in layout)
        )
    analysis = find("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return find("torch.utils._sympy.interp:sympy_interp")(analysis, symbols, layout)


class Describer:
    """Describes the nodes of one graph and of its subgraphs."""

    def __init__(self, role: dict[Node, Role]) -> None:
        self._role = role
        self._numbers: dict[Hashable, int] = {}
        self._fields: list[dict[str, Hashable]] = []
        self._known: dict[Node, Description] = {}
        self._kernels: dict[int, Hashable] = {}

    def __call__(self, node: Node) -> Description:
        """Raises ``UnshareableError`` for a node that no piece may hold."""
        if node not in self._known:
            reads: list[Node] = []
            fields = self._fields_of(node, reads)
            number = self._numbers.setdefault(tuple(fields.items()), len(self._fields))
            if number == len(self._fields):
                self._fields.append(fields)
            self._known[node] = Description(number, tuple(reads))
        return self._known[node]

    def difference(self, one: int, other: int) -> str:
        """The first thing in which two descriptions differ."""
        first, second = self._fields[one], self._fields[other]
        return next(name for name in {**first, **second} if first.get(name) != second.get(name))

    def _fields_of(self, node: Node, reads: list[Node]) -> dict[str, Hashable]:
        if node.op == "get_attr":
            return {"body": self._body(subgraph_of(node))}
        if self._role[node] is not Role.STATE and (why := roles.why_outside(node)):
            raise UnshareableError(why)
        if node.meta.get("custom"):
            raise UnshareableError("it is annotated, or runs on a stream of its own")
        fields: dict[str, Hashable] = {"function": node.target}
        given: dict[Any, Any] = {**dict(enumerate(node.args)), **node.kwargs}
        if roles.name_of(node) == roles.LAUNCH:
            fields |= self._launch(given.pop("kernel_idx"), given.pop("constant_args_idx"))
            given = {**given.pop("kwargs"), "(grid)": given.pop("grid"), "(more)": given}
        for name, value in given.items():
            label = "grid" if name == "(grid)" else f"argument {name}"
            fields[label] = self._argument(value, reads)
        if self._role[node] is not Role.STATE and roles.name_of(node) not in roles.WRAPPERS:
            fields["result"] = layout_of(roles.value_of(node))
        return fields

    def _launch(self, kernel_index: int, constants_index: int) -> dict[str, Hashable]:
        table = find(f"{_HOPS}:kernel_side_table")
        kernel = table.get_kernel(kernel_index)
        if id(kernel) not in self._kernels:
            unique = source_of(jit_function(kernel)).unique_because
            options = [vars(config).get("pre_hook") for config in getattr(kernel, "configs", ())]
            alone = unique or any(options)
            self._kernels[id(kernel)] = id(kernel) if alone else kernel_facts([kernel])[0]
        fields = {"kernel": self._kernels[id(kernel)]}
        for name, value in table.get_constant_args(constants_index).items():
            try:
                fields[f"constant {name}"] = describe(value)
            except IndescribableError:
                fields[f"constant {name}"] = id(value)  # which the table keeps alive
        return fields

    def _argument(self, value: Any, reads: list[Node]) -> Hashable:
        if isinstance(value, Node):
            if self._role[value] is Role.DERIVED:
                reads += (derived := self(value)).reads
                return "derived", derived.number
            if self._role[value] is Role.SIZE:
                return "size", layout_of(roles.value_of(value))
            reads.append(value)
            is_opaque = self._role[value] is Role.STATE or roles.name_of(value) in roles.WRAPPERS
            return "given", None if is_opaque else layout_of(roles.value_of(value))
        if isinstance(value, slice):
            return "slice", self._argument((value.start, value.stop, value.step), reads)
        if isinstance(value, dict):
            return "dict", self._argument(list(value.items()), reads)
        if isinstance(value, (tuple, list)):  # a list indexes otherwise than a tuple
            return isinstance(value, list), *(self._argument(each, reads) for each in value)
        if type(value) not in _LITERALS:
            raise UnshareableError(f"it is given a {type(value).__name__}")
        return repr(value)

    def _body(self, body: GraphModule) -> Hashable:
        """A subgraph, with each tensor described by the place where it is made."""
        if "_checkpoint_context_fn" in body.meta:
            raise UnshareableError("its checkpoint has a policy, which is the user's code")
        places: dict[Node, int] = {}
        lines: list[Hashable] = []
        for node in body.graph.nodes:
            reads: list[Node] = []
            if node.op == "output":
                line = self._argument(node.args, reads)
            elif node.op == "placeholder" or self._role[node] is Role.DERIVED:
                line = node.op == "placeholder"
            else:
                line, reads = self(node).number, [*self(node).reads]
            places[node] = len(places)
            lines.append((line, *map(places.get, reads)))
        return tuple(lines)


def subgraph_of(node: Node) -> GraphModule:
    """The subgraph that a ``get_attr`` node names."""
    found = getattr(node.graph.owning_module, str(node.target), None)
    if not isinstance(found, GraphModule):
        raise UnshareableError("it uses a constant of the graph")
    return found
