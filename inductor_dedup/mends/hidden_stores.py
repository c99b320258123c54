"""Shows torch's mutation analysis the stores that it would miss.

It follows each store's pointer back to a parameter. It loses one that reaches the store by a jump,
as after an early ``return``, or that a loop swaps for another. Before torch 2.15 it also overlooks
a descriptor's atomics and scatters. The graph then takes a written tensor for unchanged.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..support.patching import find

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_Op, _Param, _Intermediate = (find(f"{_HOPS}:{name}") for name in ("Op", "Param", "Intermediate"))
_STORES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store")
_OVERLOOKED_STORES = ("tt.descriptor_reduce", "tt.descriptor_scatter")
_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_MAY_POINT = re.compile(r"ptr<|tensordesc<|i64")  # in a type; a kernel may cast to an integer

_Pointer = int | None
"""The id of a value in Triton's IR, or None for a value that can hold no address."""
_Sources = dict[_Pointer, list[_Pointer]]

_STORED = -1  # stands for all that a function stores through, and -2, -3, ... for its results


def _pointers(values: Iterable[Any]) -> list[_Pointer]:
    return [each.id() if _MAY_POINT.search(str(each.get_type())) else None for each in values]


def _connect(edges: _Sources, values: Iterable[_Pointer], sources: Iterable[_Pointer]) -> None:
    for value, source in zip(values, sources, strict=False):
        edges[value].append(source)


def _targets_of_jumps(module: Any) -> Iterator[list[int]]:
    """The numbers of the blocks that each jump leads to. Triton shows those only in the text."""
    for line in re.findall(r"^ *cf\.(?:cond_)?br .*", str(module), re.MULTILINE):
        yield list(map(int, re.findall(r"\^bb(\d+)", line)))


@dataclass
class _Function:
    """Where each pointer of one jit function comes from: by ways that torch knows, or by others."""

    parameters: list[_Pointer] = field(default_factory=list)
    jumps: list[list[_Pointer]] = field(default_factory=list)
    calls: list[tuple[str, list[_Pointer], list[_Pointer]]] = field(default_factory=list)
    known: _Sources = field(default_factory=lambda: defaultdict(list))
    hidden: _Sources = field(default_factory=lambda: defaultdict(list))

    def parameters_behind(self, pointer: _Pointer, *, by_any_way: bool) -> set[int]:
        found, seen = [pointer], {None, pointer}
        for each in found:  # which grows
            new = {*self.known[each], *(self.hidden[each] if by_any_way else ())} - seen
            seen |= new
            found += new
        return {i for i, each in enumerate(self.parameters) if each is not None and each in seen}


class _Reader:
    """Reads a module's functions. Triton shows it each op after those inside that op."""

    def __init__(self, module: Any) -> None:
        self.functions: dict[str, _Function] = {}
        self._function = _Function()
        self._blocks: dict[int, dict[int, list[_Pointer]]] = defaultdict(dict)  # by region
        self._yielded: dict[int, list[_Pointer]] = defaultdict(list)
        self._targets = _targets_of_jumps(module)
        module.walk(self._visit)

    def _visit(self, op: Any) -> None:
        if (name := op.get_name()) == "builtin.module":
            return
        block = op.get_block()
        if block.id() not in self._blocks[region := block.get_parent().id()]:
            arguments = map(block.get_argument, range(block.get_num_arguments()))
            self._blocks[region][block.id()] = _pointers(arguments)
        operands = _pointers(map(op.get_operand, range(op.get_num_operands())))
        results = _pointers(map(op.get_result, range(op.get_num_results())))
        inner = [op.get_region(i).id() for i in range(op.get_num_regions())]
        function = self._function

        if name == "tt.func":
            self._end_function(op.get_str_attr("sym_name"), *inner)
        elif name == "tt.call":
            function.calls.append((op.get_flat_symbol_ref_attr("callee"), operands, results))
        elif name == "tt.return":
            _connect(function.known, itertools.count(_STORED - 1, -1), operands)
        elif name in _STORES:
            function.known[_STORED].append(operands[0])
        elif name in _OVERLOOKED_STORES:
            function.hidden[_STORED].append(operands[0])
        elif name in ("cf.br", "cf.cond_br"):
            function.jumps.append(operands if name == "cf.br" else operands[1:])
        elif name in ("scf.yield", "scf.condition"):
            self._yielded[region] = operands if name == "scf.yield" else operands[1:]
        elif name == "scf.if":
            for branch in inner:
                _connect(function.known, results, self._yielded[branch])
        elif name == "scf.for":  # which starts with two bounds and a step, and has a counter
            self._loop(operands[3:], results, inner, counters=1)
        elif name == "scf.while":
            self._loop(operands, results, inner, counters=0)
        elif name not in _LOADS:
            for result in results:
                function.known[result] += operands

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
        blocks = list(self._blocks[body].values())
        function.parameters = blocks[0]
        for operands in function.jumps:
            arguments = (each for target in next(self._targets) for each in blocks[target])
            _connect(function.hidden, arguments, operands)
        self.functions[name] = function


def _missed_stores(module: Any, kernel: str) -> set[int]:
    functions = _Reader(module).functions

    @functools.cache
    def with_its_calls(name: str) -> _Function:
        """The function, with what each helper stores through or returns tied to its operands."""
        function = functions[name]
        for callee, operands, results in function.calls:
            for inner, outer in zip(itertools.count(_STORED, -1), (_STORED, *results)):
                for edges, by_any_way in ((function.known, False), (function.hidden, True)):
                    behind = with_its_calls(callee).parameters_behind(inner, by_any_way=by_any_way)
                    edges[outer] += (operands[i] for i in behind)
        return function

    stored = functools.partial(with_its_calls(kernel).parameters_behind, _STORED)
    return stored(by_any_way=True) - stored(by_any_way=False)


def add_to(functions: dict[str, dict[Any, list[Any]]], module: Any) -> None:
    """Give the kernel, in torch's ``functions``, a store to each parameter that it would miss."""
    kernel, nothing = next(iter(functions)), _Intermediate(-1)
    for position in _missed_stores(module, kernel):
        functions[kernel][nothing].append(_Op("tt.store", None, [_Param(position)], nothing))
