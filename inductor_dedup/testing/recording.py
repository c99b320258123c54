"""Observes what torch and Triton really do, without asking the plug-in."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..support.patching import Patches, Stock, find

if TYPE_CHECKING:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import Config
    from triton.compiler import ASTSource
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction


_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
_EAGER = "triton.runtime.autotuner:Autotuner"
_TUNING_BLOCK = re.compile(
    r'\Ar?"""\nCompile-time auto-tuning block.*?"""\n', re.DOTALL
)  # a docstring

Timing = Callable[[str, dict[str, Any]], float]
"""Milliseconds for a kernel's name and one of its configs."""


@dataclass(frozen=True)
class Cubin:
    """A binary that Triton built. A hit in its disk cache is not one."""

    kernel: str
    in_worker: bool


@dataclass(frozen=True)
class Launch:
    """A user kernel's name with one of its configs."""

    kernel: str
    config: dict[str, Any]
    eager: bool = False  # by Triton itself, outside Inductor


@dataclass
class Recording:
    """What happened inside one ``record()`` block."""

    execute: bool = True
    modules: list[str] = field(default_factory=list)  # generated code, one for each graph
    analyses: int = 0
    benchmarks: list[Launch] = field(default_factory=list)  # each config once for a tuning
    timings: list[Launch] = field(default_factory=list)  # with the repeats of a close race
    launches: list[Launch] = field(default_factory=list)  # replays of CUDA graphs are not seen
    cubins: list[Cubin] = field(default_factory=list)  # filled in when the block ends

    @property
    def definitions(self) -> list[int]:
        """The number of user-kernel definitions in each module that has any."""
        bodies = (_TUNING_BLOCK.sub("", module) for module in self.modules)
        return [n for body in bodies if (n := body.count("custom_kernel=True"))]

    _timing: Timing | None = field(default=None, repr=False)
    _timed: dict[Any, Any] = field(default_factory=dict, repr=False)

    def _note_timing(self, launch: Launch, tuning: Any, holder: Any, measured: Any) -> Any:
        self.timings.append(launch)
        if (key := (tuning, id(holder))) not in self._timed:
            self._timed[key] = holder  # so that its id stays its own
            self.benchmarks.append(launch)
        return self._timing(launch.kernel, launch.config) if self._timing else measured

    def built(self, kernel: str) -> int:
        """The number of cubins built for the kernel of that name."""
        return sum(cubin.kernel == kernel for cubin in self.cubins)


active: list[Recording] = []


@functools.cache
def _cubin_log() -> Path:
    """A file, so that compile workers can report too."""
    handle, path = tempfile.mkstemp(prefix="inductor-dedup-cubins-")
    os.close(handle)
    atexit.register(Path(path).unlink, missing_ok=True)
    return Path(path)


@functools.cache
def _log_cubins_to(log: Path) -> None:
    compilation = find("triton:knobs.compilation")
    previous = compilation.listener

    def listener(*, src: ASTSource, cache_hit: bool, **more: Any) -> None:
        if previous:
            previous(src=src, cache_hit=cache_hit, **more)
        if not cache_hit:
            with log.open("a") as file:
                elsewhere = type(more["times"]).__name__ == "WorkerTimes"  # one of the plug-in's
                print(src.name, 0 if elsewhere else os.getpid(), file=file)

    compilation.listener = listener


def _in_worker(
    log: Path, prepare: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if prepare:
        prepare()
    _log_cubins_to(log)
    return job(*args, **kwargs)


def watch_cubins(prepare_worker: Callable[[], None] | None) -> None:
    """From now on, note each cubin built here or in a worker."""

    def submit(original: Stock, pool: Any, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _in_worker, _cubin_log(), prepare_worker, *args, **kwargs)

    _log_cubins_to(_cubin_log())
    Patches().wrap("torch._inductor.compile_worker.subproc_pool:SubprocPool.submit", submit)


def _launch(function: JITFunction, config: Config, *, eager: bool = False) -> Launch:
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return Launch(function.__name__, {**config.kwargs, **options}, eager)


def watch_eager_benchmarks() -> None:
    """From now on, note each config that Triton itself times. It must be beneath the plug-in."""

    def bench(
        original: Stock, autotuner: CachingAutotuner, /, *args: Any, config: Config, **kwargs: Any
    ) -> Any:
        measured = original(autotuner, *args, config=config, **kwargs)
        launch = _launch(autotuner.base_fn, config, eager=True)
        provisional = getattr(autotuner.cache, "listeners", ())
        tuning = (id(autotuner.cache), len(autotuner.cache) - len(provisional))  # those that ended
        for seen in active if measured != [math.inf] * 3 else ():  # or it could not run
            time = seen._note_timing(launch, tuning, config, measured)
            measured = time if time is measured else [time] * 3
        return measured

    Patches().wrap_untraced(f"{_EAGER}._bench", bench)


@contextlib.contextmanager
def record(
    *, timing: Timing | None = None, execute: bool = True, launches: bool = True
) -> Iterator[Recording]:
    """Count the work done for user kernels inside the block.

    Args:
        timing: replaces each benchmark's result, to choose the winner.
        execute: False makes the stand-in skip launches, where only counts matter.
        launches: False leaves launches unobserved, so that they cost what they always do.
    """
    seen = Recording(execute, _timing=timing)
    patches = Patches()

    def analyse(original: Stock, *args: Any, **kwargs: Any) -> Any:
        seen.analyses += 1
        return original(*args, **kwargs)

    def bench(
        original: Stock, autotuner: CachingAutotuner, launcher: Any, *args: Any, **kwargs: Any
    ) -> Any:
        measured = original(autotuner, launcher, *args, **kwargs)
        if not autotuner.custom_kernel:
            return measured
        return seen._note_timing(_launch(autotuner.fn, launcher.config), None, launcher, measured)

    def run(original: Stock, autotuner: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        result = original(autotuner, *args, **kwargs)
        if autotuner.custom_kernel:
            seen.launches.append(_launch(autotuner.fn, autotuner.launchers[0].config))
        return result

    def run_eagerly(original: Stock, autotuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        result = original(autotuner, *args, **kwargs)
        seen.launches.append(_launch(autotuner.base_fn, autotuner.best_config, eager=True))
        return result

    patches.wrap("torch._higher_order_ops.triton_kernel_wrap:generate_ttir", analyse)
    patches.wrap(f"{_AUTOTUNER}.bench", bench)
    if launches:
        patches.wrap(f"{_AUTOTUNER}.run", run)
        patches.wrap_untraced(f"{_EAGER}.run", run_eagerly)
    lowering = find("torch._inductor.graph:GraphLowering")
    patches.callback(
        functools.partial(setattr, lowering, "save_output_code", lowering.save_output_code)
    )
    lowering.save_output_code = seen.modules.append
    start = len(_cubin_log().read_text())
    active.append(seen)
    try:
        yield seen
    finally:
        active.pop()
        patches.close()
        lines = map(str.split, _cubin_log().read_text()[start:].splitlines())
        seen.cubins = [Cubin(name, int(pid) != os.getpid()) for name, pid in lines]
