"""Knows which tunings of compiled kernels stock would not have run.

A tuning runs a kernel many times on its real arguments, and zeroes those in ``reset_to_zero``.
Stock tunes each text once for a cache, but we tune it again for another problem size, or under
``records="refresh"``. By then an argument may hold a running total, so we put back whatever such a
tuning writes. During a CUDA graph capture we do not run it at all.

A marker file in Inductor's cache says that stock would have a winner for a text, and names it if
we know it. Texts are compared without the number in their name, so a doubt ends in tensors being
kept.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..support.patching import find_function
from ..values.configs import Fields, label
from ..values.inductor_names import cache_path, path_of

_create_cache = find_function("torch._inductor.runtime.autotune_cache:AutotuneCache.create")


def _marker(text_digest: str) -> Path:
    return Path(cache_path(f"c{text_digest}", "tuned")[2])


def note_tuned(text_digest: str, winner: Fields = ()) -> None:
    """Remember that stock would not tune this text again. Like stock, keep its first winner."""
    marker = _marker(text_digest)
    with contextlib.suppress(OSError):  # it is there, or stock could not have kept its winner
        marker.parent.mkdir(parents=True, exist_ok=True)
        with marker.open("xb") as file:
            file.write(label(winner).encode())


def is_added(text_digest: str) -> bool:
    """Whether stock would launch this text without tuning it."""
    return bool(text_digest) and _marker(text_digest).exists()


def stocks_winner(text_digest: str, configs: Sequence[Fields]) -> Fields:
    """The config that stock would launch this text with, or the first if that is not known."""
    noted = _marker(text_digest).read_bytes()
    return next((config for config in configs if label(config).encode() == noted), configs[0])


def note_if_stock_has_tuned(text_digest: str, source: str) -> None:
    """A run without us may have left a winner for this text, and so have tuned it."""
    cache = _create_cache({"autotune_remote_cache": False}, path_of(source), "")
    if os.path.exists(cache.local_cache[1]):
        note_tuned(text_digest)
