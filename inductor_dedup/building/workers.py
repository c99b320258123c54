"""Our own build workers, for kernels that Inductor's pool does not serve.

Each is a fresh interpreter, started when there is work and ended when idle. Forking would be
quicker to start, but can hang a process that has threads or CUDA. Nor does ``multiprocessing``
serve: it re-imports ``__main__``, and refuses to start children in a daemonic process.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from ..context import Context
from ..settings import Settings
from ..support import inductor_config, machine
from ..support.forking import fork_guard, reset_in_children
from .worker_process import Order

IDLE_SECONDS = 30.0
_MOST_LOST_IN_A_ROW = 3  # after which workers evidently cannot run here
_NICENESS = 2  # the parent is timing kernels meanwhile
_BACKGROUND_NICENESS = 10  # any more, and a busy program would starve a build until it stalls
# LLVM frees and allocates small blocks by the thousand. By default glibc keeps 7 of each size at
# hand and merges the rest, which takes a tenth of a worker's time. Huge pages, where the system
# allows them, and a heap that grows by 16 MiB spare it most of its page faults.
_MALLOC = "glibc.malloc.tcache_count=8192:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from inductor_dedup.building.worker_process import serve; serve(int(sys.argv[1]), {})"
)
# A child forked meanwhile would hold the pipe whose closing tells `Popen` that it has succeeded.
_starting = fork_guard()


def worker_count(settings: Settings) -> int:
    """The ``workers`` setting as a number."""
    if isinstance(settings.workers, int):
        return settings.workers
    count = min(inductor_config.compile_threads(), machine.cores_for_this_rank())
    return count if count > 1 else 0


def environment() -> dict[str, str]:
    """The variables for a worker and its ``ptxas``: this process's as they are now, but no GPU."""
    tunables = filter(None, (_MALLOC, os.environ.get("GLIBC_TUNABLES")))  # the last wins
    return {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLIBC_TUNABLES": ":".join(tunables),
    }


@contextlib.contextmanager
def _started_worker(niceness: int) -> Iterator[socket.socket]:
    """A connection to a new worker, which is killed afterwards, or when this thread ends."""
    with contextlib.ExitStack() as stack:
        with _starting, contextlib.ExitStack() as until_started:
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            until_started.enter_context(theirs)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START.format(niceness),
                    str(theirs.fileno()),
                    *map(str, sys.path),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the program
            )
        try:
            yield ours
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its ptxas
            process.wait()


class Workers:
    """A queue of orders, and one thread for each worker that serves it."""

    def __init__(self, context: Context, *, in_background: bool = False) -> None:
        self._in_background = in_background
        self._niceness = _BACKGROUND_NICENESS if in_background else _NICENESS
        self._settings = context.settings
        self._faults = context.faults
        self._closed = False
        self._lost_in_a_row = 0
        self._loss: Exception | None = None
        self.after_fork()
        reset_in_children(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[Order, Future[Any]]] = collections.deque()
        self._threads = self._busy = 0

    @property
    def limit(self) -> int:
        """How many may run at once. With 0, this process builds everything itself."""
        if self._closed or self._lost_in_a_row >= _MOST_LOST_IN_A_ROW:
            return 0
        is_needed = self._in_background and self._settings.workers == "auto"
        return worker_count(self._settings) or int(is_needed)

    def submit(self, order: Order) -> Future[Any]:
        """Gives the build's ``CompileTimes``, or None if no worker has built it. Never raises."""
        done: Future[Any] = Future()
        with self._changed:
            self._queue.append((order, done))
            self._changed.notify()
            self._hire()
        return done

    def report_losses(self) -> None:
        """Warn, from the program's own thread, if a worker has died or stalled."""
        if self._loss is not None:
            why = f"a build worker died or stalled ({self._loss!r}), so its work was done again"
            self._faults.warn_once("workers", why)

    def close(self) -> None:
        """Have each worker end after its present build."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _hire(self) -> None:
        if len(self._queue) > self._threads - self._busy and self._threads < max(self.limit, 1):
            threading.Thread(target=self._serve, name="inductor_dedup worker", daemon=True).start()
            self._threads += 1

    def _next(self) -> tuple[Order, Future[Any]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, IDLE_SECONDS)
            if not self._queue:
                self._threads -= 1
                return None
            self._busy += 1
            return self._queue.popleft()

    def _serve(self) -> None:
        with contextlib.ExitStack() as worker:
            connection = None
            while job := self._next():
                (order, done) = job
                times = None
                try:
                    if self.limit:
                        connection = connection or worker.enter_context(
                            _started_worker(self._niceness)
                        )
                        times = self._ask(connection, order)
                        self._lost_in_a_row = 0
                except Exception as error:
                    worker.close()
                    connection = None
                    self._loss = error.with_traceback(None)
                    self._lost_in_a_row += 1
                finally:
                    with self._changed:
                        self._busy -= 1
                    done.set_result(times)

    def _ask(self, connection: socket.socket, order: Order) -> Any:
        connection.settimeout(self._settings.stall_seconds or None)
        # If the worker is dead, SIGPIPE would end a program that has its default action.
        connection.sendall(pickle.dumps(order), socket.MSG_NOSIGNAL)
        with connection.makefile("rb") as answers:
            return pickle.load(answers)
