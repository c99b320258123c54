"""Entries of Triton's disk cache: a folder, whose group file lists its files by absolute path."""

from __future__ import annotations

import base64
import json
import os
import struct
from pathlib import Path

from .files import children, write_atomically

# Of a 64-bit ELF file: where its two tables start, then the size and count of each one's rows.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


def folder_name(binary_hash: str) -> str:
    """The name of the entry for a binary's hash, which Triton gives in hexadecimal."""
    return base64.b32encode(bytes.fromhex(binary_hash)).decode().rstrip("=")


def is_group(name: str) -> bool:
    return name.startswith("__grp__")


def _groups(entry: str | Path) -> list[Path]:
    return [Path(item.path) for item in children(entry) if is_group(item.name)]


def _listing(group: Path, folder: Path) -> tuple[str, list[str]] | None:
    """The text of ``group`` for files that are in ``folder``, and their names. None if damaged."""
    try:
        data = json.loads(group.read_bytes())
        names = {key: Path(old).name for key, old in data["child_paths"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    paths = {key: str(folder / name) for key, name in names.items()}
    return json.dumps({**data, "child_paths": paths}), list(names.values())


def listed_names(group: Path) -> list[str] | None:
    """The names of an entry's files, by its group file. None if that is damaged."""
    try:
        return [str(name) for name in json.loads(group.read_bytes())["child_paths"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def is_damaged(file: Path) -> bool:
    """Whether one of an entry's files is empty, or is metadata or a cubin that is cut short."""
    try:
        if file.suffix == ".json":
            return not isinstance(json.loads(file.read_bytes()), dict)
        if file.suffix == ".cubin":
            return not _is_whole_elf(file.read_bytes())
        return file.stat().st_size == 0
    except (OSError, ValueError, RecursionError):
        return True


def _is_whole_elf(content: bytes) -> bool:
    if not content.startswith(b"\x7fELF") or len(content) < _ELF_TABLES.size:
        return False
    segments, sections, *rows = _ELF_TABLES.unpack_from(content)
    segment_size, segment_count, section_size, section_count = rows
    ends = (segments + segment_size * segment_count, sections + section_size * section_count)
    return bool(max(ends) <= len(content))


def repoint(cache: Path) -> None:
    """Make the entries of a cache that has been moved list their files where they now are."""
    for entry in children(cache):
        for group in _groups(entry.path):
            if listing := _listing(group, group.parent):
                write_atomically(group, listing[0])
            else:
                group.unlink(missing_ok=True)  # Triton then builds the entry again


def list_in(entry: Path, group: Path) -> None:
    """Give ``entry`` a copy of another entry's group file, if it has all the files on that list."""
    listing = _listing(group, entry)
    if listing and all(os.path.exists(os.path.join(entry, name)) for name in listing[1]):
        write_atomically(entry / group.name, listing[0])


def copy_entry(entry: Path, cache: Path) -> None:
    """Copy an entry into ``cache``, unless it is there. It counts once its group file arrives."""
    target = cache.absolute() / entry.name
    for group in _groups(entry):
        if not (target / group.name).exists() and (listing := _listing(group, target)):
            for name in listing[1]:
                write_atomically(target / name, (entry / name).read_bytes())
            write_atomically(target / group.name, listing[0])
