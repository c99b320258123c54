"""Tune once: kernels with one tuning key use one winner, in whichever graph they are."""

from __future__ import annotations

import logging
from typing import Any

from ..fingerprint import Binary, Fields, digest
from ..memo import Memo
from ..seams import autotuner, config, loading
from ..seams.loading import Kernel, Loader
from ..seams.patching import Patches
from .context import Context

log = logging.getLogger(__name__)


class Tune:
    """A winner known before a kernel loads is all that gets compiled; a later one saves tuning."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._guard = context.guard("tune")
        self._winners: Memo[Fields] = context.memo()
        autotuner.intercept_tuning(patches, self._tune)
        context.on_defined.append(self._defined)
        context.around_load.append(self._load)

    def _recall(self, key: str | None) -> Fields | None:
        return self._winners.get((config.cache_scope(), key))

    def _remember(self, key: str | None, winner: Fields) -> None:
        scope = config.cache_scope()
        if key is not None and scope is not None and self._recall(key) is None:
            self._winners.put((scope, key), winner)

    def _winner_to_record(self, kernel: Kernel) -> Binary | None:
        """The known winner of a kernel for which Inductor would otherwise compile every config."""
        record = kernel.best_config
        if kernel.tuning is None or record is None or record.winner or not record.writable:
            return None
        winner = self._recall(digest(kernel.tuning))
        return next((binary for binary in kernel.configs if binary.config == winner), None)

    def _defined(self, kernel: Kernel) -> None:
        with self._guard():
            if kernel.tuning and kernel.best_config and kernel.best_config.winner:
                self._remember(digest(kernel.tuning), kernel.best_config.winner)
            if winner := self._winner_to_record(kernel):
                kernel.wanted, kernel.load_late = [winner], True

    def _load(self, kernel: Kernel, load: Loader) -> Any:
        with self._guard():
            if winner := self._winner_to_record(kernel):
                kernel.wanted = list(kernel.configs)
                if self._fits(kernel, winner, load):
                    kernel.best_config.write(winner.config)
                    kernel.wanted = [winner]
        return load(kernel)

    def _fits(self, kernel: Kernel, winner: Binary, load: Loader) -> bool:
        """Under the ``key`` rule the winner was tuned with other constexprs, and may be too big."""
        if kernel.tuning is None or kernel.tuning.rule != "key":
            return True
        try:
            loading.resolve(load(kernel.only(winner)))
        except Exception:  # if it is the user's error, loading the whole kernel shows it
            log.debug("the known winner of %s cannot be used here", kernel.entry, exc_info=True)
            return False
        return True

    def _tune(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        with self._guard():
            if (winner := self._recall(tuning.key)) and (timings := tuning.skip(winner)):
                return timings
        timings = tuning.benchmark_without_modes() if tuning.key else tuning.benchmark()
        with self._guard():
            self._remember(tuning.key, tuning.winner(timings))
        return timings
