"""Keeps a tuning that stock would not have run from showing in the tensors.

A tuning runs a kernel many times on its real arguments, and zeroes those in ``reset_to_zero``.
Stock tunes each text once for a cache, but we tune it again for another problem size, or under
``records="refresh"``. By then an argument may hold a running total, so we put back whatever such a
tuning writes. A marker file in Inductor's cache says that stock would have a winner for a text.
Texts are compared without the number in their name, so a doubt ends in tensors being kept.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..codegen import text_edits
from ..codegen.kernel_text import path_of
from ..support.faults import CatchFaults
from ..support.patching import find


def _marker(text_digest: str) -> Path:
    return Path(find("torch._inductor.codecache:get_path")(f"c{text_digest}", "tuned")[2])


def note_tuned(text_digest: str) -> None:
    """Remember that stock would not tune this text again."""
    with contextlib.suppress(OSError):  # nor could stock have kept its winner
        _marker(text_digest).parent.mkdir(parents=True, exist_ok=True)
        _marker(text_digest).touch()


def stock_has_tuned(source: str) -> bool:
    """Whether a run without us has left a winner for this text."""
    create = find("torch._inductor.runtime.autotune_cache:AutotuneCache.create")
    return os.path.exists(
        create({"autotune_remote_cache": False}, path_of(source), "").local_cache[1]
    )


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Everything from a tensor's first element to its last, which can be copied at any strides."""
    length = find("torch._prims_common:compute_required_storage_length")
    return tensor.detach().as_strided((length(tensor.shape, tensor.stride(), 0),), (1,))


@contextlib.contextmanager
def kept(arguments: Iterable[Any]) -> Iterator[None]:
    """Afterwards, the tensors among a kernel's ``arguments`` hold what they did before."""
    tensors = (getattr(value, "base", value) for value in tree_leaves(list(arguments)))  # TMA's too
    spans = [_memory_of(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
    copies = [span.to("cpu", copy=True) for span in spans]  # which take no GPU memory
    try:
        yield
    finally:
        for span, copy in zip(spans, copies, strict=True):
            span.data.copy_(copy)


@contextlib.contextmanager
def unseen(
    meta: Mapping[str, Any], args: Sequence[Any], catch_faults: CatchFaults
) -> Iterator[None]:
    """Around a compiled kernel's tuning: if stock would not have run it, undo what it writes."""
    text_digest, written = text_edits.effects_of(meta)
    with contextlib.ExitStack() as stack:
        with catch_faults():
            if text_digest and _marker(text_digest).exists():
                stack.enter_context(kept(args[index] for index in written))
        yield
    if text_digest:
        note_tuned(text_digest)
