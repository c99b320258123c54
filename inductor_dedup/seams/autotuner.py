"""Inductor's autotuner: its benchmarks, its binaries and its own record of a winner."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..fingerprint import Fields
from . import kernel_text
from .loading import Kernel, path_of
from .patching import Guard, Patches, find

_MODULE = "torch._inductor.runtime.triton_heuristics"
_AUTOTUNER = f"{_MODULE}:CachingAutotuner"


def config_of(holder: Any) -> Fields:
    """The identity of a launcher's or a compile result's config."""
    return _identity(holder.config)


def _identity(config: Any) -> Fields:
    return kernel_text.config_fields(find(f"{_MODULE}:config_to_dict")(config))


def _is_users(autotuner: Any) -> bool:
    return bool(getattr(autotuner, "custom_kernel", False))


class BestConfig:
    """Inductor's ``.best_config`` file for one text. With it, only the winner is compiled.

    Its copy in Redis is left alone: Inductor opens a client for each, and our records are there.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.winner: Fields | None = None
        self._cache = None
        try:
            configs = [ast.literal_eval(text) for text in kernel.configs.values()]
        except ValueError:  # such a value does not fit in Inductor's JSON either
            return
        self._configs = find(f"{_MODULE}:unique_configs")(
            [find(f"{_MODULE}:config_from_dict")(config) for config in configs]
        )
        meta = find("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common")()
        meta = {**meta, "autotune_remote_cache": False}
        look_up = find(f"{_MODULE}:check_autotune_cache")
        left, self._cache, _ = look_up(self._configs, path_of(kernel.source), meta)
        if len(left) == 1:
            self.winner = _identity(left[0])

    def write(self, winner: Fields) -> None:
        """Record ``winner`` as stock would after tuning, so that it also enters cache bundles."""
        if self._cache is not None and winner != self.winner:
            self._cache.save(next(c for c in self._configs if _identity(c) == winner), 0)
            self.winner = winner


def best_config(kernel: Kernel) -> BestConfig:
    """Inductor's record for a kernel that has a choice of configs. It is read once."""
    if kernel.best_config is None:
        kernel.best_config = BestConfig(kernel)
    record: BestConfig = kernel.best_config
    return record


@dataclass(frozen=True)
class Tuning:
    """A user kernel's first launch, at the point where stock benchmarks its configs."""

    autotuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    benchmark: Callable[[], dict[Any, float]]  # stock's: milliseconds by launcher

    @property
    def key(self) -> dict[str, Any] | None:
        return kernel_text.tuning_of(self.autotuner.inductor_meta)

    @property
    def remote(self) -> bool:
        return kernel_text.tunes_remotely(self.autotuner.inductor_meta)

    @property
    def configs(self) -> list[Fields]:
        """Those that could be built and loaded."""
        return [config_of(launcher) for launcher in self.autotuner.launchers]

    @property
    def declared(self) -> list[Fields]:
        """All of the kernel's configs."""
        grids = self.autotuner.inductor_meta["precomputed_grids"]
        return [kernel_text.config_fields(grid["config"]) for grid in grids]

    def adopt(self, launcher: Any) -> dict[Any, float]:
        """Timings that make stock pick a launcher that has just lost the benchmark."""
        if getattr(launcher, "_is_static", False):  # later releases unload each loser at once
            results = self.autotuner.compile_results
            next(each for each in results if each.config is launcher.config).make_launcher()
        return {launcher: 0.0}

    def benchmark_without_modes(self) -> dict[Any, float]:
        """A graph first runs under modes of torch's own, which slow each flush of the L2 cache."""
        no_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
        with find("torch:_C.DisableTorchFunction")(), no_dispatch_modes():
            return self.benchmark()

    def skip(self, winner: Fields) -> dict[Any, float]:
        """Timings that make stock pick ``winner``."""
        # Benchmarking ends with this, so the first real launch sees the same inputs.
        self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)
        return {self.autotuner.launchers[self.configs.index(winner)]: 0.0}


def intercept_tuning(patches: Patches, tune: Callable[[Tuning], dict[Any, float]]) -> None:
    """Have ``tune`` produce the timings of every user kernel. Later launches never come here."""

    def benchmark(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(original, autotuner, *args, **kwargs)
        return tune(Tuning(autotuner, args, kwargs, stock)) if _is_users(autotuner) else stock()

    patches.wrap(f"{_AUTOTUNER}.benchmark_all_configs", benchmark, "self")


@dataclass(eq=False)
class Build:
    """One config of a user kernel, at the point where stock compiles it in this process."""

    autotuner: Any
    cfg: Any
    compile: Callable[[Any], Any]  # stock's, for any of the kernel's configs

    @property
    def config(self) -> Fields:
        return _identity(self.cfg)

    def stock(self) -> Any:
        return self.compile(self.cfg)

    def later(self) -> list[Build]:
        """The configs that stock compiles after this one."""
        configs = self.autotuner.configs or []
        done = next((i for i, cfg in enumerate(configs, 1) if cfg is self.cfg), len(configs))
        return [Build(self.autotuner, cfg, self.compile) for cfg in configs[done:]]


def intercept_compile(patches: Patches, build: Callable[[Build], Any]) -> None:
    """Have ``build`` compile each user kernel's config in this process."""

    def precompile(original: Any, autotuner: Any, cfg: Any, *more: Any, **named: Any) -> Any:
        def stock(cfg: Any) -> Any:
            return original(autotuner, cfg, *more, **named)

        return build(Build(autotuner, cfg, stock)) if _is_users(autotuner) else stock(cfg)

    find(f"{_MODULE}:config_to_dict")
    patches.wrap(f"{_AUTOTUNER}._precompile_config", precompile, "self", "cfg")


def on_binaries(
    patches: Patches, notify: Callable[[str, list[tuple[Fields, Any, bool]]], None], guard: Guard
) -> None:
    """Call ``notify(path, binaries)`` once a user kernel is loaded, and again once it is tuned.

    Each binary is its config, what the compile returned, and whether it is the one launched.
    """

    def then_notify(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(autotuner, *args, **kwargs)
        if _is_users(autotuner):
            with guard():
                launched = [config_of(launcher) for launcher in autotuner.launchers]
                built = [(config_of(each), each.kernel) for each in autotuner.compile_results]
                notify(autotuner.filename, [(c, kernel, launched == [c]) for c, kernel in built])
        return result

    patches.wrap(f"{_AUTOTUNER}._make_launchers", then_notify, "self")
    patches.wrap(f"{_AUTOTUNER}.autotune_to_one_config", then_notify, "self")
