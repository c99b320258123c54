"""Builds binaries that nobody is waiting for yet, in workers of low priority.

One thread runs Triton's front end, just ahead of the workers. They are not the workers that serve
a launch which waits, so such a launch never queues behind them.
"""

from __future__ import annotations

import atexit
import functools
import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..context import Context
from ..store.locks import POLL_SECONDS
from ..support.forking import fork_guard, reset_in_children
from .builder import Build, Builder, Job
from .compilations import Compilation, WorkerBuilds

_AHEAD = 2  # builds that are ready for the next worker to come free
_EXIT_SECONDS = 5.0  # for a front end to finish, because Python cannot end inside one
_preparing = fork_guard()  # the front end holds locks of Triton's, which a child would never get


@dataclass(eq=False)
class Batch:
    """The builds of one tuning."""

    left: int
    process: int = field(default_factory=os.getpid)

    @property
    def is_done(self) -> bool:
        """Whether each binary is in the cache, or has failed."""
        return self.left == 0

    @property
    def is_lost(self) -> bool:
        """A forked child has none of its parent's threads or workers."""
        return self.left > 0 and self.process != os.getpid()


class BackgroundBuilds:
    """A queue of builds. Each tuning's slowest go first, so that the workers finish together."""

    def __init__(self, context: Context) -> None:
        self._builder = Builder(context)  # not the shared one, which also serves Inductor's pool
        self.worker_builds = WorkerBuilds(context, in_background=True)
        self._order = itertools.count()
        self._is_closed = False
        self.after_fork()
        reset_in_children(self)
        atexit.register(self.close)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[float, int, Build, Batch]] = []
        self._running = 0
        self._thread: threading.Thread | None = None

    @property
    def has_workers(self) -> bool:
        return self.worker_builds.workers.limit > 0

    def start(self, compilations: Iterable[Compilation], is_current: Callable[[], bool]) -> Batch:
        """Queue these. ``is_current`` says whether their kernel is still what it is now."""
        builds = list(self.worker_builds.builds(compilations, is_current))
        batch = Batch(len(builds))
        with self._changed:
            for index, build in enumerate(builds):
                heapq.heappush(self._queue, (index / len(builds), next(self._order), build, batch))
            if self._thread is None:
                name = "inductor_dedup background"
                self._thread = threading.Thread(target=self._feed, name=name, daemon=True)
                self._thread.start()
        return batch

    def wait_for(self, batch: Batch, tick: Callable[[], None]) -> None:
        while not (batch.is_done or batch.is_lost or self._is_closed):
            with self._changed:
                self._changed.wait(POLL_SECONDS)
            tick()

    def close(self) -> None:
        """Start no more. What has been built stays in Triton's cache."""
        atexit.unregister(self.close)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            thread = self._thread
        if thread is not None:
            thread.join(_EXIT_SECONDS)
        self.worker_builds.workers.close()

    def _next(self) -> tuple[Build, Batch] | None:
        with self._changed:
            room = self.worker_builds.workers.limit + _AHEAD
            self._changed.wait_for(lambda: self._is_closed or self._running < room)
            if self._is_closed or not self._queue:
                self._thread = None
                return None
            self._running += 1
            return heapq.heappop(self._queue)[2:]

    def _feed(self) -> None:
        while task := self._next():
            build, batch = task
            try:
                with _preparing:
                    job = self._builder.start(build)
            except Exception:  # the tuning builds it then, and reports the fault
                self._finished(batch)
                continue
            if job is None:
                self._put_back(build, batch)
            else:
                job.add_done_callback(functools.partial(self._finished, batch))

    def _put_back(self, build: Build, batch: Batch) -> None:
        """Another process is building it, so it goes behind all others."""
        with self._changed:
            self._running -= 1
            heapq.heappush(self._queue, (1.0, next(self._order), build, batch))
            has_only_such = self._queue[0][0] == 1.0
        time.sleep(POLL_SECONDS if has_only_such else 0)

    def _finished(self, batch: Batch, job: Job | None = None) -> None:
        with self._changed:
            self._running -= 1
            batch.left -= 1
            self._changed.notify_all()
