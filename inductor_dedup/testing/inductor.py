"""Makes Inductor generate its CUDA code for graphs of CPU tensors.

Dynamo and AOTAutograd see CPU tensors. Each graph is relabelled with the current CUDA device just
before Inductor lowers it, so partitions and wrapper code are real. No CUDA graph is captured.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from ..support.patching import Patches, Stock, find
from .driver import CAPABILITY, PROPERTIES, CurrentDevice, returns, run_once

if TYPE_CHECKING:
    pass


_CPU = torch.device("cpu")


def _answer_for_cuda() -> None:
    interface = find("torch._dynamo.device_interface:CudaInterface")
    answers = {
        "synchronize": None,
        "is_bf16_supported": True,
        "get_device_properties": PROPERTIES,
        "get_device_capability": CAPABILITY,
        "get_device_name": PROPERTIES.name,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, value in answers.items():
        setattr(torch.cuda, name, returns(value))
    # torch.cuda.is_available() stays false: everything outside Inductor keeps to the CPU.
    answers.update(is_available=True, get_raw_stream=0, device_count=1)
    for name, value in answers.items():
        setattr(interface, name.lstrip("_"), staticmethod(returns(value)))
    for name, action in (("current_device", CurrentDevice.get), ("set_device", CurrentDevice.set)):
        setattr(torch.cuda, name, action)
        setattr(interface, name, staticmethod(action))
    # A checkpoint saves the random state for an op that it runs again, such as attention.
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.accelerator.current_device_index = CurrentDevice.get
    interface.Worker.get_device_properties = staticmethod(returns(PROPERTIES))
    features = find("torch.utils._triton:")
    features.has_triton.cache_clear()
    features.has_triton_stable_tma_api = returns(True)
    features.has_triton_tensor_descriptor_host_tma = returns(True)
    find("torch:_C")._cuda_getCurrentRawStream = returns(0)
    # On torch 2.9 the method, unlike the op, asks the driver to select a fake tensor's device.
    find("torch._subclasses:FakeTensor").copy_ = lambda *args, **kwargs: (
        torch.ops.aten.copy_.default(*args, **kwargs)
    )
    guards = find("torch:_C._dynamo.guards")
    guards._empty_strided_cuda = guards._empty_strided_cpu


@contextlib.contextmanager
def _relabelled(gm: torch.fx.GraphModule, example_inputs: Any) -> Iterator[None]:
    """The graph's fake tensors are shared with the caller, so they get their device back."""
    values = list(example_inputs)
    cuda = torch.device("cuda", CurrentDevice.get())
    for module in gm.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                values += tree_leaves([node.meta.get(key) for key in ("val", "eager_input_vals")])
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs),
                    lambda arg: cuda if isinstance(arg, torch.device) and arg == _CPU else arg,
                )
            module.recompile()
    fakes = [value for value in values if getattr(value, "fake_device", None) == _CPU]
    for fake in fakes:
        fake.fake_device = cuda
    try:
        yield
    finally:
        for fake in fakes:
            fake.fake_device = _CPU


def _compile(
    original: Stock, gm: torch.fx.GraphModule, example_inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    with _relabelled(gm, example_inputs):
        return original(gm, example_inputs, *args, **kwargs)


def _example_value(
    original: Stock, size: Any, stride: Any, device: Any, *args: Any, **kwargs: Any
) -> Any:
    """Tuning at compile time makes up its inputs, on the device that the graph is labelled with."""
    return original(size, stride, _CPU, *args, **kwargs)


def _key_details(original: Stock, details: Any, *args: Any, **kwargs: Any) -> None:
    """A graph's tensors would name its device in the cache keys."""
    original(details, *args, **kwargs)
    details.stand_in_device = CurrentDevice.get()


def compile_for_cuda() -> None:
    """Patch torch for the rest of the process."""
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"  # for compile workers
    _answer_for_cuda()
    config = find("torch._inductor.config:")
    # Defaults, because from torch 2.12 an assignment reaches only the thread that makes it.
    for name in ("use_static_cuda_launcher", "use_static_triton_launcher"):
        if name in config._config:
            config._config[name].default = False
    patches = Patches()
    patches.wrap("torch._inductor.compile_fx:fx_codegen_and_compile", _compile)
    patches.wrap("torch._inductor.codecache:FxGraphHashDetails.__init__", _key_details)
    patches.wrap("torch._inductor.compile_fx:cudagraphify", lambda _, model, *args, **kwargs: model)
    patches.wrap(
        "torch._inductor.select_algorithm:AlgorithmSelectorCache.generate_example_value",
        _example_value,
    )
    benchmarker = find("torch._inductor.runtime.benchmarking:benchmarker")
    benchmarker.benchmark = benchmarker.benchmark_gpu = run_once
