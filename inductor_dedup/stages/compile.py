"""Compile once, early and in parallel: one job for each binary, submitted at definition.

The jobs only fill Triton's disk cache. Stock then loads the whole kernel as it always does and
finds its binaries there, so dropped configs, errors and cache bundles are all stock's own.
"""

from __future__ import annotations

import concurrent.futures
import contextvars
import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from ..fingerprint import Binary, Fields
from ..memo import Memo
from ..seams import autotuner, pool
from ..seams.loading import Kernel, Loader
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
    def _job_key(kernel: Kernel, binary: Binary) -> Hashable:
        # After a fork, the parent's unfinished jobs never finish.
        return os.getpid(), pool.cache_directory(kernel.device), binary

    def _job(self, kernel: Kernel, binary: Binary) -> Future[str | None]:
        """The job that builds ``binary``, submitted now unless it is running or in the cache."""
        key = self._job_key(kernel, binary)
        job = self._jobs.get(key)
        folder = job.result() if job is not None and job.done() else None
        if job is None or (
            folder and not pool.is_cached(pool.cache_directory(kernel.device), folder)
        ):
            job = pool.build(kernel.only(binary), keep=len(kernel.configs) == 1)
            self._jobs.put(key, job)
        return job

    def _launcher(self, kernel: Kernel) -> Thread:
        """The thread that builds the launcher for this kernel's signature."""
        key = (pool.cache_directory(kernel.device), *kernel.signature.values())
        if (thread := self._launchers.get(key)) is None:
            self._launchers.put(key, thread := pool.build_launcher(kernel))
        return thread

    def _start(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            if not kernel.started:
                kernel.started = True
                for binary in kernel.wanted:
                    self._job(kernel, binary)

    def _defined(self, kernel: Kernel) -> None:
        with self._guard():
            if pool.usable():
                kernel.load_late = True
                self._launcher(kernel)
                if pool.ready():
                    self._start(kernel.siblings)

    def _load(self, kernel: Kernel, load: Loader) -> Any:
        here = False
        with self._guard():
            if pool.usable():
                here = not pool.ready()
                if not here:
                    jobs = [self._job(kernel, binary) for binary in kernel.wanted]
                    self._start(kernel.siblings)
                    concurrent.futures.wait(jobs)
                    self._launcher(kernel).join()
        if not here:
            return load(kernel)
        token = _compiling_here.set(kernel)
        try:
            return load(kernel, in_process=True)
        finally:
            kernel.started = True
            _compiling_here.reset(token)

    def _compile_here(self, config: Fields, stock: Callable[[], Any]) -> Any:
        kernel = _compiling_here.get()
        if kernel is None:
            return stock()
        binary = None
        with self._guard():
            # A kernel without configs is compiled with a default one.
            binary = next((b for b in kernel.configs if b.config in ((), config)), None)
            if binary and len(kernel.wanted) > 1 and pool.ready():
                self._start(kernel.siblings)
                self._job(kernel, binary).result()
        compiled = stock()
        with self._guard():
            if binary:
                done: Future[str | None] = Future()
                done.set_result(pool.folder_of(compiled))
                self._jobs.put(self._job_key(kernel, binary), done)
        return compiled
