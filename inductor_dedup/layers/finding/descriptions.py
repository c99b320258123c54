"""Describes what a node of Dynamo's graph does, leaving out which tensors it does it to.

Two nodes with one description compile alike. Names, classes and source lines play no part, and a
launch is described by its kernel's fingerprint.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node

from ...fingerprint import IndescribableError, describe, source_of
from ...support.patching import find
from ...tracing.declarations import jit_function, kernel_facts
from ...tracing.graphs import SIDE_TABLE, kernel_at
from ..reasons import Reason, Refusal, UnshareableError
from . import roles
from .roles import Role

_LITERALS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device)
_LITERALS += (torch.layout, torch.memory_format)  # type: ignore[assignment]
_SYMBOLIC = (torch.SymInt, torch.SymBool)
_depends_on_data = find("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")
_PythonArithmetic = find("torch.utils._sympy.reference:PythonReferenceAnalysis")
_interpret = find("torch.utils._sympy.interp:sympy_interp")


class Description(NamedTuple):
    number: int  # equal for nodes that do the same
    reads: tuple[Node, ...]  # what they do it to, looking through views and sizes


def _size(size: int | torch.SymInt | torch.SymBool) -> Hashable:
    if not isinstance(size, _SYMBOLIC):
        return int(size)
    if _depends_on_data(size):
        raise Reason.DATA_DEPENDENT.error()
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def layout_of(value: object) -> Hashable:
    """What compiled code may assume about a value."""
    if isinstance(value, torch.Tensor):
        if not roles.is_plain(value):
            raise Reason.NOT_PLAIN.error()
        sizes = tuple(map(_size, (*value.shape, *value.stride())))
        return value.dtype, value.device, sizes, value.requires_grad
    if isinstance(value, (tuple, list)):
        return tuple(map(layout_of, value))
    if isinstance(value, (int, *_SYMBOLIC)):
        return _size(value)
    if value is not None:
        raise Reason.OPAQUE_VALUE.error(type(value).__name__)
    return None


def size_from(layout: Hashable, symbols: Mapping[sympy.Expr, torch.SymInt]) -> Any:
    """The size or shape that ``layout_of`` described, computed from the symbols' present values."""
    if isinstance(layout, int):
        return layout
    if isinstance(layout, tuple):
        return torch.Size(size_from(each, symbols) for each in layout)
    return _interpret(_PythonArithmetic, symbols, layout)


class Describer:
    """Describes the nodes of one graph and of its subgraphs."""

    def __init__(self, role: dict[Node, Role]) -> None:
        self._role = role
        self._numbers: dict[Hashable, int] = {}
        self._fields: list[dict[str, Hashable]] = []
        self._known: dict[Node, Description | Refusal] = {}
        self._kernels: dict[int, Hashable] = {}

    def __call__(self, node: Node) -> Description:
        """Describe a node. Raises ``UnshareableError`` for one that no piece may hold."""
        self.prepare(node)
        known = self._known[node]
        if isinstance(known, Refusal):
            raise UnshareableError(known)
        return known

    def prepare(self, node: Node) -> None:
        """Describe a node now. If views are prepared in order, describing never recurses deeply."""
        if node not in self._known:
            try:
                self._known[node] = self._describe(node)
            except UnshareableError as error:
                self._known[node] = error.refusal

    def _describe(self, node: Node) -> Description:
        reads: list[Node] = []
        fields = self._fields_of(node, reads)
        if self._role[node] is Role.DERIVED:
            # Each view of a chain may read two earlier ones, which would double the list each time.
            distinct = {each: index for index, each in enumerate(dict.fromkeys(reads))}
            fields["sources"] = tuple(distinct[each] for each in reads)
            reads = list(distinct)
        number = self._numbers.setdefault(tuple(fields.items()), len(self._fields))
        if number == len(self._fields):
            self._fields.append(fields)
        return Description(number, tuple(reads))

    def difference(self, one: int, other: int) -> str:
        """The first thing in which two descriptions differ."""
        first = self._fields[one]
        second = self._fields[other]
        return next(name for name in {**first, **second} if first.get(name) != second.get(name))

    def _fields_of(self, node: Node, reads: list[Node]) -> dict[str, Hashable]:
        if node.op == "get_attr":
            return {"body": self._body(subgraph_of(node))}
        if self._role[node] is not Role.STATE:
            roles.check_node(node)
        if node.meta.get("custom"):
            raise Reason.ANNOTATED.error()
        fields: dict[str, Hashable] = {"function": node.target}
        given: dict[Any, Any] = {**dict(enumerate(node.args)), **node.kwargs}
        if roles.name_of(node) == roles.LAUNCH:
            fields |= self._launch(node)
            del given["kernel_idx"], given["constant_args_idx"]
            given = {**given.pop("kwargs"), "(grid)": given.pop("grid"), "(more)": given}
        for name, value in given.items():
            label = "grid" if name == "(grid)" else f"argument {name}"
            fields[label] = self._argument(value, reads)
        if self._role[node] is not Role.STATE and roles.name_of(node) not in roles.WRAPPERS:
            fields["result"] = layout_of(roles.value_of(node))
        return fields

    def _launch(self, node: Node) -> dict[str, Hashable]:
        kernel = kernel_at(node)
        if id(kernel) not in self._kernels:
            unique = source_of(jit_function(kernel)).unique_because
            hooks = [vars(config).get("pre_hook") for config in getattr(kernel, "configs", ())]
            alone = unique or any(hooks)
            self._kernels[id(kernel)] = id(kernel) if alone else kernel_facts([kernel])[0]
        fields = {"kernel": self._kernels[id(kernel)]}
        for name, value in SIDE_TABLE.get_constant_args(node.kwargs["constant_args_idx"]).items():
            try:
                fields[f"constant {name}"] = describe(value)
            except IndescribableError:
                fields[f"constant {name}"] = id(value)  # which the table keeps alive
        return fields

    def _argument(self, value: Any, reads: list[Node]) -> Hashable:
        if isinstance(value, Node):
            if self._role[value] is Role.DERIVED:
                derived = self(value)
                reads += derived.reads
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
            raise Reason.OPAQUE_VALUE.error(type(value).__name__)
        return repr(value)

    def _body(self, body: GraphModule) -> Hashable:
        """A subgraph, with each tensor described by the place where it is made."""
        if "_checkpoint_context_fn" in body.meta:
            raise Reason.CHECKPOINT_POLICY.error()
        places: dict[Node, int] = {}
        lines: list[Hashable] = []
        for node in body.graph.nodes:
            reads: list[Node] = []
            if node.op == "output":
                line = self._argument(node.args, reads)
            elif node.op == "placeholder":
                line = "input"
            elif self._role[node] is Role.DERIVED:  # which is described where it is used
                self.prepare(node)
                line = "derived"
            else:
                line = self(node).number
                reads += self(node).reads
            places[node] = len(places)
            lines.append((line, *map(places.get, reads)))
        return tuple(lines)


def subgraph_of(node: Node) -> GraphModule:
    """The subgraph that a ``get_attr`` node names."""
    found = getattr(node.graph.owning_module, str(node.target), None)
    if not isinstance(found, GraphModule):
        raise Reason.CONSTANT.error()
    return found
