"""Says whether a folder is on storage that lasts."""

from __future__ import annotations

import os
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_SIGNS_OF_A_CONTAINER = ("/.dockerenv", "/run/.containerenv")


def ends_with_container(folder: Path) -> bool:
    """Whether we are in a container, and ``folder`` is in its own layer or in memory."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ and not any(
        map(os.path.exists, _SIGNS_OF_A_CONTAINER)
    ):
        return False
    rows = (line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines())
    kinds = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
    folder = folder.resolve()
    mount = next((path for path in (folder, *folder.parents) if path in kinds), Path("/"))
    return mount == Path("/") or kinds[mount] == "tmpfs"
