"""What a sample measures about kernels that Triton launches itself, outside Inductor."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import time
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton
from torch._dynamo.eval_frame import skip_code
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from inductor_dedup.building.compilations import WorkerTimes


def _wrap(owner: type, method: str, hook: Callable[..., Any]) -> None:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    for function in (hook, wrapper):  # after a graph break, Dynamo would compile these frames
        skip_code(function.__code__)
    original = getattr(owner, method)
    setattr(owner, method, wrapper)


def _workers_mib() -> float:
    """The memory of the plug-in's workers, with pages that they share counted once."""
    kib = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == os.getpid() and b"worker_process" in (process / "cmdline").read_bytes():
                kib += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return kib / 1024


class EagerTriton:
    """Counts and times eager building and tuning, for the rest of the process.

    Make it after `install()`, so that it sees the plug-in's waiting too. It adds nothing to a
    launch that needs neither.
    """

    def __init__(self, *, keep_tunings: bool = False) -> None:
        self.builds = 0
        self.workers_mib = 0.0
        self.worker_seconds = 0.0
        self.seconds = self.tuning_seconds = 0.0
        self._depth = threading.local()
        self._tunings = {}
        self._keep = keep_tunings
        self._listener = triton.knobs.compilation.listener
        triton.knobs.compilation.listener = self._compiled
        _wrap(JITFunction, "_do_compile", self._timed)
        _wrap(Autotuner, "_bench", self._bench)

    def _compiled(self, *, src: Any, cache_hit: bool, times: Any, **more: Any) -> None:
        if self._listener:
            self._listener(src=src, cache_hit=cache_hit, times=times, **more)
        self.builds += not cache_hit and not src.fn.__module__.startswith("torch._inductor")
        self.worker_seconds += times.total / 1e6 if isinstance(times, WorkerTimes) else 0

    def _timed(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth.value = getattr(self._depth, "value", 0) + 1
        start = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            self._depth.value -= 1
            self.seconds += 0 if self._depth.value else time.perf_counter() - start

    def _bench(self, original: Any, tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        before = self.worker_seconds
        try:
            return self._timed(original, tuner, *args, config=config, **kwargs)
        finally:
            self.tuning_seconds += time.perf_counter() - start
            if self.worker_seconds > before:
                self.workers_mib = max(self.workers_mib, _workers_mib())
            if self._keep:
                tuning = types.SimpleNamespace(args=args, kwargs=kwargs, configs=[])
                self._tunings.setdefault((tuner, len(tuner.cache)), tuning).configs.append(config)

    def audit(self, *, time_every_config: bool) -> Iterator[dict[str, Any]]:
        """Each tuning's winner. The plug-in must be uninstalled, to get Triton's full timings.

        `again` is a second timing of our winner and of the first's best, which favours neither.
        """
        for (tuner, index), tuning in list(self._tunings.items()):
            key, winner = list(tuner.cache.items())[index]
            stock = copy.copy(tuner)
            stock.nargs = dict(zip(tuner.arg_names, tuning.args, strict=False))

            def timed(configs: Any, stock: Any = stock, tuning: Any = tuning) -> dict[Any, float]:
                return {
                    c: stock._bench(*tuning.args, config=c, **tuning.kwargs)[0] for c in configs
                }

            row = {"tuning": f"{tuner.base_fn.__name__} {key}", "winner": str(winner)}
            if time_every_config:
                times = timed(tuning.configs)
                again = timed({winner, best := min(times, key=times.__getitem__)})
                row["times"] = {str(config): ms for config, ms in times.items()}
                row["again"] = {"ours": again[winner], "tritons": again[best]}
            yield row


def build_in_threads(count: int) -> None:
    """Triton's own way to build a tuning's configs side by side, `AsyncCompileMode`."""

    def prune(original: Any, tuner: Any, kwargs: dict[str, Any]) -> Any:
        configs = original(tuner, kwargs)
        with ThreadPoolExecutor(count) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                tuner.fn.run(
                    *tuner.nargs.values(), **{**kwargs, **config.all_kwargs(), "warmup": True}
                )
        return configs

    _wrap(Autotuner, "prune_configs", prune)
