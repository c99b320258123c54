"""Extends the keys of vLLM's compile cache and AOT cache, which do not see Inductor's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..support.patching import Patches, exists

MODULE = "vllm.envs"

_extras: list[Callable[[], str | None]] = []  # one, while our cache keys are attached


def is_imported() -> bool:
    """Always true: ``extend_keys`` may be called before vLLM is imported, so nobody need ask."""
    return True


def extend_keys(patches: Patches, extra: Callable[[], str | None]) -> None:
    """Have ``extra()``, unless it is None, added to both keys, whenever vLLM is imported."""
    _extras.append(extra)
    patches.callback(_extras.remove, extra)


def attach(patches: Patches, before_each_key: Callable[[], None]) -> None:
    """Wrap what makes the environment's share of both keys. vLLM must have been imported.

    Why it is safe: it only adds. vLLM makes its keys before tracing, so they cannot depend on
    whether the model has user kernels.
    """

    def extra() -> str | None:
        before_each_key()
        return _extras[-1]() if _extras else None

    def compile_factors(original: Any, *args: Any, **kwargs: Any) -> Any:
        factors = original(*args, **kwargs)
        return factors if (ours := extra()) is None else {**factors, "inductor_dedup": ours}

    def compute_hash(original: Any, *args: Any, **kwargs: Any) -> Any:
        hashed = original(*args, **kwargs)
        return hashed if (ours := extra()) is None else f"{hashed}-{ours}"

    if exists(earlier := f"{MODULE}:compute_hash"):  # before vLLM 0.12
        patches.wrap(earlier, compute_hash)
    else:
        patches.wrap(f"{MODULE}:compile_factors", compile_factors)
