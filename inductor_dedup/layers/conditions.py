"""The settings of torch under which a graph is compiled whole, because they act across layers."""

from __future__ import annotations

from ..support.origins import package_of
from ..support.patching import exists, find
from .reasons import Reason

_inductor = find("torch._inductor:config")
_functorch = find("torch._functorch:config")
_dynamo = find("torch._dynamo:config")
_backend_passes = find("torch._inductor.codegen.common:custom_backend_passes")
_TUNES_SUBGRAPHS = exists(
    "torch._inductor.codegen.wrapper:SubgraphPythonWrapperCodegen.get_root_graph"
)

_WHOLE_GRAPH_SETTINGS = {  # each is off by default, and some releases lack it
    _inductor: (
        *("cpp_wrapper", "fx_wrapper", "freezing", "memory_planning", "custom_partitioner_fn"),
        *("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_fusion_options"),
        *("_pre_fusion_custom_pass", "_post_fusion_custom_pass", "_micro_pipeline_tp"),
        *("reorder_for_compute_comm_overlap", "epilogue_fusion_user_defined_triton_kernel"),
    ),
    _functorch: ("joint_custom_pass", "functionalize_rng_ops", "enable_activation_offloading"),
    _dynamo: ("compiled_autograd",),
}
# These match nothing that has attention in it, so they lose nothing to a cut at attention.
_LOCAL_VLLM_PASSES = {
    *("NoOpEliminationPass", "RMSNormQuantFusionPass", "ActivationQuantFusionPass"),
    *("QKNormRoPEFusionPass", "SplitCoalescingPass", "ScatterSplitReplacementPass"),
}


def _custom_passes() -> list[object]:
    found = [_inductor.post_grad_custom_pre_pass, _inductor.post_grad_custom_post_pass]
    return list(filter(None, [*found, *_backend_passes.values()]))


def _is_local(custom: object) -> bool:
    if package_of(type(custom).__module__) != "vllm" or not hasattr(custom, "passes"):
        return False
    return {type(each).__name__ for each in custom.passes} <= _LOCAL_VLLM_PASSES


def has_only_vllms_passes() -> bool:
    """Whether there are custom passes, and none of them matches across vLLM's partitions."""
    passes = _custom_passes()
    return bool(passes) and all(map(_is_local, passes))


def check_settings() -> None:
    """Raises ``UnshareableError`` if no graph can be cut at present."""
    for settings, names in _WHOLE_GRAPH_SETTINGS.items():
        for name in names:
            if getattr(settings, name, None):
                raise Reason.SETTING.error(name)
    if _functorch.activation_memory_budget != 1:
        raise Reason.SETTING.error("activation_memory_budget")
    if _inductor.triton.autotune_at_compile_time and not _TUNES_SUBGRAPHS:
        raise Reason.TUNES_EARLY.error()
    if not all(map(_is_local, _custom_passes())):
        raise Reason.CUSTOM_PASS.error()


def fuses_matmuls() -> bool:
    """Whether Inductor may generate a matmul itself, with its neighbours fused in."""
    native = getattr(_inductor.triton, "native_matmul", False)
    return bool(_inductor.max_autotune or _inductor.max_autotune_gemm or native)
