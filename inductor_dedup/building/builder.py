"""Gets each binary into Triton's disk cache once, among all the processes that share it.

Stock then compiles as it always does and finds the binary there, so dropped configs, errors and
cache bundles are all stock's own. Nothing here knows where a kernel comes from.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton

from ..context import Context
from ..reporting import advice, progress
from ..store.build_locks import BuildLock, try_lock_build
from ..store.locks import POLL_SECONDS, too_many_held
from ..store.overlay import writable_tree
from ..support import inductor_config, machine
from ..support.memo import Memo

_TICK_SECONDS = 0.5
Job = Future[Path | None]
"""Gives a binary's folder in Triton's cache, or None if it could not be built."""
Compile = Callable[[], tuple[Any, Path | None]]
"""Builds in this process. Gives what stock's compile returns, and the binary's folder."""


def binaries_are_cached() -> bool:
    """Whether a binary that another process builds saves building it here."""
    return not (triton.knobs.runtime.interpret or triton.knobs.compilation.always_compile)


@dataclass(frozen=True)
class Build:
    """One binary that is wanted in one cache."""

    name: str  # equal in every process for the same binary
    cache: str  # Triton's cache directory
    submit: Callable[[], Job] = field(compare=False)  # hands it to a worker


class Builder:
    """Runs builds in workers or in this process, each under a lock that other processes respect.

    Why it is safe: the memos and the locks only say what need not be started again. Stock finds
    each binary by Triton's own hash, so a wrong entry costs a build and never gives another binary.
    """

    def __init__(self, context: Context) -> None:
        self._settings = context.settings
        self._catch_faults = context.fault_catcher("store")
        self._jobs: Memo[Job] = context.memo()  # by process too: a parent's jobs never finish here
        self._ledger = context.ledger
        self._serial_seconds = 0.0
        self._queue: Memo[Sequence[Build]] = context.memo()

    def queue(self, kernel: Hashable, builds: Sequence[Build]) -> None:
        """Note what ``kernel`` will need, for when there are workers."""
        self._queue.put(kernel, builds)

    def unqueue(self, kernel: Hashable) -> None:
        self._queue.pop(kernel)

    def start_queued(self) -> None:
        """Submit what is queued, as far as this process may hold more locks."""
        for kernel, builds in self._queue.items():
            for build in builds:
                if too_many_held():
                    return
                self.start(build)
            self.unqueue(kernel)

    def as_finished(self, builds: Sequence[Build]) -> Iterator[Build]:
        """Submit these, then what is queued. Gives each once it is in the cache, or has failed."""
        jobs = {build: self.start(build) for build in builds}
        self.start_queued()
        while jobs:
            started = [job for job in jobs.values() if job]
            seconds = POLL_SECONDS if len(started) < len(jobs) else _TICK_SECONDS
            if not concurrent.futures.wait(started, seconds, "FIRST_COMPLETED").done:
                time.sleep(0 if started else seconds)
                progress.tick()
            for build in [build for build, job in jobs.items() if job and job.done()]:
                del jobs[build]
                yield build
            jobs = {build: job or self.start(build) for build, job in jobs.items()}

    def wait_for(self, builds: Sequence[Build]) -> None:
        for _ in self.as_finished(builds):
            progress.advance()

    def each_here(self, builds: Mapping[Build, Compile]) -> Iterator[Build]:
        """Build these in this process, or wait for another that is. Gives each when it is done."""
        left = list(builds.items())
        for index, (build, run) in enumerate(left, 1):
            self.build_here(build, run, later=dict(left[index:]))
            yield build

    def build_here(self, build: Build, run: Compile, later: dict[Build, Compile]) -> Any:
        """What ``run`` compiles. While another process has that build, do ``later`` ones."""
        while (lock := self._lock(build)) is None:
            for other in later:
                if other_lock := self._lock(other):
                    with contextlib.suppress(Exception):  # stock meets it again, in its order
                        self._run(other, later.pop(other), other_lock)
                    break
            else:
                time.sleep(POLL_SECONDS)
                progress.tick()
        start = time.perf_counter()
        compiled = self._run(build, run, lock)
        if later:
            self._note_serial(time.perf_counter() - start)
        return compiled

    def _note_serial(self, seconds: float) -> None:
        """Other configs have waited for a build. Say so if workers would have helped."""
        self._serial_seconds += seconds
        if self._serial_seconds >= advice.SERIAL_SECONDS and self._settings.workers == "auto":
            cores = machine.cores_for_this_rank()
            if cores > 1 and inductor_config.compile_threads() == 1:
                self._ledger.advise("workers", advice.serial_builds(cores))

    def _run(self, build: Build, run: Compile, lock: BuildLock) -> Any:
        done: Job = Future()
        entry = None
        try:
            compiled, entry = run()
        finally:
            lock.release(entry)
        done.set_result(entry)
        self._jobs.put((os.getpid(), build.name, build.cache), done)
        return compiled

    def _lock(self, build: Build) -> BuildLock | None:
        """Take the right to build a binary. None while another process is building it."""
        with self._catch_faults():
            if binaries_are_cached() and inductor_config.cache_scope() is not None:
                tree = writable_tree(self._settings.cache_dir)
                own_cache = Path(build.cache) if machine.is_rank() else None
                return try_lock_build(tree, build.name, self._settings.stall_seconds, own_cache)
        return BuildLock()

    def start(self, build: Build) -> Job | None:
        """The job for a build, submitted now unless it is running or in the cache.

        There is none yet if another process is building it, or enough jobs are waiting.
        """
        job = self._jobs.get(key := (os.getpid(), build.name, build.cache))
        entry = job.result() if job is not None and job.done() else None
        if job is not None and (entry is None or entry.is_dir()):
            return job
        if too_many_held() or (lock := self._lock(build)) is None:
            return None
        unlocked: Job = Future()

        def finished(job: Job) -> None:
            try:
                lock.release(job.result())
            finally:
                unlocked.set_result(job.result())

        try:
            build.submit().add_done_callback(finished)
        except BaseException:
            lock.release(None)
            raise
        self._jobs.put(key, unlocked)
        return unlocked
