"""What Inductor's workers run for `generated.py`. Each wraps stock's job for one kernel.

A worker imports this file when its first such job arrives, so it imports nothing else.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

_FEW_CONFIGS = 2  # sharing these out would cost what it saves

Load = Callable[[], Any]
"""Gives the kernel's autotuner. Stock's job takes one, and builds each of its configs."""


class _Stop(BaseException):
    """Ends stock's job once it has loaded the kernel, past its handlers."""


def build_or_count(job: Callable[..., Any], load: Load, *rest: Any) -> Any:
    """Stock's result for a kernel with few configs. Otherwise only their number."""

    def load_if_few() -> Any:
        autotuner = load()
        if len(autotuner.configs or ()) > _FEW_CONFIGS:
            raise _Stop(len(autotuner.configs))
        return autotuner

    try:
        return job(load_if_few, *rest)
    except _Stop as stop:
        return stop.args[0]


def build_one(index: int, job: Callable[..., Any], load: Load, *rest: Any) -> None:
    """Leave one config's binary in Triton's cache. The job gives it stock's environment."""

    def load_and_build() -> None:
        autotuner = load()
        autotuner._precompile_config(autotuner.configs[index])
        raise _Stop

    with contextlib.suppress(_Stop):
        job(load_and_build, *rest)
