"""A pytest plug-in that sends each graph through vLLM's own backend and passes.

`python dev.py hosts` runs the tests of the corrections with it: `pytest -p through_vllm`.
"""

import pytest

TUNES_EARLY = "vLLM tunes at compile time, on inputs of its own"
SLICE_END = "vLLM takes a slice's end in compiled autograd's graph for the number of tokens"
NOT_FOR_VLLM = {
    "test_the_first_tuning_resets_as_stocks_does": TUNES_EARLY,
    "test_a_part_of_an_input_is_written_where_it_lies": TUNES_EARLY,
    "test_repeated_layers_copy_only_what_eager_does_not_save[pieces]": "it has no op to cut at",
    "test_a_jagged_gradient_keeps_its_offsets": "vLLM takes no jagged size",
    "test_a_graph_that_is_split_for_ddp": "vLLM's backend fails under DDP's splitting",
    "test_the_tensor_itself_is_not_kept": "vLLM keeps its first inputs",
    "test_an_optimizer_keeps_stocks_code[SGD]": "vLLM's backend takes no optimizer's graph",
    "test_the_pass_may_update_the_parameter[from the start-a view]": SLICE_END,
    "test_the_pass_may_update_the_parameter[after other steps-a view]": SLICE_END,
    "test_a_pass_that_overwrites_a_copy_is_not_served_to_a_retained_graph": (
        "vLLM's backend refuses `retain_graph` for this graph"
    ),
}


@pytest.fixture(autouse=True)
def through_vllm(request, device, tmp_path, monkeypatch):
    if request.node.name in NOT_FOR_VLLM:
        pytest.skip(NOT_FOR_VLLM[request.node.name])
    import torch
    from vllm.compilation.backends import VllmBackend
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")  # its key knows one model, not our many
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    if device != "cuda":  # this pass looks up vLLM's CUDA ops, which do not load without a driver
        monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    stock_compile = torch.compile

    def compile_with_vllm(fn=None, *, backend="inductor", mode=None, options=None, **settings):
        def vllms_backend(gm, inputs):
            compilation = CompilationConfig(
                mode="VLLM_COMPILE",
                backend="inductor",
                cudagraph_mode="NONE",
                splitting_ops=[],
                compile_sizes=[],
                inductor_compile_config={"combo_kernels": False, **(options or {})},
            )
            config = VllmConfig(
                optimization_level=0,  # its fusion passes need a GPU
                device_config=DeviceConfig(device),
                compilation_config=compilation,
            )
            with set_current_vllm_config(config):
                return VllmBackend(config, use_aot_compile=False)(gm, inputs)

        chosen = vllms_backend if backend == "inductor" else backend
        return stock_compile(fn, backend=chosen, **settings)

    monkeypatch.setattr(torch, "compile", compile_with_vllm)
