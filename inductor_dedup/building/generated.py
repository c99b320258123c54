"""Shares out the configs of a kernel that Inductor generated, while its workers have time to spare.

Stock gives a whole kernel to one worker. A job with graph breaks has many small graphs, and each
then waits for its one slow kernel, such as a rotary embedding's with six configs.

Why it is safe: our jobs only fill Triton's disk cache. The kernel object always comes from stock's
job, which finds each binary by Triton's own hash, and meets again any error that ours met.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..context import Context
from ..support import inductor_config
from ..support.patching import Patches, Stock, find
from .builder import binaries_are_cached
from .generated_jobs import build_one, build_or_count

_BUILD_KERNEL = find("torch._inductor.runtime.compile_tasks:_worker_compile_triton")
_USER_KERNEL = "@triton_heuristics.user_autotune("  # whose configs are shared out already
_KERNELS_PER_WORKER = 2  # with more of them waiting, no worker is idle


def _finish(submit: Callable[..., Future[Any]], first: Future[Any], job: tuple[Any, ...]) -> Any:
    """What stock's job gives, once ours have built its binaries."""
    with contextlib.suppress(Exception):
        if not isinstance(count := first.result(), int):
            return count  # the kernel had few configs, so that was stock's job
        concurrent.futures.wait([submit(build_one, index, *job) for index in range(count)])
    return submit(*job).result()


def _in_a_thread(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """The pool runs a job's callbacks under the lock that its ``submit`` takes, so none can serve.

    Nor can an executor: its threads are joined at exit, and a dead pool never ends a job.
    """
    task: Future[Any] = Future()
    task.set_running_or_notify_cancel()

    def run() -> None:
        try:
            task.set_result(function(*args))
        except BaseException as error:
            task.set_exception(error)

    threading.Thread(target=run, name="inductor_dedup kernel", daemon=True).start()
    return task


def share_out_configs(context: Context, patches: Patches) -> None:
    """Act on each kernel that is submitted to Inductor's pool."""
    unfinished: set[Future[Any]] = set()

    def is_worth_it(load: functools.partial[Any]) -> bool:
        with context.faults.catching("compile"):
            has_room = len(unfinished) < _KERNELS_PER_WORKER * inductor_config.compile_threads()
            is_generated = _USER_KERNEL not in load.args[1]
            return has_room and is_generated and binaries_are_cached()
        return False

    def submit(original: Stock, pool: object, /, *job: Any, **named: Any) -> Any:
        if named or job[0] is not _BUILD_KERNEL or not context.enabled():
            return original(pool, *job, **named)
        if is_worth_it(job[1]):
            first = original(pool, build_or_count, *job)
            task = _in_a_thread(_finish, functools.partial(original, pool), first, job)
        else:
            task = original(pool, *job)
        unfinished.add(task)
        task.add_done_callback(unfinished.discard)
        return task

    path = "torch._inductor.compile_worker.subproc_pool:SubprocPool.submit"
    patches.wrap(path, submit, "self", "job_fn")
