"""Says which calls of a graph get checksums: those of its first steps.

A checksum reads the whole tensor, which would slow every step down.
"""

from __future__ import annotations

import weakref

from .checkpoints import backward_pass, keep_for_backward_pass

CHECKED_STEPS = 3


class _Pass:
    """Lives as long as a backward pass, with any that are nested in it."""


class FirstSteps:
    """A step may call a graph many times, as for each layer, and ends with a backward pass.

    A program may also run only forward. Then as many calls as it keeps at once count as a step.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._running: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._pending: weakref.WeakSet[object] = weakref.WeakSet()
        self._calls = self._most_pending = 0  # since the last backward pass

    def note_backward_pass(self) -> None:
        if self._passes <= CHECKED_STEPS and not self._running and backward_pass() >= 0:
            self._passes += 1
            self._calls = 0
            self._running.add(running := _Pass())
            keep_for_backward_pass(running)

    def include(self, call: object) -> bool:
        if backward_pass() >= 0:  # a checkpoint runs the forward pass of this step again
            self.note_backward_pass()
            return self._passes <= CHECKED_STEPS
        if self._passes >= CHECKED_STEPS:
            return False
        if call not in self._pending:
            self._pending.add(call)
            self._calls += 1
            self._most_pending = max(self._most_pending, len(self._pending))
        return self._calls <= CHECKED_STEPS * (self._most_pending + 1)
