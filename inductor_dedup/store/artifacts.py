"""Finds the files that Triton kept for a kernel, for the command line."""

from __future__ import annotations

import re
from pathlib import Path

from .files import listing
from .records import Record
from .tree import Tree


def _files(folder: Path) -> list[str]:
    entries = (e for e in listing(folder) if e.is_file(follow_symlinks=False))
    return sorted(entry.path for entry in entries if not entry.name.startswith("__grp__"))


def of_record(tree: Tree, record: Record) -> dict[str, list[str]]:
    """The files that still exist for each config, by its label."""
    found = {}
    for config, name in record.binaries.items():
        # A record may have been edited: only a hash can name a folder.
        caches = (
            (tree.triton, Path(record.triton_cache)) if re.fullmatch(r"[A-Z2-7]{52}", name) else ()
        )
        found[config] = next(filter(None, (_files(cache / name) for cache in caches)), [])
    return found


def by_name(tree: Tree, kernel: str) -> dict[str, list[str]]:
    """The files, by Triton's hash, of a kernel that was never tuned and so has no record."""
    entries = {entry.name: _files(Path(entry.path)) for entry in listing(tree.triton)}
    return {
        name: files
        for name, files in sorted(entries.items())
        if any(Path(file).stem == kernel[:150] for file in files)  # Triton cuts long names
    }
