"""What a sample measures about its own process, beyond what `testing.record` counts."""

from __future__ import annotations

import contextlib
import os
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import compilation_time_metrics
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction


def cpu_seconds() -> float:
    """The CPU time of this process and its descendants. `getrusage` omits those still running."""
    children, ticks = defaultdict(list), {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has just ended
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(pid)
            ticks[pid] = sum(map(int, fields[11:15]))  # user and system: its own, and reaped

    def total(pid: int) -> int:
        return ticks[pid] + sum(map(total, children[pid]))

    return total(os.getpid()) / os.sysconf("SC_CLK_TCK")


class EagerTriton:
    """Counts and times what Triton builds and benchmarks for launches that Inductor never sees.

    It watches for the rest of the process, and adds nothing to a launch that needs neither.
    """

    def __init__(self) -> None:
        self.counts = Counter(eager_builds=0, eager_benchmarked=0)
        self.seconds = 0.0
        self._calls_open, self._since, self._lock = 0, 0.0, threading.Lock()
        self._watch(JITFunction, "_do_compile", "eager_builds")
        self._watch(Autotuner, "_bench", "eager_benchmarked")

    def _watch(self, owner: type, method: str, count: str) -> None:
        original = getattr(owner, method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                self.counts[count] += 1
                self._calls_open += 1
                if self._calls_open == 1:
                    self._since = time.perf_counter()
            try:
                return original(*args, **kwargs)
            finally:
                with self._lock:
                    self._calls_open -= 1
                    if not self._calls_open:
                        self.seconds += time.perf_counter() - self._since

        skip_code(watched.__code__)  # after a graph break, Dynamo would compile this frame
        setattr(owner, method, watched)


def phases(total: float, eager_triton: float) -> dict[str, float]:
    """Splits the time by torch's own timers, which nest, into parts that add up to it."""

    def spent(name: str) -> float:
        return sum(compilation_time_metrics.get(name, ()))

    backend, inductor = spent("OutputGraph.call_user_compiler"), spent("compile_fx_inner")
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
    """The median wall time of a step once CUDA graphs are recorded, and peak GPU memory so far."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return {
        "step_ms": 1000 * statistics.median(times[5:]),
        "gpu_mib": torch.cuda.max_memory_reserved() / 2**20,
    }
