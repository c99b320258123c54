"""The list of what a job has compiled, built and tuned, for ``run --expect-warm``.

Each of the job's processes appends to one file, so a crash loses nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from ..support.tables import printable

VARIABLE = "INDUCTOR_DEDUP_COLD_WORK"  # the file's path; `startup/sitecustomize.py` reads it too
UNKNOWN = "unknown"  # the kind of a line that says why there may have been work that we missed
_KINDS = ("compiled", "built", "tuned", UNKNOWN)
_FILE = "cold-work"

Work = dict[str, list[str]]
"""The names of what was done, by kind. Empty for a warm start."""


def start(folder: Path) -> Path:
    """Make an empty list."""
    (folder / _FILE).touch()
    return folder / _FILE


def note(path: str, kind: str, name: str) -> None:
    """Add to the list. If the disk is full, remove it, or the job would pass for warm."""
    line = json.dumps([kind, name]).encode() + b"\n"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(line)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)


def read(folder: Path, *, saw_torch: bool) -> Work:
    """What the job has done. A job that could not be watched is not warm."""
    try:
        lines = [json.loads(line) for line in (folder / _FILE).read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        lines = [[UNKNOWN, f"the list of the job's work was lost ({error})"]]
    if not saw_torch:
        lines.append([UNKNOWN, "no process was seen to import torch"])
    work = {kind: list(dict.fromkeys(name for of, name in lines if of == kind)) for kind in _KINDS}
    return {kind: names for kind, names in work.items() if names}


def as_text(work: Work) -> str:
    lines = [printable(f"  {kind}: {name}") for kind, names in work.items() for name in names]
    return "\n".join(["inductor-dedup: the start was not warm", *lines])
