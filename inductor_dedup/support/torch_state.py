"""Reads torch's global switches, for the cache keys that must stand for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .patching import exists, find, find_function

_CHOOSING = (
    *("get_default_dtype", "get_default_device", "is_inference_mode_enabled", "is_anomaly_enabled"),
    *("is_autocast_cache_enabled", "_C._is_view_replay_enabled", "_C._is_torch_function_enabled"),
    *("_C._get_cudnn_enabled", "_C._get_cudnn_deterministic", "_C._get_cudnn_benchmark"),
    *("_C._get_flash_sdp_enabled", "_C._get_mem_efficient_sdp_enabled", "_C._get_mkldnn_enabled"),
    *("_C._get_cudnn_sdp_enabled", "_C._get_math_sdp_enabled", "_C._get_sdp_priority_order"),
    *("_C._get_overrideable_sdp_enabled", "_C._get_math_sdp_allow_fp16_bf16_reduction"),
    *("_C._get_fa3_sdp_enabled", "nn.attention.current_flash_attention_impl"),
)
_OTHERS = (
    *("_C._get_cublas_allow_tf32", "_C._get_cublas_allow_fp16_accumulation"),
    *("_C._get_cublas_allow_bf16_reduced_precision_reduction", "_C._get_cudnn_allow_tf32"),
    *("_C._get_cublas_allow_fp16_reduced_precision_reduction", "_C._get_float32_matmul_precision"),
    *("_C._get_deterministic_fill_uninitialized_memory", "_C._get_mkldnn_deterministic"),
    *("_C._get_blas_preferred_backend", "_C._get_linalg_preferred_backend", "_C._get_qengine"),
    *("_C._get_sm_carveout_experimental", "_C._get_privateuse1_backend_name"),
    *("_C._is_fwd_grad_enabled", "_C._is_multithreading_enabled", "is_anomaly_check_nan_enabled"),
    *("autograd._is_checkpoint_valid", "cuda.is_available", "cuda.device_count"),
)
_GETTERS = {
    name: find_function(f"torch:{name}")
    for name in (*_CHOOSING, *_OTHERS)
    if exists(f"torch:{name}")
}
_PRECISIONS = (("generic", "all"), ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"))
_precision = find("torch:_C._get_fp32_precision_getter")
_einsum = find("torch.backends:opt_einsum")


def _answer_of(get: Callable[[], object]) -> object:
    try:
        return get()
    except RuntimeError:  # the old TF32 flags, once the new ones have been set
        return "raises"


def _answers(names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _answer_of(_GETTERS[name]) for name in names if name in _GETTERS}


def state_that_chooses_ops() -> dict[str, Any]:
    """What torch may choose an op or a dtype by, while it traces."""
    state = _answers(_CHOOSING)
    for device in ("cpu", "cuda"):
        state[device] = (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
    return {**state, "einsum": (_einsum.enabled, _einsum.strategy)}


def state_that_code_may_ask_for() -> dict[str, Any]:
    """That, and the other switches which the user's code may read while it is traced."""
    precisions = [_precision(*each) for each in _PRECISIONS]
    return {**state_that_chooses_ops(), **_answers(_OTHERS), "precisions": precisions}
