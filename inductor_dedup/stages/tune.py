"""Tune once: kernels with one tuning key use one winner, in any graph, rank and later run."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from typing import Any

from ..errors import MissingRecordError
from ..fingerprint import Fields
from ..seams import (
    added_tunings,
    autotuner,
    config,
    kernel_text,
    loading,
    pool,
    precompile,
    runtime,
)
from ..seams.loading import Kernel, Loader
from ..seams.patching import Patches
from ..store.records import Record, label
from .context import Context
from .winners import Winners, full_key

log = logging.getLogger(__name__)


class Tune:
    """A winner known before a kernel loads is all that gets compiled; a later one saves tuning."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("tune")
        self._mode = context.settings.records
        self._winners = Winners(context)
        autotuner.intercept_tuning(patches, self._tune)
        context.on_defined.append(self._defined)
        context.around_load.append(self._load)

    def _known_winner(self, kernel: Kernel) -> Fields | None:
        if (key := full_key(kernel.tuning)) is None:
            return None
        among, remote = list(kernel.configs), kernel_text.tunes_remotely(kernel.source)
        if (winner := self._winners.recall(key, among, remote=remote)) or self._mode != "use":
            return winner
        if (winner := autotuner.best_config(kernel).winner) not in among:
            return None
        return self._record_untimed(kernel, winner)  # Inductor has a winner, though we have none

    def _record_untimed(self, kernel: Kernel, winner: Fields) -> Fields | None:
        if (key := full_key(kernel.tuning)) is None:
            return None
        untimed = Record(key, runtime.versions(), winner, {}, {}, "", time.time())
        remote = kernel_text.tunes_remotely(kernel.source)
        return self._winners.offer(untimed, list(kernel.configs), remote=remote)

    def _defined(self, kernel: Kernel) -> None:
        """Tell the compile stage which configs will be needed."""
        if len(kernel.configs) < 2 or kernel.origin is None:
            return
        with self._guard():
            kernel.origin.load_late = True
            if winner := self._known_winner(kernel):
                kernel.wanted = [winner]
            elif self._mode != "use":
                kernel.wanted = [] if self._mode == "pin" else list(kernel.configs)

    def _load(self, kernel: Kernel, load: Loader) -> Any:
        if len(kernel.configs) < 2:
            return load(kernel)
        winner, frozen, captured = None, False, False
        with self._guard():
            frozen, captured = precompile.serves(kernel.source), precompile.is_capturing()
            winner = None if frozen else self._known_winner(kernel)
        if winner is None and self._mode == "pin" and not frozen:
            raise MissingRecordError(self._why_missing(kernel))
        if frozen or captured:  # the text must stay as it is
            if winner:
                self._keep(kernel, winner)
            return load(kernel)
        if winner is None:
            return self._load_all(kernel, load, afresh=self._mode != "use")
        return loading.when_loaded(
            lambda: load(kernel.only(winner)),
            then=lambda _: self._keep(kernel, winner),
            otherwise=lambda error: self._load_despite(kernel, load, winner, error),
        )

    def _keep(self, kernel: Kernel, winner: Fields) -> None:
        """Leave behind what a tuning would have, for artifacts that are loaded without us."""
        with self._context.guard("store")():
            added_tunings.note_tuned(kernel_text.effects_of(kernel.source)[0])
            if self._mode != "skip":
                autotuner.best_config(kernel).write(winner)

    def _load_all(self, kernel: Kernel, load: Loader, *, afresh: bool) -> Any:
        def record_lone_survivor(loaded: Any) -> None:
            # Where one config alone fits, stock tunes nothing, so no record would be made.
            with self._guard():
                left = [autotuner.config_of(each) for each in getattr(loaded, "launchers", ())]
                if len(left) == 1 and left[0] in kernel.configs:
                    self._record_untimed(kernel, left[0])

        whole = kernel.untuned() if afresh else kernel
        if self._winners.redis_has_failed:
            whole = whole.without_redis()
        return loading.when_loaded(lambda: load(whole), then=record_lone_survivor)

    def _load_despite(self, kernel: Kernel, load: Loader, winner: Fields, error: Exception) -> Any:
        """The known winner cannot be loaded. If that is the user's error, the rest show it too."""
        log.debug("the known winner of %s does not fit here", kernel.entry, exc_info=error)
        why = f"its winner, {label(winner)}, cannot be loaded here ({error})"
        if self._mode == "pin":
            raise MissingRecordError(f"records='pin' cannot pin {kernel.entry}: {why}") from error
        afresh = True
        with self._guard():
            self._winners.report_misfit(full_key(kernel.tuning), why)
            afresh = self._mode != "use" or autotuner.best_config(kernel).winner == winner
        whole = dataclasses.replace(kernel, wanted=list(kernel.configs))
        return self._load_all(whole, load, afresh=afresh)

    def _why_missing(self, kernel: Kernel) -> str:
        if kernel.tuning is None:
            why = "it has no tuning key: it is unique, or one of its sizes depends on data"
        elif config.cache_scope() is None:
            why = "force_disable_caches is set"
        else:
            why = (
                f"{self._winners.store.tree.tunings} has no usable record for "
                f"{kernel.tuning['problem']}; run once with records='use' to make it"
            )
        return f"records='pin' cannot pin {kernel.entry}, because {why}"

    def _tune(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        key = None
        with self._guard():
            key, remote = full_key(tuning.key), tuning.remote
            winner = key and self._winners.recall(key, tuning.declared, remote=remote)
            if winner in tuning.configs:
                return tuning.skip(winner)
        if key is None:
            return tuning.benchmark()
        timings = tuning.benchmark_without_modes()
        with self._guard():
            ran = {autotuner.config_of(each): each for each, ms in timings.items() if ms < math.inf}
            record = _record(key, timings, tuning)
            winner = self._winners.offer(record, tuning.declared, remote=remote)
            if winner != record.winner and winner in ran:  # another process was first
                return tuning.adopt(ran[winner])
        return timings


def _record(key: dict[str, Any], timings: dict[Any, float], tuning: autotuner.Tuning) -> Record:
    labels = {launcher: label(autotuner.config_of(launcher)) for launcher in timings}
    return Record(
        key=key,
        versions=runtime.versions(),
        winner=autotuner.config_of(min(timings, key=timings.__getitem__)),
        times_ms={labels[each]: ms if math.isfinite(ms) else None for each, ms in timings.items()},
        binaries={labels[each]: str(each.cache_hash) for each in timings},
        triton_cache=pool.cache_directory(tuning.autotuner.device_props.index),
        created=time.time(),
    )
