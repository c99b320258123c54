"""What a sample measures about its own process, beyond what `testing.record` counts."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch._dynamo.utils import compilation_time_metrics


def cpu_seconds() -> float:
    """The CPU time of this process and its descendants. `getrusage` omits those still running."""
    children = defaultdict(list)
    ticks = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has just ended
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(pid)
            ticks[pid] = sum(map(int, fields[11:15]))  # user and system: its own, and reaped

    def total(pid: int) -> int:
        return ticks[pid] + sum(map(total, children[pid]))

    return total(os.getpid()) / os.sysconf("SC_CLK_TCK")


def phases(total: float, eager_triton: float) -> dict[str, float]:
    """Splits the time by torch's own timers, which nest, into parts that add up to it."""

    def spent(name: str) -> float:
        return sum(compilation_time_metrics.get(name, ()))

    backend = spent("OutputGraph.call_user_compiler")
    inductor = spent("compile_fx_inner")
    backward = spent("backward._backward_impl")  # compiled at its first call, outside Dynamo
    loading = spent("PyCodeCache.load_by_key_path")
    parts = {
        "dynamo": spent("_compile.compile_inner") - backend,
        "aot_autograd": backend + backward - max(inductor, loading),
        "inductor": max(inductor - loading, 0),
        "binaries": loading,
        "tuning": spent("CachingAutotuner.benchmark_all_configs"),
        "eager_triton": eager_triton,
    }
    return {**parts, "other": total - sum(parts.values())}


def steady_state(step: Callable[[], object]) -> dict[str, float]:
    """The wall time of a step once CUDA graphs are recorded, and peak GPU memory so far.

    It is the best median of nine steps in two seconds: one that no other sample has disturbed.
    """
    times: list[float] = []
    while len(times) < 18 or sum(times[5:]) < 2:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    medians = (statistics.median(times[at : at + 9]) for at in range(0, len(times) - 8, 9))
    return {
        "step_ms": 1000 * min(medians),
        "gpu_mib": torch.cuda.max_memory_reserved() / 2**20,
    }
