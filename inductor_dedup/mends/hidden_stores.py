"""Shows torch's mutation analysis the stores that it would miss.

It follows each store's pointer back to a parameter. It loses one that reaches the store by a jump,
as after an early ``return``, or that a loop swaps for another. Before torch 2.15 it also overlooks
a descriptor's atomics and scatters. The graph then takes a written tensor for unchanged.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..support.patching import find

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_Op, _Param, _Intermediate = (find(f"{_HOPS}:{name}") for name in ("Op", "Param", "Intermediate"))
_STORES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store")
_OVERLOOKED_STORES = ("tt.descriptor_reduce", "tt.descriptor_scatter")

_Pointer = int | None
"""The id of a value in Triton's IR, or None for a value that is no pointer or descriptor."""
_Sources = dict[_Pointer, list[_Pointer]]

_STORED, _JUMPED = -1, -2  # stand for all that a function stores through, or passes in a jump


def _pointers(values: Iterable[Any]) -> list[_Pointer]:
    kinds = ((value.id(), str(value.get_type())) for value in values)
    return [name if "ptr<" in kind or "tensordesc<" in kind else None for name, kind in kinds]


def _connect(edges: _Sources, values: Iterable[_Pointer], sources: Iterable[_Pointer]) -> None:
    for value, source in zip(values, sources, strict=False):
        edges[value].append(source)


@dataclass
class _Function:
    """Where each pointer of one jit function comes from: by ways that torch knows, or by others."""

    parameters: list[_Pointer] = field(default_factory=list)
    calls: list[tuple[str, list[_Pointer]]] = field(default_factory=list)
    known: _Sources = field(default_factory=lambda: defaultdict(list))
    hidden: _Sources = field(default_factory=lambda: defaultdict(list))

    def parameters_behind(self, pointers: list[_Pointer], *, by_any_way: bool) -> list[int]:
        found, seen = list(pointers), {None, *pointers}
        for each in found:  # which grows
            if each is not None:
                new = {*self.known[each], *(self.hidden[each] if by_any_way else ())} - seen
                seen |= new
                found += new
        return [i for i, each in enumerate(self.parameters) if each is not None and each in seen]


class _Reader:
    """Is shown the ops of a module, each after those inside it."""

    def __init__(self) -> None:
        self.functions: dict[str, _Function] = {}
        self._function = _Function()
        self._blocks: dict[int, dict[int, list[_Pointer]]] = defaultdict(dict)  # by region
        self._yielded: dict[int, list[_Pointer]] = defaultdict(list)

    def visit(self, op: Any) -> None:
        if (name := op.get_name()) == "builtin.module":
            return
        block = op.get_block()
        if block.id() not in self._blocks[region := block.get_parent().id()]:
            arguments = map(block.get_argument, range(block.get_num_arguments()))
            self._blocks[region][block.id()] = _pointers(arguments)
        operands = _pointers(map(op.get_operand, range(op.get_num_operands())))
        results = _pointers(map(op.get_result, range(op.get_num_results())))
        inner = [op.get_region(i).id() for i in range(op.get_num_regions())]
        known, hidden = self._function.known, self._function.hidden

        if name == "tt.func":
            self._end_function(op.get_str_attr("sym_name"), *inner)
        elif name in _STORES:
            known[_STORED].append(operands[0])
        elif name in _OVERLOOKED_STORES:
            hidden[_STORED].append(operands[0])
        elif name.startswith("cf."):
            hidden[_JUMPED] += operands
        elif name in ("scf.yield", "scf.condition"):
            self._yielded[region] = operands if name == "scf.yield" else operands[1:]
        elif name == "scf.if":
            for branch in inner:
                _connect(known, results, self._yielded[branch])
        elif name == "scf.for":  # which starts with two bounds and a step, and has a counter
            self._loop(operands[3:], results, inner, counters=1)
        elif name == "scf.while":
            self._loop(operands, results, inner, counters=0)
        elif name != "tt.load":
            for result in results:
                known[result] += operands
        if name == "tt.call":
            self._function.calls.append((op.get_flat_symbol_ref_attr("callee"), operands))

    def _loop(
        self, first: list[_Pointer], results: list[_Pointer], regions: list[int], counters: int
    ) -> None:
        """A ``for`` has one region. The two of a ``while``, its test and body, feed each other."""
        known, hidden = self._function.known, self._function.hidden
        for region, before in zip(regions, reversed(regions), strict=True):
            (arguments,) = self._blocks[region].values()
            _connect(known, arguments[counters:], first)
            _connect(hidden, arguments[counters:], self._yielded[before])
        _connect(known, results, self._yielded[regions[-1]])
        _connect(hidden, results, first if counters else self._yielded[regions[0]])

    def _end_function(self, name: str, body: int) -> None:
        function, self._function = self._function, _Function()
        function.parameters, *later_blocks = self._blocks[body].values()
        for arguments in later_blocks:
            _connect(function.hidden, arguments, [_JUMPED] * len(arguments))
        self.functions[name] = function


def add_to(functions: dict[str, dict[Any, list[Any]]], module: Any) -> None:
    """Give the kernel, in torch's ``functions``, a store to each parameter that it would miss."""
    reader = _Reader()
    module.walk(reader.visit)

    @functools.cache
    def written(name: str, *, by_any_way: bool) -> list[int]:
        function = reader.functions[name]
        stored: list[_Pointer] = [_STORED]
        for callee, operands in function.calls:
            stored += (operands[i] for i in written(callee, by_any_way=by_any_way))
        return function.parameters_behind(stored, by_any_way=by_any_way)

    kernel, nothing = next(iter(functions)), _Intermediate(-1)
    for position in {*written(kernel, by_any_way=True)} - {*written(kernel, by_any_way=False)}:
        functions[kernel][nothing].append(_Op("tt.store", None, [_Param(position)], nothing))
