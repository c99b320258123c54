"""Counts the trips of each loop that launches a user kernel, in one trace.

It sees only launches. An instruction that leads to a launch twice in one call of its function is
in a loop, and each of those times is a *trip*.
"""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from .dynamo import OutputGraph, Translator, translators
from .functions import may_be_a_pass


class Site(NamedTuple):
    """An instruction that launches a kernel, or calls a function that does."""

    code: CodeType
    offset: int | None

    @property
    def name(self) -> str:
        """What stands for it in any process."""
        file = os.path.basename(self.code.co_filename)
        return f"{file}:{self.code.co_name}:{self.code.co_firstlineno}:{self.offset}"


@dataclass
class Run:
    """What one site did in one call of its function."""

    line: int
    first_node: int  # how many the graph had at the first trip
    last_node: int = 0
    trips: int = 0
    # A loop over chunks reads the same tensors again. One over layers reads new weights.
    rereads_inputs: bool = False
    inputs: int = 0  # of the graph, at the latest trip
    callee: Translator | None = None  # in the latest trip

    @property
    def nodes(self) -> float:
        """About how many its trips have added to the graph."""
        return (self.last_node - self.first_node) * self.trips / max(self.trips - 1, 1)


class Trips:
    """The runs of one attempt at tracing a frame."""

    def __init__(self, output: OutputGraph) -> None:
        self.output = output
        self._runs: dict[tuple[Translator, Site], Run] = {}

    def note_launch(self, tx: Translator) -> bool:
        """Count a launch. Returns whether it begins the second trip of a loop.

        A loop inside an ``autograd.Function`` that is traced whole does not count.
        """
        stack = translators(tx)
        inputs = len(self.output.root_tracer.input_name_to_proxy)
        nodes = len(self.output.root_tracer.graph.nodes) - inputs
        is_second = False
        for caller, callee in itertools.zip_longest(stack, stack[1:]):
            key = caller, Site(caller.f_code, caller.current_instruction.offset)
            run = self._runs.setdefault(key, Run(caller.lineno, nodes))
            if callee is None or callee is not run.callee:
                run.trips += 1
                run.rereads_inputs = run.trips > 1 and inputs == run.inputs
                run.inputs = inputs
                run.last_node = nodes
                run.callee = callee
                is_second |= run.trips == 2
            if callee is not None and may_be_a_pass(callee.f_code):
                break
        return is_second

    def by_site(self) -> dict[Site, list[Run]]:
        found = defaultdict(list)
        for (_, site), run in self._runs.items():
            found[site].append(run)
        return found

    def share_of_the_graph(self, runs: list[Run]) -> float:
        """How much of all that has been traced is these runs'."""
        tracer = self.output.root_tracer
        nodes = len(tracer.graph.nodes) - len(tracer.input_name_to_proxy)
        return sum(run.nodes for run in runs) / max(nodes, 1)
