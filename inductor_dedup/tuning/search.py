"""Picks the configs to try, where a search is not to try them all, or not at once.

``search="quick"`` takes a few to start from, and then those near the best.
Configs are points on a grid, with one axis for each value that they vary.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..values.configs import Fields

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")


def budget(configs: Sequence[Fields]) -> int:
    """How many of the configs are tried."""
    return min(len(configs), max(2, len(configs) * 3 // 8))


def problem_distance(a: Mapping[str, Any], b: Mapping[str, Any]) -> float:
    """How unlike two tuning problems are: doublings of each size, and 10 for any other change."""
    total = 0.0
    for name in {*a, *b} - {"(grids)"}:
        texts = str(a.get(name)), str(b.get(name))
        if len({_NUMBER.sub("", text) for text in texts}) > 1:
            total += 10
        else:
            left, right = (
                [math.log2(1 + abs(float(n))) for n in _NUMBER.findall(t)] for t in texts
            )
            total += max((abs(x - y) for x, y in zip(left, right, strict=False)), default=0)
    return total


def _distances(configs: Sequence[Fields]) -> dict[Fields, dict[Fields, int]]:
    """The steps between each two configs. Numbers are in order; other values are a step apart."""
    places: dict[Fields, list[Any]] = {config: [] for config in configs}
    for name in {name for config in configs for name, _ in config}:
        values = {config: dict(config).get(name, "") for config in configs}
        numeric = all(_NUMBER.fullmatch(value) for value in values.values())
        axis = sorted(set(values.values()), key=float) if numeric else None
        for config, value in values.items():
            places[config].append(axis.index(value) if axis else value)

    def steps(a: Fields, b: Fields) -> int:
        pairs = zip(places[a], places[b], strict=True)
        return sum(abs(x - y) if type(x) is int else x != y for x, y in pairs)

    return {a: {b: steps(a, b) for b in configs} for a in configs}


def _spread(configs: Sequence[Fields], count: int) -> list[Fields]:
    """Configs such that every other is near one of them."""
    apart = _distances(configs)
    chosen = list[Fields]()
    nearest = dict.fromkeys(configs, math.inf)
    for _ in range(count):
        left = (config for config in configs if config not in chosen)
        chosen.append(min(left, key=lambda c: sum(min(nearest[o], apart[c][o]) for o in configs)))
        nearest = {other: min(nearest[other], apart[chosen[-1]][other]) for other in configs}
    return chosen


def cheapest_first(configs: Sequence[Fields], seeds: Sequence[Fields]) -> list[Fields]:
    """The order in which to guess: the winners of similar problems, then the smallest tiles.

    A small tile is quick to build and needs little shared memory. Four warps are Triton's default.
    """

    def cost(config: Fields) -> tuple[float, float, float]:
        numbers = {name: float(text) for name, text in config if _NUMBER.fullmatch(text)}
        tile = math.prod(n for name, n in numbers.items() if n > 1 and not name.startswith("num_"))
        return tile, abs(numbers.get("num_warps", 4) - 4), numbers.get("num_stages", 1)

    return list(dict.fromkeys([*seeds, *sorted(configs, key=cost)]))


def all_at_once(configs: Sequence[Fields], seeds: Sequence[Fields]) -> list[Fields]:
    """The configs to try where all must be built before any is timed."""
    if not seeds:
        return _spread(configs, budget(configs))
    apart = _distances(configs)
    ranked = sorted(configs, key=lambda c: (c not in seeds, apart[seeds[0]][c]))
    return ranked[: budget(configs)]


def next_batch(
    configs: Sequence[Fields], times: Mapping[Fields, float], seeds: Sequence[Fields]
) -> list[Fields]:
    """The configs to build side by side next, given the times so far. None ends the search.

    ``seeds`` are the winners of the nearest problems on record.
    """
    room = budget(configs) - len(times)
    untried = [c for c in configs if c not in times]
    size = max(min(room, 2), (room + 1) // 2, 0)  # few batches, as each waits for its builds
    if not times:
        return list(seeds[:room]) or _spread(configs, size)
    if (fastest := min(times.values())) == math.inf:
        return untried  # nothing so far can run
    apart = _distances(configs)
    best = min(times, key=times.__getitem__)

    def expected(config: Fields) -> float:
        weights = {other: 1 / max(apart[config][other], 0.5) ** 3 for other in times}
        slowness = (weights[other] * math.log(min(times[other] / fastest, 4)) for other in times)
        return sum(slowness) / sum(weights.values())

    near = sorted((c for c in untried if apart[best][c] <= 1 + (not seeds)), key=expected)
    return near[:size] if fastest > 0 else []
