"""The ``timing`` stage: clear losers get a few runs, and the time goes to the close configs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

C = TypeVar("C", bound=Hashable)


class Round(NamedTuple):
    """A further timing for the best few configs that are within some factor of the leader."""

    milliseconds: int  # of runs, for each config
    within: float
    most: int


FIRST_MILLISECONDS = 2
ROUNDS = (Round(8, within=1.2, most=8), Round(40, within=1.04, most=3))
_DISAGREE = 1.2  # two timings of one config that are further apart cannot both be right


def settle(times: dict[C, float], measure: Callable[[C, int], float]) -> dict[C, float]:
    """Refine each config's first time with ``measure(config, milliseconds)``, until one leads.

    A config that was dropped comes back if the leader turns out slower than it seemed. One that
    lost its lead to a much slower timing is timed once more at the end, in case the GPU was busy.
    """
    times = dict(times)
    spent = dict.fromkeys(times, FIRST_MILLISECONDS)
    doubted: dict[C, float] = {}  # the time before the slow one; infinite once that is settled
    while True:
        ranked = sorted((c for c in times if times[c] < math.inf), key=times.__getitem__)
        for milliseconds, within, most in ROUNDS:
            close = [c for c in ranked[:most] if times[c] <= within * times[ranked[0]]]
            if len(close) > 1 and (again := [c for c in close if spent[c] < milliseconds]):
                spent.update(dict.fromkeys(again, milliseconds))
                break
        else:
            if not (again := [c for c in ranked if doubted.get(c, math.inf) < times[ranked[0]]]):
                return times
            doubted.update(dict.fromkeys(again, math.inf))
        for config in again:
            before = times[config]
            times[config] = measure(config, spent[config])
            if times[config] > _DISAGREE * before:
                doubted.setdefault(config, before)


def attach(context: object, patches: object) -> None:
    """The stage is only a switch: both kinds of tuning ask whether it is on."""
