"""A writable tree that shows what a read-only one holds, and takes what is new.

Inductor and Triton each read and write one folder. So the overlay has the read-only tree's folders,
with a link for each file. Both replace a file by renaming another over it, which replaces only the
link. This needs no hook, so it serves compile workers and every cache of Inductor's alike.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
from pathlib import Path

from . import triton_cache
from .files import listing
from .tree import INSIDE_INDUCTOR, Tree, default_inductor_cache_dir, inductor_cache_dir

VARIABLE = "INDUCTOR_DEDUP_OVERLAY"  # names the overlay in use, for this process and its children
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_MOST_LEVELS = 16  # which only a loop of links reaches


def _name(root: Path) -> str:
    return f"overlay-{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}"


def writable_tree(cache_dir: Path | None) -> Tree:
    """The tree that takes new records and binaries: the one in use, or its overlay."""
    overlay = Path(os.environ.get(VARIABLE, ""))
    if cache_dir and overlay.name == _name(cache_dir):
        return Tree(overlay)
    return Tree.in_use(cache_dir)


def prepare(root: Path) -> tuple[Tree, list[str]]:
    """Get the tree at ``root`` ready for use, or its overlay if it is read-only.

    Also returns the files that an overlay lacks, because they cannot be read. Raises ``OSError``.
    """
    tree = writable_tree(root)  # a parent process may have made the overlay
    try:
        tree.create()
        tree.check_writable()
        tree.follow_move()
    except OSError as error:
        if error.errno not in _READ_ONLY or not listing(root):  # a fault, or nothing to read
            raise
        return _overlay_of(Tree(root))
    return tree, []


def _overlay_of(tree: Tree) -> tuple[Tree, list[str]]:
    """Make or update it, in Inductor's own cache directory. Many processes may do so at once."""
    home = inductor_cache_dir()
    if home.resolve().is_relative_to(tree.root.resolve()):
        home = default_inductor_cache_dir()
    overlay = Tree(home / INSIDE_INDUCTOR / _name(tree.root))
    overlay.mend()
    overlay.check_writable()
    overlay.follow_move()
    unreadable: list[str] = []
    for folder in (tree.inductor, tree.triton, tree.tunings, tree.traces):
        _mirror(str(folder), str(overlay.root / folder.name), unreadable, _MOST_LEVELS)
    return overlay, unreadable


def _is_kept(item: os.DirEntry[str]) -> bool:
    """Locks are opened for writing, and a temporary file belongs to another process."""
    is_temporary = item.name.startswith(".") or (item.name.startswith("tmp.") and item.is_dir())
    return not (is_temporary or item.name.endswith(".lock"))


def _mirror(source: str, target: str, unreadable: list[str], levels: int) -> None:
    """Link what ``target`` lacks of ``source``, and remove the links to what is gone from it."""
    if not os.access(source, os.R_OK | os.X_OK) and os.path.lexists(source):
        unreadable.append(source)
    wanted = {item.name: item for item in listing(source) if _is_kept(item)}
    present = {item.name: item for item in listing(target) if _is_kept(item)}
    if wanted and not present:
        os.makedirs(target, exist_ok=True)
    for name in present.keys() - wanted.keys():
        if present[name].is_symlink():
            Path(target, name).unlink(missing_ok=True)
        elif levels and present[name].is_dir():
            _mirror(os.path.join(source, name), present[name].path, [], levels - 1)
    groups = []
    for name, item in wanted.items():
        if item.is_dir():
            if levels:
                _mirror(item.path, os.path.join(target, name), unreadable, levels - 1)
        elif name in present and not present[name].is_symlink():
            continue
        elif not os.access(item.path, os.R_OK):
            unreadable.append(item.path)
            Path(target, name).unlink(missing_ok=True)
        elif name in present:
            continue
        elif triton_cache.is_group(name):
            groups.append(item.path)
        else:
            with contextlib.suppress(FileExistsError):
                os.symlink(item.path, os.path.join(target, name))
    for group in groups:  # last, since an entry of Triton's counts once it has this file
        triton_cache.list_in(Path(target), Path(group))
