"""Records what compiled graphs give to the ops that Inductor does not generate.

Those are cuBLAS, cuDNN, custom ops and user kernels. They may hide a fault that only another
layout exposes, so the plug-in has to call them exactly as stock does.

This watches torch alone, so it can judge any commit of the plug-in.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

ALIGNMENT = 16  # bytes


def _layout(tensor: torch.Tensor) -> str:
    """A dimension of size one has no next element, so its stride is left out."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    strides = ", ".join("*" if size == 1 else str(stride) for size, stride in dimensions)
    dtype = str(tensor.dtype).removeprefix("torch.")
    misaligned = tensor.data_ptr() % ALIGNMENT
    return f"{dtype}{list(tensor.shape)}[{strides}]" + (f"+{misaligned}" if misaligned else "")


def _describe(name: str, arguments: object) -> str:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    return f"{name}({', '.join(map(_layout, tensors))})"


def _unwrapped(op: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The op that does the work. A checkpoint runs attention inside one that keeps random state."""
    for index, inner in enumerate(args):
        if isinstance(inner, torch._ops.OpOverload):
            return inner, args[index + 1 :]
    return op, args


class _WatchOps(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, calls: Counter[str]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called, operands = _unwrapped(op, args)
        only_allocates = "empty" in str(called)
        if not (only_allocates or getattr(called, "is_view", False)):
            self._calls[_describe(str(called), (operands, kwargs))] += 1
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def recording_calls() -> Iterator[Counter[str]]:
    """Counts each call that a compiled graph makes inside the block, by op and layouts."""
    calls: Counter[str] = Counter()
    stock_call = CompiledFxGraph.__call__
    stock_launch = CachingAutotuner.run

    @functools.wraps(stock_call)
    def call(graph: Any, *args: Any) -> Any:
        with _WatchOps(calls):
            return stock_call(graph, *args)

    @functools.wraps(stock_launch)
    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel.custom_kernel:
            calls[_describe(kernel.fn.__name__, args)] += 1
        with _disable_current_modes():  # tuning copies tensors, and so does the stand-in
            return stock_launch(kernel, *args, **kwargs)

    with (
        mock.patch.object(CompiledFxGraph, "__call__", call),
        mock.patch.object(CachingAutotuner, "run", launch),
    ):
        yield calls


def differences(stock: Counter[str], ours: Counter[str]) -> list[str]:
    """One line for each call that the two make a different number of times."""
    return [
        f"{call}: {stock[call]} with stock, {ours[call]} with the plug-in"
        for call in sorted({*stock, *ours})
        if stock[call] != ours[call]
    ]
