"""Shares out the machine's CPUs, so that no two running samples compete for a core."""

from __future__ import annotations

import os
from pathlib import Path

Core = tuple[int, ...]  # the CPUs of one physical core: two, with hyperthreading


def physical_cores() -> list[Core]:
    """The CPUs that this process may use, with hyperthread siblings together."""
    listings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    siblings = {listing.parents[1].name: listing.read_text() for listing in listings}
    cores: dict[object, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = siblings.get(f"cpu{cpu}", cpu)
        cores[core] = (*cores.get(core, ()), cpu)
    return list(cores.values())


def choose(cores: list[Core], count: int, busy: set[int]) -> list[int] | None:
    """`count` CPUs on cores that have no busy CPU, or None if there are too few."""
    free = [cpu for core in cores if busy.isdisjoint(core) for cpu in core]
    return free[:count] if len(free) >= count else None
