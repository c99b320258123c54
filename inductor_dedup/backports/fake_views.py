"""Speeds up views of symbolic size that the fake-tensor cache knows. Needless from torch 2.16.

A kernel's wrapper reshapes its arguments, and each launch that writes a view has it made again.
For every one, stock sizes a new tensor and then points it at the base's storage, and both steps
do symbolic arithmetic. Restriding the base gives the same tensor.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, find
from .sym_arithmetic import Launching

if TYPE_CHECKING:
    from torch._subclasses._fake_tensor_utils import _CacheKeyState
    from torch._subclasses.fake_tensor import (
        FakeTensor,
        FakeTensorMode,
        TensorMetadata,
        _DispatchCacheEntryOutputInfo,
        _DispatchCacheKey,
    )


_FAKES = "torch._subclasses.fake_tensor"
_FROM_CACHE = f"{_FAKES}:FakeTensorMode._get_output_tensor_from_cache_entry"


def restride_directly(patches: Patches, launching: Launching, catch_faults: CatchFaults) -> None:
    """Answer in one step for plain views, in compiles that launch a user kernel."""
    fake = find(f"{_FAKES}:FakeTensor")
    as_meta = find(f"{_FAKES}:in_kernel_invocation_manager")
    stub = find("torch._subclasses._fake_tensor_utils:_SymIntOutputStub")
    is_kind = find("torch.utils._sympy.symbol:symbol_is_type")
    input_size = find("torch.utils._sympy.symbol:SymT.SIZE")

    def is_plain(base: FakeTensor, view: TensorMetadata) -> bool:
        return (
            type(base) is fake
            and isinstance(base.untyped_storage().size(), torch.SymInt)  # stock grows a freed one
            and (view.dtype, view.layout) == (base.dtype, torch.strided)
            and not (base.requires_grad or base.is_conj() or base.is_neg())
            and not (view.requires_grad or view.is_conj or view.is_neg)
        )

    def applies(mode: FakeTensorMode, state: _CacheKeyState) -> bool:
        return (
            bool(state.known_symbols)
            and state.shape_env is mode.shape_env
            and mode.shape_env in launching
            and all(is_kind(symbol, input_size) for symbol in state.known_symbols)  # not of data
        )

    def restride(
        mode: FakeTensorMode,
        state: _CacheKeyState,
        entry: _DispatchCacheEntryOutputInfo,
        key: _DispatchCacheKey,
        *rest: Any,
    ) -> Any:
        if entry.view_idx is None or not applies(mode, state):
            return None
        base = rest[-1][entry.view_idx]  # the op's arguments come last
        view = entry.metadata
        if not is_plain(base, view):
            return None
        sizes, strides, (offset,) = (
            [v.extract(key, mode.shape_env) if type(v) is stub else v for v in values]
            for values in (view.shape, view.stride, [view.storage_offset])
        )
        with as_meta(mode), mode.shape_env.suppress_guards():
            meta = torch.as_strided(base, sizes, strides, offset)
        return fake(mode, meta, view.device)

    def from_cache(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if launching and not kwargs:
            with catch_faults():
                if (answer := restride(*args)) is not None:
                    return answer
        return original(*args, **kwargs)

    patches.wrap(_FROM_CACHE, from_cache, "self", "state", "entry", "key")
