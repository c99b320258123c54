"""Times configs briefly: clear losers get a few runs, and the time goes to the close ones."""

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


def settle(times: dict[C, float], measure: Callable[[C, int], float]) -> dict[C, float]:
    """Refine each config's first time with ``measure(config, milliseconds)``, until one leads.

    A config that was dropped comes back if the leader turns out slower than it seemed.
    """
    times, spent = dict(times), dict.fromkeys(times, FIRST_MILLISECONDS)
    while True:
        ranked = sorted((c for c in times if times[c] < math.inf), key=times.__getitem__)
        for milliseconds, within, most in ROUNDS:
            close = [c for c in ranked[:most] if times[c] <= within * times[ranked[0]]]
            if len(close) > 1 and (again := [c for c in close if spent[c] < milliseconds]):
                break
        else:
            return times
        for config in again:
            times[config], spent[config] = measure(config, milliseconds), milliseconds
