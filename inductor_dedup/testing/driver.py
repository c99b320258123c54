"""A Triton driver for an H100 that is not there. Compiling for it builds real sm_90 cubins."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from .interpreter import Launcher

PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100 (stand-in)",
    gcnArchName="",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    total_memory=80 << 30,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
CAPABILITY = (PROPERTIES.major, PROPERTIES.minor)


class CurrentDevice:
    """The stand-in has any number of devices, and one current device for the whole process."""

    index = 0

    @classmethod
    def get(cls) -> int:
        return cls.index

    @classmethod
    def set(cls, device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index
        cls.index = cls.index if index is None or index < 0 else index


def returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def run_once(fn: Callable[[], Any], *args: Any, quantiles: Any = None, **kwargs: Any) -> Any:
    """A benchmark in which everything takes a millisecond, so the first config wins."""
    fn()
    return [1.0] * len(quantiles) if quantiles else 1.0


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        limits = {
            "max_shared_mem": PROPERTIES.shared_memory_per_block_optin,
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "warpSize": PROPERTIES.warp_size,
        }
        self.utils = types.SimpleNamespace(
            get_device_properties=returns(limits),
            load_binary=returns((1, 1, 32, 0, 1024)),  # two handles, registers, spills, threads
            unload_module=returns(None),
        )
        self.launcher_cls = Launcher
        self.get_current_device = CurrentDevice.get
        self.set_current_device = CurrentDevice.set
        self.get_current_stream = returns(0)
        self.get_device_capability = returns(CAPABILITY)
        self.get_current_target = returns(GPUTarget("cuda", 90, PROPERTIES.warp_size))


@functools.cache
def activate() -> None:
    """Make this Triton's driver for the rest of the process."""
    for driver in (CudaDriver, triton.backends.backends["nvidia"].driver):
        driver.is_active = staticmethod(returns(True))
    CudaDriver.get_benchmarker = returns(run_once)
    triton.runtime.driver.set_active(_Driver())
