"""Tune once: kernels with one tuning key use one winner, in any graph, rank and later run."""

from __future__ import annotations

import logging
import math
import time
from typing import Any

from ..errors import MissingRecordError
from ..fingerprint import Fields
from ..seams import autotuner, config, kernel_text, loading, pool, runtime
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
        # Inductor has a winner on record, though we have none. It is for this device alone.
        if not runtime.is_rank():
            return self._winners.remember(key, winner)
        untimed = Record(key, runtime.versions(), winner, {}, {}, "", time.time())
        return self._winners.offer(untimed, among, remote=remote)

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
        winner = None
        with self._guard():
            winner = self._known_winner(kernel)
        if winner is None and self._mode == "pin":
            raise MissingRecordError(self._why_missing(kernel))
        if winner is None:
            return load(kernel if self._mode == "use" else kernel.untuned())
        if self._mode == "pin" or self._surely_fits(kernel):
            loaded = load(kernel.only(winner))
        else:
            try:
                loaded = loading.resolve(load(kernel.only(winner)))
            except Exception:  # if it is the user's error, loading the whole kernel shows it
                log.debug("the known winner of %s does not fit here", kernel.entry, exc_info=True)
                return load(kernel.untuned())
        with self._context.guard("store")():
            if self._mode != "skip":  # for artifacts that are loaded without us
                autotuner.best_config(kernel).write(winner)
        return loaded

    def _surely_fits(self, kernel: Kernel) -> bool:
        """A winner tuned with other constexprs or another compiler may now be too big."""
        exact = kernel.tuning is not None and kernel.tuning["rule"] == "size"
        return exact and self._context.settings.matching == "strict"

    def _why_missing(self, kernel: Kernel) -> str:
        if kernel.tuning is None:
            why = "it has no tuning key: it is unique, or one of its sizes depends on data"
        elif config.cache_scope() is None:
            why = "force_disable_caches is set"
        else:
            why = (
                f"{self._winners.store.tree.tunings} has no record for {kernel.tuning['problem']}; "
                "run once with records='use' to make it"
            )
        return f"records='pin' cannot pin {kernel.entry}, because {why}"

    def _tune(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        key = None
        with self._guard():
            key, remote = full_key(tuning.key), tuning.remote
            if key and (winner := self._winners.recall(key, tuning.configs, remote=remote)):
                return tuning.skip(winner)
        if key is None:
            return tuning.benchmark()
        timings = tuning.benchmark_without_modes()
        with self._guard():
            ran = {autotuner.config_of(each): each for each, ms in timings.items() if ms < math.inf}
            record = _record(key, timings, tuning)
            winner = self._winners.offer(record, list(ran), remote=remote)
            if winner != record.winner:  # another process was first
                return {ran[winner]: timings[ran[winner]]}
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
