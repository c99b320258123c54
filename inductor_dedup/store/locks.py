"""Lets the processes that share a folder agree on who does a piece of work.

A lock is held on a file, so it ends with its process. Locks only save work: whatever is done
under one must also be safe when two processes do it at once.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import time
import weakref
from pathlib import Path
from typing import BinaryIO

from ..support import forking
from .files import touch

POLL_SECONDS = 0.01
_STALE_RETRIES = 5
MOST_HELD = 128  # each is an open file, and a process may be allowed as few as 1,024

_held: weakref.WeakSet[FileLock] = weakref.WeakSet()
_held_lock = forking.Lock()


class FileLock:
    """Held until it is released or garbage-collected. Any thread may release it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        touch(path)
        forking.reset_in_children(self)
        with _held_lock:
            _held.add(self)

    def after_fork(self) -> None:
        self._file.close()  # or the lock would outlive the parent
        _held.discard(self)

    def release(self) -> None:
        """Let the lock go, and show on this process's other locks that it is making progress."""
        with _held_lock:
            _held.discard(self)
            others = list(_held)
        if not self._file.closed:
            with contextlib.suppress(OSError):
                self._path.unlink()
            with contextlib.suppress(OSError):  # NFS may report here that the file is gone
                self._file.close()
        for other in others:
            touch(other._path)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.release()


def too_many_held() -> bool:
    """Whether this process should finish some of its work before it takes on more."""
    return len(_held) >= MOST_HELD


def _open(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb", buffering=0)


def _idle_seconds(file: BinaryIO, folder: Path) -> float:
    """The time since a lock was touched, by the file system's clock: machines' clocks differ."""
    os.utime(folder)
    return abs(os.stat(folder).st_mtime - os.fstat(file.fileno()).st_mtime)


def _try_lock(folder: Path, name: str, stall_seconds: float) -> FileLock | None:
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count():
        path = folder / f"{name}.{attempt}.lock"
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_open(path))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if _idle_seconds(file, folder) < stall_seconds:
                    break
            else:
                stack.pop_all()
                return FileLock(path, file)
    return None


def try_lock(folder: Path, name: str, stall_seconds: float) -> FileLock | None:
    """The lock on ``name``, or None while its holder has shown progress in ``stall_seconds``.

    Those who give up on a holder all move to the next file, so that one of them takes over.
    """
    for _ in range(_STALE_RETRIES):
        try:
            return _try_lock(folder, name, stall_seconds)
        except OSError as error:
            if error.errno != errno.ESTALE:  # on NFS: its holder removed the file that we had open
                raise
    return _try_lock(folder, name, stall_seconds)


def wait_for_lock(folder: Path, name: str, stall_seconds: float) -> FileLock:
    while (lock := try_lock(folder, name, stall_seconds)) is None:
        time.sleep(POLL_SECONDS)
    return lock
