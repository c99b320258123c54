"""Chooses the pieces of a graph: runs of steps that occur several times, wired up alike."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from .roles import Role
from .steps import Step, Steps

SMALLEST_PIECE = 4  # operations; a call costs about as much to compile as one or two
LEAST_SAVING = 16  # operations in a graph; below this, tracing pieces apart costs what it saves


@dataclass(frozen=True)
class Occurrence:
    """One place where a piece stands."""

    steps: Sequence[Step]
    inputs: list[Node]
    outputs: list[Node]


def _apart(starts: list[int], length: int) -> list[int]:
    """As many of these runs as do not overlap."""
    kept: list[int] = []
    for start in starts:
        if not kept or start >= kept[-1] + length:
            kept.append(start)
    return kept


def _best_runs(keys: list[Hashable | None], weights: list[int]) -> list[tuple[int, list[int]]]:
    """The length and the starts of each repeated run that saves most. None matches nothing."""
    before = [0, *itertools.accumulate(weights)]
    free = [index for index, key in enumerate(keys) if key is not None]
    total, most = sum(weights[index] for index in free), 0
    best: list[tuple[int, list[int]]] = []
    groups, length = [free], 0
    while groups:
        longer = defaultdict(list)
        for number, starts in enumerate(groups):
            for start in starts:
                if start + length < len(keys) and keys[start + length] is not None:
                    longer[number, keys[start + length]].append(start)
        groups, length = [], length + 1
        for starts in longer.values():
            kept, weight = _apart(starts, length), before[starts[0] + length] - before[starts[0]]
            if (saved := (len(kept) - 1) * weight) and total - weight >= most:
                groups.append(starts)
                if weight >= SMALLEST_PIECE and saved >= most:
                    most, best = saved, [*(best if saved == most else ()), (length, kept)]
    return best


def _refined(
    run: tuple[int, list[int]], keys: list[Hashable | None], weights: list[int]
) -> tuple[int, list[int]]:
    """Where a run is a pattern of layers, such as three of a kind and another: the commonest."""
    part = slice(run[1][0], run[1][0] + run[0])
    for length, starts in _best_runs(keys[part], weights[part])[:1]:
        inner = slice(part.start + starts[0], part.start + starts[0] + length)
        if 4 * (len(starts) - 1) * sum(weights[inner]) >= sum(weights[part]):
            found = [at for at in range(len(keys)) if keys[at : at + length] == keys[inner]]
            return length, _apart(found, length)
    return run


class _Wiring:
    """Tells which runs of equal steps also pass their tensors alike."""

    def __init__(self, steps: Steps) -> None:
        self._last_use: dict[Node, int] = {}
        self._row = steps.row
        for index, step in enumerate(steps.row):
            for member in step.members:
                self._last_use.update(dict.fromkeys(steps.sources(member), index))

    def occurrence(self, start: int, end: int) -> tuple[Hashable, Occurrence]:
        run = self._row[start:end]
        made = {node: i for i, node in enumerate(n for step in run for n in step.members)}
        reads = [node for step in run for each in step.described for node in each.reads]
        given = {n: -1 - i for i, n in enumerate(dict.fromkeys(n for n in reads if n not in made))}
        outputs = [node for node in made if self._last_use.get(node, 0) >= end]
        key = tuple(map((made | given).get, reads)), tuple(map(made.get, outputs))
        return key, Occurrence(run, list(given), outputs)


def could_pay(steps: Steps) -> bool:
    """Whether enough nodes repeat for it to be worth looking for cuts."""
    counts = Counter(step.key for step in steps.row)
    return any(count > 1 for count in counts.values()) and (
        sum(role not in (Role.INPUT, Role.DERIVED) for role in steps.role.values()) > LEAST_SAVING
    )


def find_pieces(steps: Steps, cuts: list[int], weights: list[int]) -> list[list[Occurrence]]:
    """The occurrences of each piece, or nothing if the graph repeats too little."""
    wiring, numbers = _Wiring(steps), dict[Hashable, int]()
    keys: list[Hashable | None] = [
        numbers.setdefault(tuple(step.key for step in steps.row[start:end]), len(numbers))
        for start, end in itertools.pairwise(cuts)
    ]
    sizes = [sum(weights[start:end]) for start, end in itertools.pairwise(cuts)]

    def cost(run: tuple[int, list[int]]) -> tuple[int, int]:
        """The calls, then the tensors that cross each."""
        _, found = wiring.occurrence(cuts[run[1][-1]], cuts[run[1][-1] + run[0]])
        return len(run[1]), len(found.inputs) + len(found.outputs)

    pieces, saved = [], 0
    while runs := _best_runs(keys, sizes):
        length, starts = _refined(min(runs, key=cost), keys, sizes)
        alike = defaultdict(list)
        for start in starts:
            key, found = wiring.occurrence(cuts[start], cuts[start + length])
            alike[key].append(found)
            keys[start : start + length] = [None] * length
        for occurrences in alike.values():
            if len(occurrences) > 1 and occurrences[0].outputs:
                pieces.append(occurrences)
                saved += (len(occurrences) - 1) * sum(sizes[starts[0] : starts[0] + length])
    return pieces if saved >= LEAST_SAVING else []


def kept_apart(steps: Steps, pieces: list[list[Occurrence]]) -> Iterator[tuple[str, str]]:
    """The title of each step that is in no piece, though there are others like it, and why."""
    shared = {step for piece in pieces for each in piece for step in each.steps}
    titles = ["", *(step.title for step in steps.row), ""]
    families = defaultdict(list)
    for index, step in enumerate(steps.row):
        families[tuple(titles[index : index + 3])].append(step)
    for (_, title, _), family in families.items():
        usual = Counter(step.key for step in family).most_common(1)[0][0]
        for step in family if len(family) > 1 else ():
            if step.outside_because:
                yield title, step.outside_because
            elif step not in shared and step.key != usual and isinstance(usual, tuple):
                pairs = zip(usual[::-1], step.described[::-1], strict=False)
                found = [steps.describe.difference(a, b.number) for a, b in pairs if a != b.number]
                yield title, f"its {found[0] if found else 'memory'} differs"
