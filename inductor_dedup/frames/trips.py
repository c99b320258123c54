"""Counts the trips of each loop that launches a user kernel, in one trace.

It sees only launches. An instruction that leads to a launch twice in one call of its function is
in a loop, and each of those times is a *trip*.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from .dynamo import OutputGraph, Translator, translators


class Site(NamedTuple):
    """An instruction that launches a kernel, or calls a function that does."""

    code: CodeType
    offset: int | None

    @classmethod
    def of(cls, tx: Translator) -> Site:
        return cls(tx.f_code, tx.current_instruction.offset)


@dataclass
class Run:
    """What one site did in one call of its function."""

    callers: list[CodeType]  # from the root frame to the site's own
    line: int
    trips: int = 0
    # A loop over chunks reads the same tensors again. One over layers reads new weights.
    rereads_inputs: bool = False
    inputs: int = 0  # of the graph, at the latest trip
    callee: Translator | None = None  # in the latest trip


class Trips:
    """The runs of one attempt at tracing a frame."""

    def __init__(self, output: OutputGraph) -> None:
        self.output = output
        self._runs: dict[tuple[Translator, Site], Run] = {}

    def note_launch(self, tx: Translator) -> bool:
        """Count a launch. Returns whether it begins the second trip of a loop."""
        stack = translators(tx)
        inputs = len(self.output.root_tracer.input_name_to_proxy)
        is_second = False
        for depth, (caller, callee) in enumerate(zip(stack, [*stack[1:], None], strict=True)):
            if (key := (caller, Site.of(caller))) not in self._runs:
                self._runs[key] = Run([each.f_code for each in stack[: depth + 1]], caller.lineno)
            run = self._runs[key]
            if callee is None or callee is not run.callee:
                run.trips += 1
                run.rereads_inputs = run.trips > 1 and inputs == run.inputs
                run.inputs = inputs
                run.callee = callee
                is_second |= run.trips == 2
        return is_second

    def by_site(self) -> dict[Site, list[Run]]:
        found = defaultdict(list)
        for (_, site), run in self._runs.items():
            found[site].append(run)
        return found
