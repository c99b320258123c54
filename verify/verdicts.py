"""Decides whether the plug-in's sample of a case is as right as stock's."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from .calls import differences

MODES: dict[str, dict[str, str] | None] = {  # the arguments of install()
    "stock": None,
    "default": {},
    "all": {"layers": "all"},
    "restart": {},
    "record": {"traces": "reuse"},
    "reuse": {"traces": "reuse"},
    "verify": {"traces": "verify"},
}
# Each of these starts on the caches that `default` has left, once the mode that it names has ended.
AFTER = {"restart": "default", "record": "restart", "reuse": "record", "verify": "reuse"}
ERROR_FACTOR = 2  # times stock's error
FLOAT32_NOISE = 1e-6  # where stock is exact, a sum in another order is still right
# A loss is one number, so its error is one draw of bfloat16's noise, and may be near 0 by chance.
LOSS_NOISE = 1e-4


@dataclass(frozen=True)
class Sample:
    """What one compiled step gave."""

    errors: dict[str, float]  # from eager float32, of the output and of each gradient
    calls: Counter[str]  # of the ops that Inductor does not generate
    pieces: int  # calls of shared layers
    uncompiled: int = 0  # functions that were left to eager
    foreseen: int = 0  # graph breaks that were not traced again
    hits: int = 0  # of AOTAutograd's cache
    reused: int = 0  # stored traces that served, or were verified
    uncacheable: int = 0  # graphs that bypass Inductor's own cache
    stale: tuple[str, ...] = ()  # frames whose stored traces differ from fresh ones
    retraced: tuple[str, ...] = ()  # frames that no stored trace served, though nothing had changed


def faults(stock: Sample, ours: Sample) -> list[str]:
    """Each way in which `ours` fails the gate."""
    found = [
        f"{name}: an error of {ours.errors.get(name)}, and {stock.errors.get(name)} with stock"
        for name in sorted({*stock.errors, *ours.errors})
        if not share_of_stocks_error(stock, ours, name) <= ERROR_FACTOR  # NaN fails too
    ]
    # A trace names a cached graph, so there is none where stock cannot cache the graph either.
    excused = len(ours.retraced) <= min(stock.uncacheable, ours.uncacheable)
    retraced = () if excused else ours.retraced
    return [*found, *ours.stale, *retraced, *differences(stock.calls, ours.calls)]


def share_of_stocks_error(stock: Sample, ours: Sample, name: str) -> float:
    """Our error in one tensor over stock's. Infinite if only one of the two has that tensor."""
    if name not in stock.errors or name not in ours.errors:
        return float("inf")
    noise = LOSS_NOISE if name.startswith("(loss)") else FLOAT32_NOISE
    return ours.errors[name] / max(stock.errors[name], noise)
