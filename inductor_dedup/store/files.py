"""File operations that other processes can watch without seeing half a result."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at ``path`` in one step, or leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, encoding="utf-8")
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def children(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in a folder; nothing if it is a link, is no folder, or has just been removed."""
    try:
        if os.path.islink(folder):
            return []
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def touch(path: str | Path) -> None:
    """Mark an entry as just used, where the disk allows."""
    with contextlib.suppress(OSError):
        os.utime(path)
