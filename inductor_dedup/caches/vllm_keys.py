"""Extends the keys of vLLM's compile cache and AOT cache, which do not see Inductor's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..support.patching import Patches, Stock, exists

MODULE = "vllm.envs"


def extend_keys(patches: Patches, extra: Callable[[], str | None]) -> None:
    """Have ``extra()``, unless it is None, added to both keys. vLLM must have been imported.

    Why it is safe: it only adds. vLLM makes its keys before tracing, so they cannot depend on
    whether the model has user kernels.
    """

    def compile_factors(original: Stock, *args: Any, **kwargs: Any) -> Any:
        factors = original(*args, **kwargs)
        return factors if (ours := extra()) is None else {**factors, "inductor_dedup": ours}

    def compute_hash(original: Stock, *args: Any, **kwargs: Any) -> Any:
        hashed = original(*args, **kwargs)
        return hashed if (ours := extra()) is None else f"{hashed}-{ours}"

    if exists(earlier := f"{MODULE}:compute_hash"):  # before vLLM 0.12
        patches.wrap(earlier, compute_hash)
    else:
        patches.wrap(f"{MODULE}:compile_factors", compile_factors)
