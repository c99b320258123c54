"""Has a function under ``assume_constant_result`` called no more often than Dynamo would call it.

Trying a stored trace calls such functions for real. If the trace then does not fit, the next one,
or Dynamo, gets the results that are there already.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from ..support.inspecting import PLAIN


class _Made(NamedTuple):
    call: tuple[Any, ...]
    result: Any
    error: Exception | None


def _is_the_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_is_the_same, one, other))
    return one is other or (type(one) in (*PLAIN, frozenset) and one == other)


class Assumptions:
    """The calls that have been made for one compile of a frame, in their order."""

    def __init__(self) -> None:
        self._made: list[_Made] = []
        self._next = 0

    def from_the_start(self) -> Assumptions:
        """For another attempt at the frame."""
        again = copy.copy(self)
        again._next = 0
        return again

    def result_of(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What the attempt's next call gives, or raises."""
        call = function, args, tuple(kwargs.items())
        if self._next == len(self._made) or not _is_the_same(self._made[self._next].call, call):
            try:
                made = _Made(call, function(*args, **kwargs), None)
            except Exception as error:
                made = _Made(call, None, error)
            self._made[self._next :] = [made]
        made = self._made[self._next]
        self._next += 1
        if made.error is not None:
            raise made.error
        return made.result
