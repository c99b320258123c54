"""Triton's own autotuner at the moment that it lacks a winner, which a warm launch never reaches.

Stock asks for each config's time in turn, picks the least and resets ``reset_to_zero``. We answer
all of its questions at the first, so the rest of what it does is unchanged. ``Autotuner.run`` is
not wrapped, so a subclass or a patch that chooses for itself is never second-guessed.

During a CUDA graph capture we ask nothing of the GPU, so the tuning is stock's.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from triton import knobs
from triton.runtime.autotuner import Autotuner, Config

from ...context import Context
from ...mends.autotuner import stored_winners, trials
from ...support.patching import Patches, Stock, find
from ...values.configs import Fields, eager_identity
from .. import gpu_state
from . import launch, loops
from .launch import EagerTuning, Timings, Untimed
from .loops import Loop

_AUTOTUNER = "triton.runtime.autotuner:Autotuner"

Tune = Callable[[EagerTuning], Timings | None]
"""Times a tuning, or returns None to leave that to stock."""
Revise = Callable[[EagerTuning, Fields | None], Fields | None]
"""Given the winner in Triton's own ``cache_results`` file, may name another."""


class _NothingToStore(BaseException):
    """Leaves Triton's look-up before it writes a mere guess into its ``cache_results`` file."""


def _timing_of(config: Config, timings: Timings) -> Any:
    """Infinite for a config that has none, in a form that stock can compare with the others."""
    other = next(iter(timings.values()))
    never = type(other)([math.inf] * 3) if isinstance(other, (list, tuple)) else math.inf
    return timings.get(eager_identity(config), never)


class AutotunerCalls:
    """The wrappers of Triton's autotuner. They call the mends and our tuning, in order."""

    def __init__(self, context: Context, patches: Patches, tune: Tune, revise: Revise) -> None:
        self._enabled = context.enabled
        self._catch_faults = context.fault_catcher("eager")
        self._tune = tune
        self._revise = revise
        self.stock_bench = find(f"{_AUTOTUNER}._bench", "self")
        self._given_cache_results = weakref.WeakKeyDictionary[Autotuner, bool]()
        loops.check_names()
        get_benchmarker = "triton.backends.nvidia.driver:CudaDriver.get_benchmarker"
        patches.wrap(get_benchmarker, launch.get_benchmarker)
        patches.wrap_untraced(f"{_AUTOTUNER}.__init__", self._init, "self")
        patches.wrap_untraced(f"{_AUTOTUNER}._bench", self._bench)
        parameters = ("self", "tuning_key", "configs", "bench_fn")
        patches.wrap_untraced(f"{_AUTOTUNER}.check_disk_cache", self._check_disk, *parameters)

    def _init(self, original: Stock, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> None:
        original(tuner, *args, **kwargs)
        with self._catch_faults():
            self._given_cache_results[tuner] = bool(kwargs.get("cache_results"))

    def _author_caches(self, tuner: Autotuner) -> bool:
        """Whether ``cache_results`` is the author's choice.

        ``TRITON_CACHE_AUTOTUNING``, which vLLM sets, turns it on for every kernel. Under that
        variable we cannot tell for an autotuner that was made before we were attached.
        """
        given = self._given_cache_results.get(tuner, not knobs.autotuning.cache)
        return bool(tuner.cache_results and given)

    def _describe(self, loop: Loop) -> EagerTuning | None:
        with self._catch_faults():
            return EagerTuning.of(loop, self._author_caches(loop.autotuner), self.stock_bench)
        return None

    def _timings(self, loop: Loop) -> Timings | None:
        """Our answers to all of a loop's questions, or None if stock is to time each config."""
        if gpu_state.is_capturing():
            return None
        if len(loop.configs) == 1 and loop.has_tritons_bench:  # from 3.8, Triton does not ask
            return {eager_identity(loop.configs[0]): [0.0] * 3}
        tuning = self._describe(loop)
        return self._tune(tuning) if tuning else None

    def _bench(self, original: Stock, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        running = loops.running(tuner) if self._enabled() else None
        if running is None:
            return original(tuner, *args, **kwargs)
        loop, notes = running
        if not notes:
            trials.allow_missing_tensors(tuner, loop.arguments)
            notes["timings"] = self._timings(loop)
        if notes["timings"]:
            timing = _timing_of(kwargs["config"], notes["timings"])
        else:
            timing = original(trials.private_copy(tuner, args), *args, **kwargs)
        trials.resume(tuner, loop.args)
        return timing

    def _check_disk(
        self,
        original: Stock,
        tuner: Autotuner,
        tuning_key: Hashable,
        configs: list[Config],
        bench_fn: Callable[[], None],
    ) -> bool:
        if not self._enabled():
            return bool(original(tuner, tuning_key, configs, bench_fn))

        def tune() -> None:
            bench_fn()
            if any(isinstance(timing, Untimed) for timing in tuner.configs_timings.values()):
                raise _NothingToStore

        try:
            hit = stored_winners.check(original, tuner, tuning_key, configs, tune)
        except _NothingToStore:
            return False
        loop = loops.of_function(bench_fn)
        if not hit or loop is None or gpu_state.is_capturing():
            return hit
        trials.allow_missing_tensors(tuner, loop.arguments)
        if tuning := self._describe(loop):
            stocks = eager_identity(tuner.cache[tuning_key])
            if winner := self._revise(tuning, stocks if stocks in tuning.configs else None):
                tuner.cache[tuning_key] = tuning.configs[winner]
        stored_winners.reset_as_tuning_would(tuner, loop.arguments, tuner.cache[tuning_key])
        trials.resume(tuner, loop.args)
        return hit
