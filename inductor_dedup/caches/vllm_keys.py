"""Extends the keys of vLLM's compile cache and AOT cache, which do not see Inductor's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..support.patching import Patches, exists

_MODULE = "vllm.envs"


def is_imported() -> bool:
    return _MODULE in sys.modules


def extend_keys(patches: Patches, extra: Callable[[], str | None]) -> None:
    """Add ``extra()``, unless it is None, to the environment's share of both keys.

    Why it is safe: it only adds. vLLM makes its keys before tracing, so they cannot depend on
    whether the model has user kernels.
    """

    def compile_factors(original: Any, *args: Any, **kwargs: Any) -> Any:
        factors = original(*args, **kwargs)
        return factors if (ours := extra()) is None else {**factors, "inductor_dedup": ours}

    def compute_hash(original: Any, *args: Any, **kwargs: Any) -> Any:
        hashed = original(*args, **kwargs)
        return hashed if (ours := extra()) is None else f"{hashed}-{ours}"

    if exists(earlier := f"{_MODULE}:compute_hash"):  # before vLLM 0.12
        patches.wrap(earlier, compute_hash)
    else:
        patches.wrap(f"{_MODULE}:compile_factors", compile_factors)
