"""Trims a tree, least recently used first, in whole entries and without following any link."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .files import children
from .tree import Tree

_OUR_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}\.(json|recipe)|\.tmp-[0-9a-f]{32}")
_TRACE_FILE = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.trace|\.tmp-[0-9a-f]{32}")
_LOCK_FILE = re.compile(r"[0-9a-f-]{32,}\.(built|\d+\.lock)|\.tmp-[0-9a-f]{32}")


class Entry(NamedTuple):
    """A file or folder that is of use only as a whole."""

    last_used: float
    path: str
    size: int


@dataclass(frozen=True)
class Outcome:
    removed: list[Entry]
    bytes_left: int
    compile_running: bool  # if so, only tuning records and traces were candidates
    failed: list[str]


def _at_depth(folder: str | os.PathLike[str], depth: int) -> Iterator[os.DirEntry[str]]:
    for item in children(os.fspath(folder)):
        if depth > 1 and item.is_dir(follow_symlinks=False):
            yield from _at_depth(item.path, depth - 1)
        else:
            yield item


def _inductor_items(tree: Tree) -> Iterator[os.DirEntry[str]]:
    for item in children(tree.inductor):
        if item.name == "locks":
            continue
        if item.is_dir(follow_symlinks=False):
            yield from _at_depth(item.path, 2 if item.name == "fxgraph" else 1)
        else:
            yield item


def _measure(item: os.DirEntry[str], *, reads_count: bool) -> Entry:
    last_used = 0.0
    size = 0
    left = [item]  # not by recursion, which a deep folder would exhaust
    while left:
        each = left.pop()
        with contextlib.suppress(OSError):
            status = each.stat(follow_symlinks=False)
            last_used = max(last_used, status.st_mtime)
            if each.is_dir(follow_symlinks=False):
                left += children(each.path)
            else:
                last_used = max(last_used, status.st_atime * reads_count)
                size += status.st_size
    return Entry(last_used, item.path, size)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        # Moved aside first, so that no reader finds a part of it.
        os.rename(path, doomed := os.path.join(os.path.dirname(path), f".tmp-{uuid.uuid4().hex}"))
        shutil.rmtree(doomed)
    else:
        os.unlink(path)


def clean(
    tree: Tree, *, max_bytes: int | None, max_seconds: float | None, dry_run: bool
) -> Outcome:
    """Remove what is older than ``max_seconds``, then more until ``max_bytes`` are left."""
    with tree.cleaning() as idle:
        # Using one of ours touches it, and listing must not count; the others tell only by atime.
        ours = (item for item in _at_depth(tree.tunings, 2) if _OUR_FILE.fullmatch(item.name))
        traces = (item for item in _at_depth(tree.traces, 2) if _TRACE_FILE.fullmatch(item.name))
        records = [_measure(item, reads_count=False) for item in (*ours, *traces)]
        locks = (item for item in children(tree.builds) if _LOCK_FILE.fullmatch(item.name))
        items = (*children(tree.triton), *_inductor_items(tree), *locks)
        others = [_measure(item, reads_count=True) for item in items]
        left = sum(entry.size for entry in (*records, *others))
        now = time.time()
        removed = []
        failed = []
        for entry in sorted(records + others if idle else records):
            too_old = max_seconds is not None and now - entry.last_used > max_seconds
            if not too_old and (max_bytes is None or left <= max_bytes):
                break
            try:
                if not dry_run:
                    with contextlib.suppress(FileNotFoundError):
                        _remove(entry.path)
            except OSError as error:
                failed.append(str(error))
            except RecursionError:
                failed.append(f"{entry.path} has too many levels of folders to remove")
            else:
                removed.append(entry)
                left -= entry.size
        return Outcome(removed, left, not idle, failed)
