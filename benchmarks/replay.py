"""Times steady-state replay on the GPU, with a warm L2 cache or a cleared one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl

KNOWN_MICROSECONDS = 500


@triton.jit
def _spin(nanoseconds):
    start = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - start < nanoseconds:
        pass


def gpu_microseconds(step: Callable[[], object], *, clear_l2: bool, rounds: int = 40) -> float:
    """The median GPU time of `step`, without the host's launch time or the clearing of L2.

    Each round first keeps the GPU busy for longer than the host needs to queue the whole step.
    The clearing is queued before the first event, so it has ended when the timing starts.
    """
    size = torch.cuda.get_device_properties().L2_cache_size
    flush = torch.empty(4 * size, dtype=torch.int8, device="cuda")
    start = time.perf_counter()
    step()
    head_start = int(2e9 * (time.perf_counter() - start)) + 1_000_000
    times = []
    for _ in range(rounds):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _spin[(1,)](head_start)
        if clear_l2:
            flush.zero_()
        before.record()
        step()
        after.record()
        after.synchronize()
        times.append(1000 * before.elapsed_time(after))
    return statistics.median(times)


def measure(step: Callable[[], object]) -> dict[str, float]:
    """Microseconds for one call of `step`, once it has recorded its CUDA graphs."""
    for _ in range(4):
        step()
    return {
        "warm_l2": gpu_microseconds(step, clear_l2=False),
        "cleared_l2": gpu_microseconds(step, clear_l2=True),
    }


def measure_known_kernel() -> dict[str, float]:
    """The same for a CUDA graph of a kernel that waits `KNOWN_MICROSECONDS` by the GPU's clock."""
    _spin[(1,)](1000 * KNOWN_MICROSECONDS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _spin[(1,)](1000 * KNOWN_MICROSECONDS)
    return measure(graph.replay)
