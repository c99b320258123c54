"""Compiles a model through vLLM's own backend, with no mention of the plug-in, and prints counts.

Usage: vllm_model.py split|graph [deep]
"""

import json
import sys

import torch

from inductor_dedup import report, testing

device = testing.enable()

import triton  # noqa: E402
from cases import blocks, launch_tuned, ramp, scale, split  # noqa: E402
from vllm.compilation.counter import compilation_counter  # noqa: E402
from vllm.compilation.decorators import support_torch_compile  # noqa: E402
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402

LAYERS, KERNELS = (6, 3) if "deep" in sys.argv else (5, 1)
tuned = triton.autotune(blocks(16, 32), key=["n"])(scale)


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(LAYERS):
            for _ in range(KERNELS - 1):
                x = launch_tuned(tuned, x * 0.5, 2.0)
            x = split(launch_tuned(tuned, x + 1, 2.0))
        return x - (2 ** (LAYERS + 1) - 2)


if device != "cuda":  # this pass looks up vLLM's CUDA ops, which do not load without a driver
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

    FixFunctionalizationPass.__call__ = lambda self, graph: None

load_general_plugins()
config = VllmConfig(
    optimization_level=0,  # its fusion passes need a GPU
    device_config=DeviceConfig(device),
    compilation_config=CompilationConfig(
        mode="VLLM_COMPILE",
        backend="inductor",
        cudagraph_mode="NONE",
        splitting_ops=["cases::split"],
        compile_sizes=[],
        inductor_compile_config={"combo_kernels": device == "cuda"},  # it times them
        use_inductor_graph_partition=sys.argv[1] == "graph",
    ),
)
with set_current_vllm_config(config):
    model = Model(vllm_config=config)
with set_forward_context({}, config), torch.no_grad(), testing.record() as seen:
    for size in (50, 70):
        torch.testing.assert_close(model(ramp(size, device)), 2**LAYERS * ramp(size, device))
counts = {
    "analyses": seen.analyses,
    "definitions": sum(seen.definitions),
    "cubins": seen.built("scale"),
    "benchmarks": len(seen.benchmarks),
    "compiled": compilation_counter.num_backend_compilations,
    "layers": report().layers,
    "loaded": model.was_aot_compile_fn_loaded_from_disk,
}
print(json.dumps(counts))
