"""The settings of torch under which a graph is compiled whole, because they act across layers."""

from __future__ import annotations

from typing import Any

from ..support.patching import exists, find

_WHOLE_GRAPH_SETTINGS = {
    "torch._inductor:config": (
        *("cpp_wrapper", "fx_wrapper", "freezing", "memory_planning", "custom_partitioner_fn"),
        *("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_fusion_options"),
        *("_pre_fusion_custom_pass", "_post_fusion_custom_pass", "_micro_pipeline_tp"),
        *("reorder_for_compute_comm_overlap", "epilogue_fusion_user_defined_triton_kernel"),
    ),
    "torch._functorch:config": (
        *("joint_custom_pass", "functionalize_rng_ops", "enable_activation_offloading"),
    ),
    "torch._dynamo:config": ("compiled_autograd",),
}
_TUNES_SUBGRAPHS = "torch._inductor.codegen.wrapper:SubgraphPythonWrapperCodegen.get_root_graph"
# These match nothing that has attention in it, so they lose nothing to a cut at attention.
_LOCAL_VLLM_PASSES = {
    *("NoOpEliminationPass", "RMSNormQuantFusionPass", "ActivationQuantFusionPass"),
    *("QKNormRoPEFusionPass", "SplitCoalescingPass", "ScatterSplitReplacementPass"),
}


def custom_passes() -> list[Any]:
    config = find("torch._inductor:config")
    found = [config.post_grad_custom_pre_pass, config.post_grad_custom_post_pass]
    found += find("torch._inductor.codegen.common:custom_backend_passes").values()
    return list(filter(None, found))


def _is_local(custom: Any) -> bool:
    if not type(custom).__module__.startswith("vllm.") or not hasattr(custom, "passes"):
        return False
    return {type(each).__name__ for each in custom.passes} <= _LOCAL_VLLM_PASSES


def why_whole() -> str | None:
    """Why no graph can be cut at present, if none can."""
    for path, names in _WHOLE_GRAPH_SETTINGS.items():
        if found := [name for name in names if getattr(find(path), name, None)]:
            return f"{found[0]} is set, which acts on the whole graph"
    if find("torch._functorch:config").activation_memory_budget != 1:
        return "activation_memory_budget is set, which acts on the whole graph"
    tunes_early = find("torch._inductor:config").triton.autotune_at_compile_time
    if tunes_early and not exists(_TUNES_SUBGRAPHS):
        return "this torch cannot tune a subgraph's kernels at compile time"
    if not all(map(_is_local, custom_passes())):
        return "a custom pass might match nodes on both sides of a cut"
    return None


def fuses_matmuls() -> bool:
    """Whether Inductor may generate a matmul itself, with its neighbours fused in."""
    config = find("torch._inductor:config")
    native = getattr(config.triton, "native_matmul", False)
    return bool(config.max_autotune or config.max_autotune_gemm or native)
