"""File operations that other processes can watch without seeing half a result."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _beside(path: Path, content: str | bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file at ``path`` in one step, or leave it as it was."""
    with _beside(path, content) as temporary:
        os.replace(temporary, path)


def create_atomically(path: Path, content: str) -> bool:
    """Make a new file in one step. False if there is one, or the file system has no hard links."""
    with _beside(path, content) as temporary:
        try:
            os.link(temporary, path)
        except OSError:
            return False
    return True


def listing(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder; nothing if it is no folder, or has just been removed."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (OSError, ValueError):  # the second for a stored name that no path can have
        return []


def children(folder: str | Path) -> list[os.DirEntry[str]]:
    """As ``listing``, but nothing behind a link: for code that changes or removes files."""
    return [] if os.path.islink(folder) else listing(folder)


def touch(path: str | Path) -> None:
    """Mark an entry as just used, where the disk allows."""
    with contextlib.suppress(OSError):
        os.utime(path, follow_symlinks=False)  # an overlay's link leads to a read-only tree
