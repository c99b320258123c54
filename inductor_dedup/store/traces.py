"""The files of stored traces: one folder for each frame, and one file for each of its traces.

They are a cache, not a format. A folder's name covers this package's source, so no release ever
opens another's.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from .files import listing, write_atomically
from .reading import RecordError, check_size, read_bytes

LARGEST = 64 << 20  # bytes
MOST_FOR_A_FRAME = 64  # or a frame that never matches would take longer at every start
_SUFFIX = ".trace"
_CHECKSUM = hashlib.sha256().digest_size


def _last_used(item: os.DirEntry[str]) -> float:
    try:
        return item.stat(follow_symlinks=False).st_mtime
    except OSError:
        return 0.0


@dataclass(frozen=True)
class Shelf:
    """One frame's traces. Equal calls have an equal ``hint``, which says only what to try first."""

    folder: Path
    hint: str

    def paths(self) -> list[Path]:
        """The likeliest first."""
        paths = self._latest_first()
        return sorted(paths, key=lambda path: not path.name.startswith(self.hint[:16]))

    def path_of(self, name: str) -> Path:
        return self.folder / f"{self.hint[:16]}-{name[:32]}{_SUFFIX}"

    def write(self, name: str, content: bytes) -> None:
        """Raises ``RecordError`` if it is too large, and ``OSError``."""
        check_size(_CHECKSUM + len(content), LARGEST)
        write_atomically(self.path_of(name), hashlib.sha256(content).digest() + content)
        for path in self._latest_first()[MOST_FOR_A_FRAME:]:
            remove(path)

    def _latest_first(self) -> list[Path]:
        items = (item for item in listing(self.folder) if item.name.endswith(_SUFFIX))
        return [Path(item.path) for item in sorted(items, key=_last_used, reverse=True)]


def read(path: Path) -> bytes | None:
    """What was written, or None if it has just been removed. Raises ``RecordError``."""
    if (stored := read_bytes(path, LARGEST)) is None:
        return None
    content = stored[_CHECKSUM:]
    if hashlib.sha256(content).digest() != stored[:_CHECKSUM]:
        raise RecordError("it is damaged")
    return content


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
