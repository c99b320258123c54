"""A cache tree: our records, and in a managed one Inductor's and Triton's caches beside them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import getpass
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import SettingsError
from . import triton_cache
from .files import listing, write_atomically
from .reading import RecordError, parse_json, read_bytes

MARKER = "inductor-dedup.json"
FORMAT_VERSION = 1
INSIDE_INDUCTOR = "inductor_dedup"
_LONGEST_MARKER = 1 << 16
_LOCK = ".inductor-dedup.lock"


def inductor_cache_dir() -> Path:
    """Where Inductor keeps its cache at this moment, worked out without importing torch."""
    if directory := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        return Path(directory).absolute()
    return default_inductor_cache_dir()


def default_inductor_cache_dir() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))


@dataclass(frozen=True)
class Tree:
    """A folder that is ours if it holds the marker file."""

    root: Path

    @classmethod
    def in_use(cls, cache_dir: Path | None) -> Tree:
        """The managed tree if there is one, else our folder in Inductor's present cache."""
        return cls(cache_dir or inductor_cache_dir() / INSIDE_INDUCTOR)

    @property
    def tunings(self) -> Path:
        return self.root / "tunings"

    @property
    def traces(self) -> Path:
        return self.root / "traces"

    @property
    def inductor(self) -> Path:
        return self.root / "inductor"

    @property
    def triton(self) -> Path:
        return self.root / "triton"

    @property
    def builds(self) -> Path:
        """Where processes lock a binary or a record. Nothing in it needs to be kept."""
        return self.root / ".builds"

    @property
    def is_ours(self) -> bool:
        return os.path.isfile(self.root / MARKER)

    def create(self) -> None:
        """Mark the folder as ours, unless that would put someone else's files at our mercy."""
        taken = [p.name for p in (self.tunings, self.inductor, self.triton) if os.path.lexists(p)]
        if self.is_ours:  # looked at second: another process marks it before it fills it
            return
        if set(taken) - {self.tunings.name}:  # records alone may have been copied in
            raise SettingsError(
                f"cache_dir {self.root} already holds {', '.join(taken)}, and inductor_dedup "
                "did not make it; choose another folder"
            )
        self._mark()

    def check_writable(self) -> None:
        """Raise ``OSError`` unless Inductor and Triton can write here, or they would fail."""
        with tempfile.TemporaryFile(dir=self.root, buffering=0) as probe:
            probe.write(b"\0")
        # Another user's run leaves folders that many entries share.
        buckets = (*listing(self.inductor), *listing(self.inductor / "fxgraph"))
        for folder in (self.inductor, self.triton, *buckets):
            if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "Cannot write to the cache", os.fspath(folder))

    def mend(self) -> None:
        """Mark a tree that is in use, which may have been deleted and partly filled again."""
        if not self.is_ours:
            self._mark()

    def _mark(self) -> None:
        marker = {"format": FORMAT_VERSION, "path": str(self.root)}
        write_atomically(self.root / MARKER, json.dumps(marker) + "\n")

    def follow_move(self) -> None:
        """Triton lists each entry's files by absolute path. Point those lists at this tree."""
        with contextlib.suppress(RecordError, KeyError, TypeError):
            marker = parse_json(read_bytes(self.root / MARKER, _LONGEST_MARKER) or b"{}")
            if marker["path"] == str(self.root):
                return
        triton_cache.repoint(self.triton)
        self._mark()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Keep ``clean`` away from Inductor's and Triton's files meanwhile."""
        with self._locked(fcntl.LOCK_SH):
            yield

    def cleaning(self) -> contextlib.AbstractContextManager[bool]:
        """Keep compiles waiting meanwhile. Gives False, at once, if one is running."""
        return self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            try:
                handle = os.open(self.root / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, handle)
                fcntl.flock(handle, how)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked child shares it
                locked = True
            except OSError:
                locked = False
            yield locked
