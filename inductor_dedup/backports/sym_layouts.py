"""Memoises the memory format of tensors of symbolic size. Needless from torch 2.16."""

from __future__ import annotations

from typing import Any

import torch

from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, find
from .sym_arithmetic import MEMO_LIMIT, Launching

# Under the names by which the two kinds of tensor metadata ask them, and nothing else does.
_QUESTIONS = (
    "torch.fx.passes.shape_prop:is_contiguous_for_memory_format_or_false",
    "torch._subclasses.fake_tensor:suggest_memory_format",
)


def memoise(patches: Patches, launching: Launching, catch_faults: CatchFaults) -> None:
    """Have stock answer once for each layout, and again whenever it has learnt more of sizes.

    Why it is safe: the answer follows from sizes, strides and the shape environment's knowledge,
    all of which are in the key. The first asking has already added any guard that it needs.
    """
    fake = find("torch._subclasses:FakeTensor")
    recording = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")

    def place(tensor: torch.Tensor) -> tuple[Any, Any]:
        if type(tensor) is not fake or not tensor._has_symbolic_sizes_strides:
            return None, None
        env = tensor.fake_mode.shape_env
        memo = launching.get(env) if env is not None else None
        if memo is None or tensor.layout != torch.strided or recording() is not None:
            return None, None
        layout = []
        for size in (*tensor.shape, *tensor.stride()):
            if type(size) is not int and type(getattr(size.node, "_hint", None)) is not int:
                return None, None  # it depends on data
            layout.append(size if type(size) is int else size.node._expr)
        # An answer may add a guard, but not while guards are suppressed.
        knowledge = env._version_counter, len(env.guards), env._suppress_guards_tls()
        return memo, (*layout, knowledge)

    def answer(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        memo = key = None
        if launching and args:
            with catch_faults():
                found, layout = place(args[0])
                key = (original, layout, args[1:], *kwargs.items())
                if found is not None and key in found:
                    return found[key]
                memo = found
        result = original(*args, **kwargs)
        if memo is not None and len(memo) < MEMO_LIMIT:
            memo[key] = result
        return result

    for question in _QUESTIONS:
        patches.wrap(question, answer)
