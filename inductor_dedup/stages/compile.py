"""Compile once, early and in parallel: one job for each binary, submitted at definition.

The jobs only fill Triton's disk cache. Stock then loads the whole kernel as it always does and
finds its binaries there, so dropped configs, errors and cache bundles are all stock's own.
A process builds a binary only in its turn, so that others who share the cache need not.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from ..fingerprint import Binary, Fields, digest
from ..memo import Memo
from ..scoping import scoped
from ..seams import autotuner, pool, runtime
from ..seams.config import cache_scope
from ..seams.loading import Kernel, Loader, Origin
from ..seams.patching import Patches
from ..store.builds import Turn, take_turn
from ..store.claims import POLL_SECONDS, holds_enough
from ..store.tree import Tree
from .context import Context

Job = Future[Path | None]
"""Gives a binary's folder in Triton's cache, or None if it could not be built."""

_compiling_here: contextvars.ContextVar[Kernel | None] = contextvars.ContextVar(
    "here", default=None
)


def _binary(origin: Origin, config: Fields) -> Binary:
    return dataclasses.replace(origin.binary, config=config)


def _job_key(origin: Origin, config: Fields) -> Hashable:
    # After a fork, the parent's unfinished jobs never finish.
    return os.getpid(), pool.cache_directory(origin.device), _binary(origin, config)


class Compile:
    """While the pool is starting, this process compiles, and hands over the rest when it can.

    Why it is safe: the memos and the turns only say what need not be started again. Stock finds
    each binary by Triton's own hash, so a wrong entry costs a build and never gives another binary.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("compile")
        self._jobs: Memo[Job] = context.memo()
        self._launchers: Memo[Thread] = context.memo()
        pool.hash_as_workers_do(patches, context.enabled)
        pool.on_traced_launch(patches, self._start_pool)
        autotuner.intercept_compile(patches, self._compile_here)
        context.on_defined.append(self._defined)
        context.around_load.append(self._load)

    def _start_pool(self) -> None:
        with self._guard():
            if self._context.enabled() and pool.usable():
                pool.start()

    def _turn(self, origin: Origin, config: Fields) -> Turn | None:
        """None while another process is building this binary."""
        with self._context.guard("store")():
            if pool.binaries_are_cached() and cache_scope() is not None:
                settings = self._context.settings
                return take_turn(
                    Tree.in_use(settings.cache_dir),
                    digest((digest(_binary(origin, config)), runtime.versions()))[:32],
                    settings.stall_seconds,
                    Path(pool.cache_directory(origin.device)) if runtime.is_rank() else None,
                )
        return Turn()

    def _job(self, kernel: Kernel, config: Fields) -> Job | None:
        """The job that builds a config, submitted now unless it is running or in the cache.

        There is none yet if another process is building it, or enough jobs are waiting.
        """
        assert kernel.origin is not None
        job = self._jobs.get(key := _job_key(kernel.origin, config))
        entry = job.result() if job is not None and job.done() else None
        if job is not None and (entry is None or entry.is_dir()):
            return job
        if holds_enough() or (turn := self._turn(kernel.origin, config)) is None:
            return None
        try:
            job = pool.build(kernel.only(config), turn.end, keep=len(kernel.wanted) == 1)
        except BaseException:
            turn.end(None)
            raise
        self._jobs.put(key, job)
        return job

    def _finish(self, kernel: Kernel, configs: list[Fields]) -> None:
        """Start on the kernel's whole module, and wait until these configs are in the cache."""
        assert kernel.origin is not None
        jobs = {config: self._job(kernel, config) for config in configs}
        self._start_module(kernel.origin)
        while None in jobs.values():
            time.sleep(POLL_SECONDS)
            jobs = {config: job or self._job(kernel, config) for config, job in jobs.items()}
        concurrent.futures.wait(filter(None, jobs.values()))

    def _launcher(self, origin: Origin) -> Thread:
        """The thread that builds the launcher for a kernel's signature."""
        key = (pool.cache_directory(origin.device), *origin.signature.values())
        if (thread := self._launchers.get(key)) is None:
            self._launchers.put(key, thread := pool.build_launcher(origin.signature))
        return thread

    def _start_module(self, origin: Origin) -> None:
        for kernel in origin.siblings:
            if kernel.origin and not kernel.origin.started:
                for config in kernel.wanted:
                    if holds_enough():
                        return  # the next kernel to be defined or loaded goes on from here
                    self._job(kernel, config)
                kernel.origin.started = True

    def _defined(self, kernel: Kernel) -> None:
        with self._guard():
            if kernel.origin and pool.usable():
                kernel.origin.load_late = True
                self._launcher(kernel.origin)
                if pool.ready():
                    self._start_module(kernel.origin)

    def _load(self, kernel: Kernel, load: Loader) -> Any:
        origin, here = kernel.origin, False
        if origin is None:  # a cached graph brings its binaries along
            return load(kernel)
        with self._guard():
            if not (pool.usable() and pool.ready()):
                here = pool.binaries_are_cached()
            else:
                origin.started = True
                self._finish(kernel, kernel.wanted)
                self._launcher(origin).join()
        if not here:
            return load(kernel)
        try:
            with scoped(_compiling_here, kernel):
                return load(kernel, in_process=True)
        finally:
            origin.started = True

    def _compile_here(self, build: autotuner.Build) -> Any:
        kernel, turn = _compiling_here.get(), None
        if kernel is None or (origin := kernel.origin) is None:
            return build.stock()
        config = build.config if build.config in kernel.configs else ()  # else it has a default
        with self._guard():
            if len(kernel.wanted) > 1 and config and pool.usable() and pool.ready():
                self._finish(kernel, [config])
            else:
                turn = self._await_turn(origin, config, build.later())
        return self._build(origin, config, build.stock, turn or Turn())

    def _await_turn(self, origin: Origin, config: Fields, later: list[autotuner.Build]) -> Turn:
        """While another process builds ``config``, build those that come after it."""
        while (turn := self._turn(origin, config)) is None:
            for build in later:
                if other := self._turn(origin, build.config):
                    later.remove(build)
                    with contextlib.suppress(Exception):  # stock meets it again, in its order
                        self._build(origin, build.config, build.stock, other)
                    break
            else:
                time.sleep(POLL_SECONDS)
        return turn

    def _build(self, origin: Origin, config: Fields, stock: Callable[[], Any], turn: Turn) -> Any:
        entry = None
        try:
            compiled = stock()
            with self._guard():
                done: Job = Future()
                done.set_result(
                    entry := pool.entry_of(compiled, pool.cache_directory(origin.device))
                )
                self._jobs.put(_job_key(origin, config), done)
        finally:
            turn.end(entry)
        return compiled
