"""Has the processes that share a cache tree build each binary once between them.

The first to get a binary's lock builds it, and each later one finds it in Triton's cache.
Ranks often have a Triton cache each, so a rank notes where it built, and the next copies from
there. An entry keeps its name, which is Triton's own hash, so a wrong note is merely a miss.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from . import triton_cache
from .files import write_atomically
from .locks import FileLock, try_lock
from .reading import RecordError, read_bytes
from .tree import Tree

_LONGEST_NOTE = 4096


@dataclass(frozen=True)
class BuildLock:
    """The right to build one binary. An empty one is for a process that works alone."""

    lock: FileLock | None = None
    note: Path | None = None

    def release(self, entry: Path | None) -> None:
        """Let the next process in. ``entry`` is the binary's folder, if it was built."""
        try:
            with contextlib.suppress(OSError):  # the next rank then builds it too
                if self.note and entry:
                    write_atomically(self.note, os.fsencode(entry.absolute()))
        finally:
            if self.lock:
                self.lock.release()


def try_lock_build(
    tree: Tree, name: str, stall_seconds: float, copy_to: Path | None
) -> BuildLock | None:
    """Take the right to build a binary. None while another process has it.

    ``copy_to`` is a rank's own Triton cache, which gets the binary if another rank has built it.
    """
    tree.mend()
    if (lock := try_lock(tree.builds, name, stall_seconds)) is None:
        return None
    if copy_to is None:
        return BuildLock(lock)
    note = tree.builds / f"{name}.built"
    with contextlib.suppress(OSError, ValueError, RecordError):
        if entry := read_bytes(note, _LONGEST_NOTE):
            triton_cache.copy_entry(Path(os.fsdecode(entry)), copy_to)
    return BuildLock(lock, note)
