"""Shows on standard error that a long build or tuning is moving: a bar, or lines in a log.

It has no thread. Whoever does the work calls ``advance``, and whoever waits calls ``tick``.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..support import machine
from ..support.scoping import scoped

QUIET_SECONDS = 3.0  # of building and tuning in a row, before anything is shown
LINE_SECONDS = 15.0  # between two lines of a log
_PAUSE_SECONDS = 5.0  # after which work no longer counts as in a row
_BAR = "{desc}: {n}/{total} configs |{bar}| {postfix[0]}"


@dataclass
class _Task:
    progress: Progress
    title: str
    total: int
    done: int = 0
    bar: Any = None


# The task that `advance` counts for. Torch's loop over the configs lies between the two.
_current: contextvars.ContextVar[_Task | None] = contextvars.ContextVar("task", default=None)


def advance(configs: int = 1) -> None:
    """One more config of the present task is done."""
    if task := _current.get():
        task.done = min(task.done + configs, task.total)
        with contextlib.suppress(OSError, ValueError):  # standard error is closed, or full
            task.progress.show(task)


def tick() -> None:
    advance(0)


class Progress:
    """Follows a run of tasks, so that many short tunings show as one long one does."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._began = 0.0  # when the run would have begun, had it no pauses
        self._last_active = self._last_line = -float("inf")
        self._depth = 0  # of the tasks that are open

    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[None]:
        """Around the work on one kernel's configs."""
        shown = self._enabled and total > 0 and sys.stderr and not machine.rank()
        if self._depth == 0:  # a pause is the program's own work
            pause = time.monotonic() - self._last_active
            self._began = time.monotonic() if pause > _PAUSE_SECONDS else self._began + pause
        self._depth += 1
        task = _Task(self, f"inductor_dedup: {title}", total)
        try:
            with scoped(_current, task if shown else None):
                tick()
                yield
        finally:
            self._depth -= 1
            self._last_active = time.monotonic()
            if task.bar is not None:
                task.bar.close()

    def show(self, task: _Task) -> None:
        now = time.monotonic()
        elapsed = f"{now - self._began:.0f} s so far"
        if now - self._began < QUIET_SECONDS:
            return
        if sys.stderr.isatty():
            if task.bar is None:
                task.bar = _new_bar(task, elapsed)
            task.bar.n = task.done
            task.bar.postfix = [elapsed]
            task.bar.refresh()
        elif now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            line = f"{task.title}: {task.done}/{task.total} configs, {elapsed}"
            print(line, file=sys.stderr, flush=True)


def _new_bar(task: _Task, elapsed: str) -> Any:
    from tqdm import tqdm

    kind = type("Bar", (tqdm,), {"monitor_interval": 0})  # or it starts a thread
    return kind(desc=task.title, total=task.total, bar_format=_BAR, postfix=[elapsed], leave=False)
