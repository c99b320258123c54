"""Inductor's autotuner at a user kernel's first launch, when it benchmarks the configs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from ..codegen import text_edits
from ..context import Context
from ..fingerprint import Fields
from ..reporting import progress
from ..reporting.observer import Observer
from ..store.records import scalars_of
from ..support.faults import CatchFaults
from ..support.patching import Patches, find
from ..support.scoping import scoped
from . import added_tunings, race

HEURISTICS = "torch._inductor.runtime.triton_heuristics"
AUTOTUNER = f"{HEURISTICS}:CachingAutotuner"
_length: contextvars.ContextVar[int | None] = contextvars.ContextVar("length", default=None)


def config_identity(config: Any) -> Fields:
    """A ``triton.Config`` as Inductor writes it into a kernel's text."""
    return text_edits.config_fields(find(f"{HEURISTICS}:config_to_dict")(config))


@dataclass(frozen=True)
class FirstLaunch:
    """A launch that stock is about to benchmark. Timings are milliseconds by launcher."""

    autotuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    benchmark: Callable[[], dict[Any, float]]  # stock's

    @property
    def meta(self) -> dict[str, Any]:
        return dict(self.autotuner.inductor_meta)

    @property
    def scalars(self) -> dict[str, str]:
        """Those that it is tuned for."""
        return scalars_of((text_edits.tuning_of(self.meta) or {}).get("problem"))

    @property
    def declared(self) -> list[Fields]:
        """All of the kernel's configs."""
        return [text_edits.config_fields(grid["config"]) for grid in self.meta["precomputed_grids"]]

    @property
    def launchers(self) -> dict[Fields, Any]:
        """One for each config that could be built and loaded."""
        return {config_identity(each.config): each for each in self.autotuner.launchers}

    def benchmark_briefly(self) -> dict[Any, float]:
        """As ``benchmark``, but each time that stock asks for comes from one race between them."""

        def measure(launcher: Any, milliseconds: int) -> float:
            with scoped(_length, milliseconds):
                return float(bench(launcher, *self.args, **self.kwargs))

        @functools.cache
        def times() -> dict[Any, float]:
            first = {}
            for launcher in launchers:
                first[launcher] = measure(launcher, race.FIRST_MILLISECONDS)
                progress.advance()
            return race.settle(first, measure)

        bench, launchers = self.autotuner.bench, list(self.autotuner.launchers)
        with mock.patch.object(
            self.autotuner, "bench", lambda launcher, *a, **k: times()[launcher]
        ):
            return self.benchmark()

    def skip(self, winner: Fields) -> dict[Any, float]:
        """Timings that make stock pick ``winner``, with no benchmark."""
        # Benchmarking ends with this, so the first real launch sees the same inputs.
        self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)
        return {self.launchers[winner]: 0.0}

    def overrule(self, winner: Fields) -> dict[Any, float]:
        """Timings that make stock pick a config that has just lost the benchmark."""
        launcher, results = self.launchers[winner], self.autotuner.compile_results
        if getattr(launcher, "_is_static", False):  # from torch 2.13, each loser is unloaded
            next(each for each in results if each.config is launcher.config).make_launcher()
        return {launcher: 0.0}


@contextlib.contextmanager
def without_torch_modes() -> Iterator[None]:
    """A graph first runs under modes of torch's own, which slow each flush of the L2 cache."""
    no_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
    with find("torch:_C.DisableTorchFunction")(), no_dispatch_modes():
        yield


def allow_brief_benchmarks(context: Context, patches: Patches) -> None:
    """The ``timing`` stage. It shortens Inductor's benchmarks of user kernels, and no others."""

    def benchmark_gpu(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (length := _length.get()) is not None and length < race.ROUNDS[-1].milliseconds:
            # Each of Inductor's benchmarkers takes some of these, and ignores the others.
            kwargs.update(rep=length, warmup=1, max_benchmark_duration=length)
            kwargs.update(memory_warmup_iters=10, benchmark_iters=5 * length)
        return original(*args, **kwargs)

    patches.wrap("torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu", benchmark_gpu)


def intercept(
    patches: Patches,
    tune: Callable[[FirstLaunch], dict[Any, float]],
    report: Observer,
    catch_faults: CatchFaults,
) -> None:
    """Have ``tune`` produce the timings of every user kernel. Later launches never come here.

    ``report`` hears of its binaries once such a kernel is loaded, and again once it is tuned.
    """

    def note(autotuner: Any) -> None:
        def binaries() -> list[tuple[Fields, Any, bool]]:
            launched = [config_identity(launcher.config) for launcher in autotuner.launchers]
            built = ((config_identity(r.config), r.kernel) for r in autotuner.compile_results)
            return [(config, kernel, launched == [config]) for config, kernel in built]

        if autotuner.custom_kernel:
            report.note_binaries(autotuner.filename, binaries)

    def make_launchers(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> None:
        original(autotuner, *args, **kwargs)
        note(autotuner)

    def tune_to_one(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> None:
        with (
            report.part("tuning"),
            added_tunings.unseen(autotuner.inductor_meta, args, catch_faults),
        ):
            original(autotuner, *args, **kwargs)
        note(autotuner)

    def benchmark(original: Any, autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch = FirstLaunch(
            autotuner, args, kwargs, functools.partial(original, autotuner, *args, **kwargs)
        )
        return tune(launch) if autotuner.custom_kernel else launch.benchmark()

    find(f"{HEURISTICS}:config_to_dict")
    patches.wrap(f"{AUTOTUNER}._make_launchers", make_launchers, "self")
    patches.wrap(f"{AUTOTUNER}.autotune_to_one_config", tune_to_one, "self")
    patches.wrap(f"{AUTOTUNER}.benchmark_all_configs", benchmark, "self")
