"""Compile once, early and in parallel: one job for each binary, submitted at definition.

The jobs only fill Triton's disk cache. Stock then loads the whole kernel as it always does and
finds its binaries there, so dropped configs, errors and cache bundles are all stock's own.
"""

from __future__ import annotations

import concurrent.futures
import contextvars
import dataclasses
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from ..fingerprint import Fields
from ..memo import Memo
from ..scoping import scoped
from ..seams import autotuner, pool
from ..seams.loading import Kernel, Loader, Origin
from ..seams.patching import Patches
from .context import Context

_compiling_here: contextvars.ContextVar[Kernel | None] = contextvars.ContextVar(
    "here", default=None
)


class Compile:
    """While the pool is starting, this process compiles, and hands over the rest when it can."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("compile")
        self._jobs: Memo[Future[str | None]] = context.memo()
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

    @staticmethod
    def _job_key(origin: Origin, config: Fields) -> Hashable:
        binary = dataclasses.replace(origin.binary, config=config)
        # After a fork, the parent's unfinished jobs never finish.
        return os.getpid(), pool.cache_directory(origin.device), binary

    def _job(self, kernel: Kernel, config: Fields) -> Future[str | None]:
        """The job that builds a config, submitted now unless it is running or in the cache."""
        assert kernel.origin is not None
        key = self._job_key(kernel.origin, config)
        directory = pool.cache_directory(kernel.origin.device)
        job = self._jobs.get(key)
        folder = job.result() if job is not None and job.done() else None
        if job is None or (folder and not pool.is_cached(directory, folder)):
            job = pool.build(kernel.only(config), keep=len(kernel.wanted) == 1)
            self._jobs.put(key, job)
        return job

    def _launcher(self, origin: Origin) -> Thread:
        """The thread that builds the launcher for a kernel's signature."""
        key = (pool.cache_directory(origin.device), *origin.signature.values())
        if (thread := self._launchers.get(key)) is None:
            self._launchers.put(key, thread := pool.build_launcher(origin.signature))
        return thread

    def _start_module(self, origin: Origin) -> None:
        for kernel in origin.siblings:
            if kernel.origin and not kernel.origin.started:
                kernel.origin.started = True
                for config in kernel.wanted:
                    self._job(kernel, config)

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
            if pool.usable():
                here = not pool.ready()
                if not here:
                    origin.started = True
                    jobs = [self._job(kernel, config) for config in kernel.wanted]
                    self._start_module(origin)
                    concurrent.futures.wait(jobs)
                    self._launcher(origin).join()
        if not here:
            return load(kernel)
        try:
            with scoped(_compiling_here, kernel):
                return load(kernel, in_process=True)
        finally:
            origin.started = True

    def _compile_here(self, config: Fields, stock: Callable[[], Any]) -> Any:
        kernel = _compiling_here.get()
        if kernel is None or kernel.origin is None:
            return stock()
        config = config if config in kernel.configs else ()  # it has none, and gets a default
        with self._guard():
            if len(kernel.wanted) > 1 and config and pool.ready():
                self._start_module(kernel.origin)
                self._job(kernel, config).result()
        compiled = stock()
        with self._guard():
            done: Future[str | None] = Future()
            done.set_result(pool.folder_of(compiled))
            self._jobs.put(self._job_key(kernel.origin, config), done)
        return compiled
