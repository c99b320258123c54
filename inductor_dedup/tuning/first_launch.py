"""Inductor's autotuner at a user kernel's first launch, when it benchmarks the configs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import _disable_current_modes

from ..reporting import progress
from ..reporting.faults import CatchFaults
from ..reporting.observer import Observer
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from ..values import text_edits
from ..values.configs import Fields, config_fields, scalars_of
from ..values.inductor_names import AUTOTUNER, config_identity
from . import added_tunings, gpu_state, timing

if TYPE_CHECKING:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner


_BENCHMARK = "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu"
# The milliseconds for one timing, which Inductor's `bench` has no parameter for.
_length: contextvars.ContextVar[int | None] = contextvars.ContextVar("length", default=None)


class Launcher(Protocol):
    """What Inductor launches one config with."""

    config: Any
    cache_hash: str


@dataclass(frozen=True)
class FirstLaunch:
    """A launch that stock is about to benchmark. Timings are milliseconds by launcher."""

    autotuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    launchers: dict[Fields, Launcher]  # one for each config that could be built and loaded
    benchmark: Callable[[], dict[Launcher, float]]  # stock's
    can_be_brief: bool

    @property
    def meta(self) -> dict[str, Any]:
        return dict(self.autotuner.inductor_meta)

    @property
    def scalars(self) -> dict[str, str]:
        """The scalar arguments that this launch is tuned for."""
        return scalars_of((text_edits.tuning_of(self.meta) or {}).get("problem"))

    @property
    def declared(self) -> list[Fields]:
        """All of the kernel's configs."""
        return [config_fields(grid["config"]) for grid in self.meta["precomputed_grids"]]

    def benchmark_briefly(self) -> dict[Launcher, float]:
        """As ``benchmark``, but each time that stock asks for comes from one race between them."""
        if not self.can_be_brief:
            return self.benchmark()
        bench = type(self.autotuner).bench
        launchers = list(self.autotuner.launchers)

        def measure(launcher: Launcher, milliseconds: int) -> float:
            with scoped(_length, milliseconds):
                return float(bench(self.autotuner, launcher, *self.args, **self.kwargs))

        @functools.cache
        def times() -> dict[Launcher, float]:
            first = {}
            for launcher in launchers:
                first[launcher] = measure(launcher, timing.FIRST_MILLISECONDS)
                progress.advance()
            return timing.settle(first, measure)

        # This hides the class's method, for this autotuner alone.
        self.autotuner.bench = lambda launcher, /, *args, **kwargs: times()[launcher]
        try:
            return self.benchmark()
        finally:
            vars(self.autotuner).pop("bench", None)

    def skip(self, winner: Fields) -> dict[Launcher, float]:
        """Timings that make stock pick ``winner``, with no benchmark."""
        # Benchmarking ends with this, so the first real launch sees the same inputs.
        self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)
        return {self.launchers[winner]: 0.0}

    def overrule(self, winner: Fields) -> dict[Launcher, float]:
        """Timings that make stock pick a config that has just lost the benchmark."""
        launcher = self.launchers[winner]
        if getattr(launcher, "_is_static", False):  # from torch 2.13, each loser is unloaded
            results = self.autotuner.compile_results
            next(each for each in results if each.config is launcher.config).make_launcher()
        return {launcher: 0.0}


@contextlib.contextmanager
def without_torch_modes() -> Iterator[None]:
    """A graph first runs under modes of torch's own, which slow each flush of the L2 cache."""
    with DisableTorchFunction(), _disable_current_modes():
        yield


def _benchmark_gpu(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Shortens the benchmarks that ``benchmark_briefly`` asks for, and no others."""
    if (length := _length.get()) is not None and length < timing.ROUNDS[-1].milliseconds:
        # Each of Inductor's benchmarkers takes some of these, and ignores the others.
        kwargs.update(rep=length, warmup=1, max_benchmark_duration=length)
        kwargs.update(memory_warmup_iters=10, benchmark_iters=5 * length)
    return original(*args, **kwargs)


def intercept(
    patches: Patches,
    tune: Callable[[FirstLaunch], dict[Launcher, float]],
    report: Observer,
    catch_faults: CatchFaults,
) -> None:
    """Have ``tune`` produce the timings of every user kernel. Later launches never come here.

    ``report`` hears of its binaries once such a kernel is loaded, and again once it is tuned.
    """

    can_be_brief = False
    with catch_faults():
        patches.wrap(_BENCHMARK, _benchmark_gpu)
        can_be_brief = True

    def launchers_of(autotuner: CachingAutotuner) -> dict[Fields, Launcher]:
        return {config_identity(each.config): each for each in autotuner.launchers}

    def note(autotuner: CachingAutotuner) -> None:
        def binaries() -> list[tuple[Fields, Any, bool]]:
            launched = list(launchers_of(autotuner))
            built = ((config_identity(r.config), r.kernel) for r in autotuner.compile_results)
            return [(config, kernel, launched == [config]) for config, kernel in built]

        if autotuner.custom_kernel:
            report.note_binaries(autotuner.filename, binaries)

    def make_launchers(
        original: Stock, autotuner: CachingAutotuner, /, *args: Any, **kwargs: Any
    ) -> None:
        original(autotuner, *args, **kwargs)
        note(autotuner)

    def tune_to_one(
        original: Stock, autotuner: CachingAutotuner, /, *args: Any, **kwargs: Any
    ) -> None:
        text, written = text_edits.effects_of(autotuner.inductor_meta)
        with report.part("tuning"), contextlib.ExitStack() as afterwards:
            with catch_faults():
                is_added = added_tunings.is_added(text)
                if is_added and gpu_state.is_capturing():
                    launchers = launchers_of(autotuner)
                    winner = added_tunings.stocks_winner(text, list(launchers))
                    autotuner.launchers = [launchers[winner]]
                    note(autotuner)
                    return
                if is_added:
                    afterwards.enter_context(gpu_state.kept(args[index] for index in written))
            original(autotuner, *args, **kwargs)
        if text:
            with catch_faults():
                added_tunings.note_tuned(text, config_identity(autotuner.launchers[0].config))
        note(autotuner)

    def benchmark(
        original: Stock, autotuner: CachingAutotuner, /, *args: Any, **kwargs: Any
    ) -> Any:
        stock = functools.partial(original, autotuner, *args, **kwargs)
        if not autotuner.custom_kernel or gpu_state.is_capturing():
            return stock()
        launchers = launchers_of(autotuner)
        return tune(FirstLaunch(autotuner, args, kwargs, launchers, stock, can_be_brief))

    patches.wrap(f"{AUTOTUNER}._make_launchers", make_launchers, "self")
    patches.wrap(f"{AUTOTUNER}.autotune_to_one_config", tune_to_one, "self")
    patches.wrap(f"{AUTOTUNER}.benchmark_all_configs", benchmark, "self")
