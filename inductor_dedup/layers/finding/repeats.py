"""Chooses the pieces of a graph: runs of steps that occur several times, wired up alike.

The cuts divide the row of steps into *segments*. Equal segments get equal numbers, so the graph
becomes a string of numbers, and a piece is a substring that repeats. We take the one that saves
most, strike out its occurrences, and look again.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from ..reasons import Reason, Refusal
from .roles import Role
from .steps import Step, Steps

SMALLEST_PIECE = 4  # operations; a call costs about as much to compile as one or two
LEAST_SAVING = 16  # operations in a graph; below this, tracing pieces apart costs what it saves
_PATTERN_SHARE = 0.25  # of a repeat; if so much of it repeats in turn, it is several layers

Numbers = list[int | None]
"""A number for each segment. None, for one that is struck out, matches nothing."""


@dataclass(frozen=True)
class Occurrence:
    """One place where a piece stands."""

    steps: Sequence[Step]
    inputs: list[Node]
    outputs: list[Node]


class _Repeat(NamedTuple):
    """A run of segments, and the places where it starts. They do not overlap."""

    length: int
    starts: list[int]

    @classmethod
    def among(cls, starts: list[int], length: int) -> _Repeat:
        """The repeat that has as many of these starts as fit without overlapping."""
        kept: list[int] = []
        for start in starts:
            if not kept or start >= kept[-1] + length:
                kept.append(start)
        return cls(length, kept)

    @property
    def first(self) -> slice:
        """The segments of its first occurrence."""
        return slice(self.starts[0], self.starts[0] + self.length)

    def saving(self, weights: list[int]) -> int:
        """The operations in every occurrence but the one that is compiled."""
        return (len(self.starts) - 1) * sum(weights[self.first])


def _extended(starts: list[int], length: int, numbers: Numbers) -> list[list[int]]:
    """Splits the starts of equal runs into groups that are still equal one segment further on."""
    groups = defaultdict(list)
    for start in starts:
        if start + length < len(numbers) and numbers[start + length] is not None:
            groups[numbers[start + length]].append(start)
    return list(groups.values())


def _best_repeats(numbers: Numbers, weights: list[int]) -> list[_Repeat]:
    """The repeats that save most. Several tie where a layer can be cut at several places."""
    weight_before = [0, *itertools.accumulate(weights)]
    free = [index for index, number in enumerate(numbers) if number is not None]
    free_weight = sum(weights[index] for index in free)
    best: list[_Repeat] = []
    best_saving = 0

    groups = [free]  # each has the starts of runs that are equal so far
    length = 0
    while groups:
        longer = [group for starts in groups for group in _extended(starts, length, numbers)]
        length += 1
        groups = []
        for starts in longer:
            repeat = _Repeat.among(starts, length)
            weight = weight_before[starts[0] + length] - weight_before[starts[0]]
            saving = (len(repeat.starts) - 1) * weight
            most_possible = free_weight - weight  # for this run, or any longer one
            if saving == 0 or most_possible < best_saving:
                continue
            groups.append(starts)
            if weight < SMALLEST_PIECE or saving < best_saving:
                continue
            if saving > best_saving:
                best = []
                best_saving = saving
            best.append(repeat)
    return best


def _commonest_layer(repeat: _Repeat, numbers: Numbers, weights: list[int]) -> _Repeat:
    """A repeat may be a pattern of layers, such as three of one kind and one of another.

    Each kind is then compiled once if the commonest is taken first.
    """
    inner_numbers = numbers[repeat.first]
    inner_weights = weights[repeat.first]
    inner = next(iter(_best_repeats(inner_numbers, inner_weights)), None)
    if inner is None or inner.saving(inner_weights) < _PATTERN_SHARE * sum(inner_weights):
        return repeat
    layer = inner_numbers[inner.first]
    starts = [at for at in range(len(numbers)) if numbers[at : at + inner.length] == layer]
    return _Repeat.among(starts, inner.length)


class _Wiring:
    """Tells which runs of equal steps also pass their tensors alike."""

    def __init__(self, steps: Steps, cuts: list[int]) -> None:
        self._row = steps.row
        self._cuts = cuts
        self._last_use: dict[Node, int] = {}  # the index of the last step that reads each node
        for index, step in enumerate(steps.row):
            for member in step.members:
                self._last_use.update(dict.fromkeys(steps.sources[member], index))

    def occurrence(self, segment: int, length: int) -> tuple[Hashable, Occurrence]:
        """The run that starts at a segment, after a value that is equal for runs wired alike."""
        end = self._cuts[segment + length]
        run = self._row[self._cuts[segment] : end]
        made = dict.fromkeys(node for step in run for node in step.members)
        reads = [node for step in run for each in step.described for node in each.reads]
        inputs = [node for node in dict.fromkeys(reads) if node not in made]
        outputs = [node for node in made if self._last_use.get(node, 0) >= end]
        place = {node: index for index, node in enumerate((*made, *inputs))}
        wiring = tuple(map(place.get, reads)), tuple(map(place.get, outputs))
        return wiring, Occurrence(run, inputs, outputs)

    def cost(self, repeat: _Repeat) -> tuple[int, int]:
        """What decides between equal savings: fewer calls, then fewer tensors that cross each."""
        _, last = self.occurrence(repeat.starts[-1], repeat.length)
        return len(repeat.starts), len(last.inputs) + len(last.outputs)


def could_pay(steps: Steps) -> bool:
    """Whether enough nodes repeat for it to be worth looking for cuts."""
    has_twins = len({step.key for step in steps.row}) < len(steps.row)
    working = [role for role in steps.role.values() if role not in (Role.INPUT, Role.DERIVED)]
    return has_twins and len(working) > LEAST_SAVING


def find_pieces(steps: Steps, cuts: list[int], step_weights: list[int]) -> list[list[Occurrence]]:
    """The occurrences of each piece, or nothing if the graph repeats too little."""
    numbers: Numbers = []
    weights = []
    known: dict[Hashable, int] = {}
    for start, end in itertools.pairwise(cuts):
        segment = tuple(step.key for step in steps.row[start:end])
        numbers.append(known.setdefault(segment, len(known)))
        weights.append(sum(step_weights[start:end]))

    wiring = _Wiring(steps, cuts)
    pieces = []
    saving = 0
    while best := _best_repeats(numbers, weights):
        repeat = _commonest_layer(min(best, key=wiring.cost), numbers, weights)
        wired_alike = defaultdict(list)
        for start in repeat.starts:
            key, occurrence = wiring.occurrence(start, repeat.length)
            wired_alike[key].append(occurrence)
            numbers[start : start + repeat.length] = [None] * repeat.length
        for occurrences in wired_alike.values():
            if len(occurrences) > 1 and occurrences[0].outputs:
                pieces.append(occurrences)
                saving += (len(occurrences) - 1) * sum(weights[repeat.first])
    return pieces if saving >= LEAST_SAVING else []


def _look_alikes(steps: Steps) -> list[list[Step]]:
    """The groups of steps that a user would take for one: their titles and neighbours' agree."""
    titles = ["", *(step.title for step in steps.row), ""]
    groups = defaultdict(list)
    for index, step in enumerate(steps.row):
        groups[tuple(titles[index : index + 3])].append(step)
    return [group for group in groups.values() if len(group) > 1]


def _difference(steps: Steps, usual: tuple[int, ...], step: Step) -> str:
    """What sets a step apart. Its own node comes after its allocations, so start from the end."""
    for number, described in zip(reversed(usual), reversed(step.described), strict=False):
        if number != described.number:
            return steps.describe.difference(number, described.number)
    return "memory"


def kept_apart(steps: Steps, pieces: list[list[Occurrence]]) -> Iterator[tuple[str, Refusal]]:
    """The title of each step that is in no piece, though there are others like it, and why."""
    shared = {step for piece in pieces for each in piece for step in each.steps}
    for group in _look_alikes(steps):
        [(usual, _)] = Counter(step.key for step in group).most_common(1)
        for step in group:
            if step.outside_because:
                yield step.title, step.outside_because
            elif step not in shared and step.key != usual and isinstance(usual, tuple):
                yield step.title, Reason.DIFFERS.refusal(_difference(steps, usual, step))
