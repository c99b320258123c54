"""What a tuning must not disturb: the program's tensors, and a CUDA graph being captured."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..support.tensors import memory_of


def is_capturing() -> bool:
    """Whether GPU work goes into a CUDA graph now.

    Timing a kernel or copying to the CPU would end the capture with an error, and any other work
    would be repeated at each replay.
    """
    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # there is no CUDA here
        return False


@contextlib.contextmanager
def kept(arguments: Iterable[Any]) -> Iterator[None]:
    """Afterwards, the tensors among a kernel's ``arguments`` hold what they did before."""
    tensors = (getattr(value, "base", value) for value in tree_leaves(list(arguments)))  # TMA's too
    spans = [memory_of(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
    copies = [span.to("cpu", copy=True) for span in spans]  # which take no GPU memory
    try:
        yield
    finally:
        for span, copy in zip(spans, copies, strict=True):
            span.data.copy_(copy)
