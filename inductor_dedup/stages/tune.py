"""Tune once: kernels with one tuning key use one winner, in any graph and in any later run."""

from __future__ import annotations

import json
import logging
import math
import time
from typing import Any

from ..errors import MissingRecordError
from ..fingerprint import Fields
from ..memo import Memo
from ..seams import autotuner, config, loading, pool, runtime
from ..seams.loading import Kernel, Loader
from ..seams.patching import Patches
from ..store.records import Record, Store, label
from ..store.tree import Tree
from .context import Context

log = logging.getLogger(__name__)


class Tune:
    """A winner known before a kernel loads is all that gets compiled; a later one saves tuning."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("tune")
        self._mode = context.settings.records
        self._winners: Memo[Fields] = context.memo()
        autotuner.intercept_tuning(patches, self._tune)
        context.on_defined.append(self._defined)
        context.around_load.append(self._load)

    def _store(self) -> Store:
        """Looked up at each use, because hosts move Inductor's cache while running."""
        tree = Tree.in_use(self._context.settings.cache_dir)
        return Store(tree, self._context.faults.skipped_file)

    @staticmethod
    def _full_key(key: dict[str, Any] | None) -> dict[str, Any] | None:
        """The key in a kernel's text, with what is known only where it runs."""
        tag = config.cache_scope()
        if key is None or tag is None:
            return None
        return {**key, "runtime": runtime.gpu_runtime(), "tag": tag}

    def _recall(self, key: dict[str, Any] | None, among: list[Fields]) -> Fields | None:
        if (key := self._full_key(key)) is None:
            return None
        winner = self._winners.get(json.dumps(key))
        if winner is None and self._mode in ("use", "pin"):
            loose = self._context.settings.matching == "loose"
            winner = self._store().winner(key, runtime.versions(), among, loose=loose)
        return winner if winner in among else None

    def _remember(self, key: dict[str, Any] | None, winner: Fields) -> None:
        if (key := self._full_key(key)) and self._winners.get(json.dumps(key)) is None:
            self._winners.put(json.dumps(key), winner)

    def _defined(self, kernel: Kernel) -> None:
        """Tell the compile stage which configs will be needed."""
        if len(kernel.configs) < 2 or kernel.origin is None:
            return
        with self._guard():
            kernel.origin.load_late = True
            if winner := self._recall(kernel.tuning, list(kernel.configs)):
                kernel.wanted = [winner]
            elif self._mode != "use":
                kernel.wanted = [] if self._mode == "pin" else list(kernel.configs)
            elif len(kernel.wanted) == 1:  # Inductor has a winner on record, though we have none
                self._remember(kernel.tuning, kernel.wanted[0])

    def _load(self, kernel: Kernel, load: Loader) -> Any:
        if len(kernel.configs) < 2:
            return load(kernel)
        winner = None
        with self._guard():
            winner = self._recall(kernel.tuning, list(kernel.configs))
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
            if kernel.origin and self._mode != "skip":  # for artifacts that are loaded without us
                kernel.origin.best_config.write(winner)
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
                f"{self._store().tree.tunings} has no record for {kernel.tuning['problem']}; "
                "run once with records='use' to make it"
            )
        return f"records='pin' cannot pin {kernel.entry}, because {why}"

    def _tune(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        key = None
        with self._guard():
            key = tuning.key
            if winner := self._recall(key, tuning.configs):
                return tuning.skip(winner)
        if key is None:
            return tuning.benchmark()
        timings = tuning.benchmark_without_modes()
        with self._guard():
            winner = autotuner.config_of(min(timings, key=timings.__getitem__))
            self._remember(key, winner)
            self._save(key, winner, timings, tuning)
        return timings

    def _save(
        self,
        key: dict[str, Any],
        winner: Fields,
        timings: dict[Any, float],
        tuning: autotuner.Tuning,
    ) -> None:
        if (full_key := self._full_key(key)) is None or self._mode == "skip":
            return
        labels = {launcher: label(autotuner.config_of(launcher)) for launcher in timings}
        record = Record(
            key=full_key,
            versions=runtime.versions(),
            winner=winner,
            times_ms={
                labels[each]: ms if math.isfinite(ms) else None for each, ms in timings.items()
            },
            binaries={labels[each]: str(each.cache_hash) for each in timings},
            triton_cache=pool.cache_directory(tuning.autotuner.device_props.index),
            created=time.time(),
        )
        with self._context.guard("store")():
            self._store().save(record)
