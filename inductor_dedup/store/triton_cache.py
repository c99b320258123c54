"""Entries of Triton's disk cache: a folder, whose group file lists its files by absolute path."""

from __future__ import annotations

import base64
import json
from pathlib import Path

from .files import children, write_atomically


def folder_name(binary_hash: str) -> str:
    """The name of the entry for a binary's hash, which Triton gives in hexadecimal."""
    return base64.b32encode(bytes.fromhex(binary_hash)).decode().rstrip("=")


def _groups(entry: str | Path) -> list[Path]:
    return [Path(item.path) for item in children(entry) if item.name.startswith("__grp__")]


def _listing(group: Path, folder: Path) -> tuple[str, list[str]] | None:
    """The text of ``group`` for files that are in ``folder``, and their names. None if damaged."""
    try:
        data = json.loads(group.read_bytes())
        names = {key: Path(old).name for key, old in data["child_paths"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    paths = {key: str(folder / name) for key, name in names.items()}
    return json.dumps({**data, "child_paths": paths}), list(names.values())


def repoint(cache: Path) -> None:
    """Make the entries of a cache that has been moved list their files where they now are."""
    for entry in children(cache):
        for group in _groups(entry.path):
            if listing := _listing(group, group.parent):
                write_atomically(group, listing[0])
            else:
                group.unlink(missing_ok=True)  # Triton then builds the entry again


def copy_entry(entry: Path, cache: Path) -> None:
    """Copy an entry into ``cache``, unless it is there. It counts once its group file arrives."""
    target = cache.absolute() / entry.name
    for group in _groups(entry):
        if not (target / group.name).exists() and (listing := _listing(group, target)):
            for name in listing[1]:
                write_atomically(target / name, (entry / name).read_bytes())
            write_atomically(target / group.name, listing[0])
