"""Has Triton build a binary again if its entry in the cache is damaged.

Triton does not sync what it writes, so a power cut can leave files empty or cut short, and every
later start fails on them. Triton 3.9 gets over a damaged list of files and a missing file. No
release gets over damage to the files themselves.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...store import triton_cache
from ...support.patching import Patches, Stock

if TYPE_CHECKING:
    from triton.runtime.cache import CacheManager


def attach(context: Context, patches: Patches) -> None:
    def get_group(original: Stock, manager: CacheManager, filename: str) -> Any:
        if not context.enabled():
            return original(manager, filename)
        # A remote cache keeps a copy of each file on disk.
        on_disk = getattr(manager, "_file_cache_manager", manager)
        try:
            files = original(manager, filename)
        except (ValueError, AttributeError):
            files = None
            group = on_disk.get_file(f"__grp__{filename}")
            if group is None or triton_cache.listed_names(Path(group)) is not None:
                raise  # the list of files is not the cause
        if (group := on_disk.get_file(f"__grp__{filename}")) is None:
            return files
        names = triton_cache.listed_names(Path(group))
        if names is None:
            damaged = [group]
        elif files and set(files) >= set(names):
            damaged = [path for path in files.values() if triton_cache.is_damaged(Path(path))]
        else:
            return None
        for path in damaged[:1]:
            error = ValueError("it is damaged, so Triton builds its kernel again")
            context.faults.skipped_file(path, error)
        return None if damaged else files

    for manager in ("FileCacheManager", "RemoteCacheManager"):
        path = f"triton.runtime.cache:{manager}.get_group"
        patches.wrap_untraced(path, get_group, "self", "filename")
