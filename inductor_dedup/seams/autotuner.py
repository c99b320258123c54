"""Inductor's autotuner: its benchmarks, its per-config compile and its record of a winner."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..fingerprint import Fields
from . import kernel_text
from .loading import path_of
from .patching import Patches, find
from .sites import config_fields

_MODULE = "torch._inductor.runtime.triton_heuristics"
_BENCHMARK = f"{_MODULE}:CachingAutotuner.benchmark_all_configs"


def _identity(config: Any) -> Fields:
    return config_fields(find(f"{_MODULE}:config_to_dict")(config))


class BestConfig:
    """Inductor's ``.best_config`` record for one text. With it, only the winner is compiled."""

    def __init__(self, source: str, configs: list[dict[str, Any]]) -> None:
        self._configs = find(f"{_MODULE}:unique_configs")(
            [find(f"{_MODULE}:config_from_dict")(config) for config in configs]
        )
        meta = find("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common")()
        left, self._cache, _ = find(f"{_MODULE}:check_autotune_cache")(
            self._configs, path_of(source), meta
        )
        self.winner = _identity(left[0]) if len(left) == 1 else None

    @property
    def writable(self) -> bool:
        """False if the user has turned Inductor's autotune caches off."""
        return self._cache is not None

    def write(self, winner: Fields) -> None:
        """Record ``winner`` as stock would after tuning, so that it also enters cache bundles."""
        self._cache.save(next(c for c in self._configs if _identity(c) == winner), 0)


@dataclass(frozen=True)
class Tuning:
    """A user kernel's first launch, at the point where stock benchmarks its configs."""

    autotuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    benchmark: Callable[[], dict[Any, float]]  # stock's: milliseconds by launcher

    @property
    def key(self) -> str | None:
        """The digest of the tuning key, if one was written into the kernel's text."""
        key: str | None = self.autotuner.inductor_meta.get(kernel_text.TUNING_FIELD)
        return key

    @property
    def path(self) -> str:
        return str(self.autotuner.filename)

    def benchmark_without_modes(self) -> dict[Any, float]:
        """A graph's first run is under torch's own modes, which slow every flush of the L2 cache."""
        no_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
        with find("torch:_C.DisableTorchFunction")(), no_dispatch_modes():
            return self.benchmark()

    def winner(self, timings: dict[Any, float]) -> Fields:
        return _identity(min(timings, key=timings.__getitem__).config)

    def skip(self, winner: Fields) -> dict[Any, float] | None:
        """Timings that make stock pick ``winner``, or None if this kernel could not build it."""
        for launcher in self.autotuner.launchers:
            if _identity(launcher.config) == winner:
                # Benchmarking ends with this, so the first real launch sees the same inputs.
                self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)
                return {launcher: 0.0}
        return None


def intercept_tuning(patches: Patches, tune: Callable[[Tuning], dict[Any, float]]) -> None:
    """Have ``tune`` produce the timings of every user kernel. Later launches never come here."""

    def benchmark(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        def stock() -> Any:
            return original(autotuner, *args, **kwargs)

        if not getattr(autotuner, "custom_kernel", False):
            return stock()
        return tune(Tuning(autotuner, args, kwargs, stock))

    patches.wrap(_BENCHMARK, benchmark, "self")


def intercept_compile(patches: Patches, build: Callable[[Fields, Callable[[], Any]], Any]) -> None:
    """Have ``build(config, stock)`` compile each user kernel's config in this process."""

    def precompile(original: Any, autotuner: Any, cfg: Any, *more: Any, **named: Any) -> Any:
        stock = functools.partial(original, autotuner, cfg, *more, **named)
        return (
            build(_identity(cfg), stock) if getattr(autotuner, "custom_kernel", False) else stock()
        )

    find(f"{_MODULE}:config_to_dict")
    patches.wrap(f"{_MODULE}:CachingAutotuner._precompile_config", precompile, "self", "cfg")
