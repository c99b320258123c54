"""Speeds up the copy of each written tensor that a launch makes while it is being traced.

Stock takes a flat view, clones it and views it again, and every step does symbolic arithmetic on
the sizes. A fake tensor has no data, so a new one of the same layout is the same answer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, exists, find

_CLONE = "torch._higher_order_ops.triton_kernel_wrap:clone_preserve_strides"
_LATER_CLONE = "torch._higher_order_ops.user_kernel_hop:clone_preserve_strides"


def allocate_directly(
    patches: Patches, enabled: Callable[[], bool], catch_faults: CatchFaults
) -> None:
    """Answer in one step for plain fake tensors of symbolic size."""
    fake = find("torch._subclasses:FakeTensor")
    recording = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")
    depends_on_data = find("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")

    def is_plain(tensor: torch.Tensor) -> bool:
        return (
            type(tensor) is fake
            and recording() is None  # or the steps become nodes of a graph
            and any(isinstance(size, torch.SymInt) for size in tensor.shape)
            and type(offset := tensor.storage_offset()) is int
            and offset == 0
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            and not depends_on_data(tensor)
        )

    def clone(original: Stock, tensor: torch.Tensor, /, *more: Any, **named: Any) -> Any:
        with catch_faults():
            if not more and not named and enabled() and is_plain(tensor):
                return tensor.new_empty_strided(tensor.shape, tensor.stride())
        return original(tensor, *more, **named)

    patches.wrap(_LATER_CLONE if exists(_LATER_CLONE) else _CLONE, clone)
