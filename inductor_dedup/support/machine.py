"""The software, the GPU driver and the distributed job that this process runs in."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from pathlib import Path

import torch

_RANKS_HERE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def versions() -> dict[str, str]:
    """What an upgrade changes. Torch's version names the CUDA toolkit that it was built with."""
    triton = sys.modules["triton"]  # not imported above: a process without kernels has a rank too
    return {"torch": str(torch.__version__), "triton": triton.__version__}


@functools.cache
def gpu_runtime() -> str:
    """The GPU driver's CUDA level, which belongs to the machine and outlasts an upgrade."""
    level = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(level))
    except OSError:
        return f"hip {torch.version.hip}" if torch.version.hip else "no CUDA driver"
    return f"cuda {level.value // 1000}.{level.value % 1000 // 10}"


def is_rank() -> bool:
    """Whether this process is one of several in a distributed job."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    return os.environ.get("WORLD_SIZE", "1").strip() not in ("", "1")


def rank() -> int | None:
    """This process's rank in its job, if it has one."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    texts = (os.environ.get(name, "").strip() for name in ("RANK", "OMPI_COMM_WORLD_RANK"))
    return next((int(text) for text in texts if text.isdecimal()), None)


def gpu_kind(index: int | None) -> str:
    """The kind of GPU at ``index``, or of the current one. Tuning records are stored under it."""
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, cuda {gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"


def _ranks_by_launcher() -> int:
    counts = (os.environ.get(name, "").strip() for name in _RANKS_HERE)
    return next((int(count) for count in counts if count.isdecimal() and int(count)), 0)


def _ranks_by_vllm() -> int:
    """Ask vLLM, whose world includes the data-parallel ranks that work together."""
    state = sys.modules["vllm.distributed.parallel_state"]
    return math.ceil(int(state.get_world_group().world_size) / int(state.get_node_count()))


def _ranks_by_sglang() -> int:
    """Each data-parallel replica is a world of its own, and is spread over all the machines."""
    sizes = sys.modules["sglang.srt.runtime_context"].get_parallel()
    return math.ceil(int(sizes.dp_size * sizes.tp_size * sizes.pp_size) / int(sizes.nnodes))


def _ranks_by_gpus() -> int:
    """A job that says no more than its size has a rank on each GPU."""
    return min(int(torch.distributed.get_world_size()), int(torch.cuda.device_count()))


def _ranks_here() -> int:
    """How many processes of this job share the machine. Servers set no variable that says so."""
    for count in (_ranks_by_launcher, _ranks_by_vllm, _ranks_by_sglang, _ranks_by_gpus):
        with contextlib.suppress(Exception):  # it is not that kind of job, or has not yet started
            if ranks := count():
                return ranks
    return 1


def cores_for_this_rank() -> int:
    """The cores that this process may use, within its share of its machine or container."""
    cores = os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    ranks = _ranks_here()
    # A job that is confined as a whole shares the cores that its launcher has.
    with contextlib.suppress(OSError):
        cores = min(cores, len(os.sched_getaffinity(os.getppid()))) if ranks > 1 else cores
    share = min(len(os.sched_getaffinity(0)), cores // ranks)
    # Unless the user has set that variable, vLLM puts a worker's share there. It also counts the
    # data-parallel engines that know nothing of each other.
    if os.environ.get("VLLM_OMP_NUM_THREADS_SET_BY_VLLM") == "1":
        with contextlib.suppress(KeyError, ValueError):
            share = min(share, int(os.environ["OMP_NUM_THREADS"]))
    return max(1, share)
