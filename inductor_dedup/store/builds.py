"""Builds each binary once among the processes that share a cache tree.

They take turns. The first builds the binary, and each later one finds it in Triton's cache.
Ranks often have a Triton cache each, so a rank notes where it built, and the next copies from
there. An entry keeps its name, which is Triton's own hash, so a wrong note is merely a miss.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from . import triton_cache
from .claims import Claim, try_claim
from .files import write_atomically
from .tree import Tree

_LONGEST_NOTE = 4096


@dataclass(frozen=True)
class Turn:
    """The right to build one binary. The empty turn is for a process that works alone."""

    claim: Claim | None = None
    note: Path | None = None

    def end(self, entry: Path | None) -> None:
        """Pass the turn on. ``entry`` is the binary's folder in Triton's cache, if it was built."""
        try:
            with contextlib.suppress(OSError):  # the next rank then builds it too
                if self.note and entry:
                    write_atomically(self.note, os.fsencode(entry.absolute()))
        finally:
            if self.claim:
                self.claim.release()


def take_turn(tree: Tree, name: str, stall_seconds: float, copy_to: Path | None) -> Turn | None:
    """None while another process has the turn. ``copy_to`` is a rank's own Triton cache."""
    tree.mend()
    if (claim := try_claim(tree.builds, name, stall_seconds)) is None:
        return None
    if copy_to is None:
        return Turn(claim)
    note = tree.builds / f"{name}.built"
    with contextlib.suppress(OSError, ValueError), note.open("rb") as file:
        triton_cache.copy_entry(Path(os.fsdecode(file.read(_LONGEST_NOTE))), copy_to)
    return Turn(claim, note)
