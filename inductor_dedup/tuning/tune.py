"""Gives compiled kernels the winner that is on record for their problem, or records one.

A winner known before a kernel loads is all that gets built. A later one still saves the tuning.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..building import inductor_pool
from ..building.recipes import recipe_of
from ..context import Context
from ..support.patching import Patches
from ..values import text_edits
from ..values.choice import Choice
from ..values.configs import Fields, label
from ..values.inductor_names import config_identity
from ..values.kernel_text import KernelText
from . import added_tunings, first_launch, precompile, redis_client, search
from .best_config import BestConfig, stocks_choice
from .first_launch import FirstLaunch, Launcher
from .winners import Contest, Timing, Winners

if TYPE_CHECKING:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner


log = logging.getLogger(__name__)


class Chooser:
    """The ``tune`` stage: the choose step of the pipeline, and its say at the first launch."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._catch_faults = context.fault_catcher("tune")
        self._catch_store_faults = context.fault_catcher("store")
        self._mode = context.settings.record_mode
        self._never_tunes = context.settings.search == "first"
        self._winners = context.shared(Winners)
        redis_client.find_cache()

    def _contest(self, kernel: KernelText) -> Contest | None:
        remote = text_edits.tunes_remotely(kernel.source)
        return self._winners.contest(kernel.tuning_key, list(kernel.configs), remote)

    def choose(self, kernel: KernelText) -> Choice:
        """What to build and load of a kernel with several configs."""
        captured = False
        with self._catch_faults():
            if precompile.serves(kernel.source):
                return Choice(kernel, ())
            captured = precompile.is_capturing()
            contest = self._contest(kernel)
            winner = contest and self._winners.find(contest, lambda: BestConfig(kernel).winner)
            if winner and captured:  # the text must stay as it is
                self._tell_stock(kernel, winner)
            if winner:
                text = kernel if captured else kernel.only(winner)
                return Choice(text, (winner,), winner, is_narrowed=True)
            if self._never_tunes and not captured and not self._mode.pins:
                return self._guess(kernel, after=None)
            if contest and contest.is_quick and not captured and not self._mode.pins:
                some = search.all_at_once(contest.configs, self._winners.nearest(contest))
                choice = self._without_winner(kernel.only(*some), afresh=not self._mode.reads)
                return replace(choice, is_narrowed=True)
        if self._mode.pins:
            why = self._winners.why_none(kernel.tuning_key)
            error = self._mode.refusal(f"{kernel.entry}, because {why}")
            return Choice(kernel, (), error=error)
        if captured:
            return stocks_choice(kernel, self._catch_faults)
        return self._without_winner(kernel, afresh=not self._mode.reads)

    def choose_again(self, kernel: KernelText, choice: Choice, error: Exception) -> Choice:
        """What was chosen could not be loaded. If that is the user's error, the rest show it."""
        if choice.winner is None and self._never_tunes:
            return self._guess(kernel, after=choice.configs[0])
        if choice.winner is None:
            return self._without_winner(kernel, afresh=not self._mode.reads)
        log.debug("the known winner of %s does not fit here", kernel.entry, exc_info=error)
        why = f"its winner, {label(choice.winner)}, cannot be loaded here ({error})"
        if self._mode.pins:
            raise self._mode.refusal(f"{kernel.entry}: {why}") from error
        afresh = True
        with self._catch_faults():
            self._winners.report_misfit(self._contest(kernel), why)
            afresh = not self._mode.reads or BestConfig(kernel).winner == choice.winner
        if self._never_tunes:
            return self._guess(kernel, after=None)
        return self._without_winner(kernel, afresh=afresh)

    def _guess(self, kernel: KernelText, after: Fields | None) -> Choice:
        """One config, or the one ``after`` another that does not fit. The last shows its error."""
        contest = self._contest(kernel)
        stocks = BestConfig(kernel).winner if self._mode.reads else None
        seeds = [*filter(None, [stocks]), *(self._winners.nearest(contest) if contest else ())]
        guesses = search.cheapest_first(list(kernel.configs), seeds)
        guess = guesses[guesses.index(after) + 1 if after else 0]
        return Choice(kernel.only(guess), (guess,), is_narrowed=guess != guesses[-1])

    def _without_winner(self, kernel: KernelText, *, afresh: bool) -> Choice:
        if afresh:
            kernel = replace(kernel, source=text_edits.without_best_config(kernel.source))
            return Choice(kernel, tuple(kernel.configs))
        if self._winners.redis_has_failed:
            kernel = replace(kernel, source=text_edits.without_redis(kernel.source))
        return stocks_choice(kernel, self._catch_faults)

    def note_loaded(self, kernel: KernelText, choice: Choice, autotuner: CachingAutotuner) -> None:
        """Keep the outcome of a load that leaves nothing to tune."""
        if choice.winner:
            self._tell_stock(kernel, choice.winner)
        elif self._never_tunes:
            return
        with self._catch_faults():
            left = [config_identity(each.config) for each in getattr(autotuner, "launchers", ())]
            if len(left) == 1 and left[0] in kernel.configs and (contest := self._contest(kernel)):
                if not choice.winner:
                    self._winners.record_untimed(contest, left[0])  # the one config that fits
                self._keep_recipe(contest, autotuner, left[0])

    def _keep_recipe(self, contest: Contest, autotuner: CachingAutotuner, winner: Fields) -> None:
        for result in autotuner.compile_results:
            # A static launcher keeps too little of its kernel.
            if config_identity(result.config) == winner and hasattr(result.kernel, "src"):
                make = partial(recipe_of, result.kernel, label(winner), autotuner.filename)
                self._winners.keep_recipe(contest, result.kernel.hash, make)

    def _tell_stock(self, kernel: KernelText, winner: Fields) -> None:
        """Leave behind what a tuning would have, for artifacts that are loaded without us."""
        with self._catch_store_faults():
            added_tunings.note_tuned(text_edits.effects_of(kernel.source)[0], winner)
            if self._mode.tells_stock:
                BestConfig(kernel).write(winner)

    def pick(self, launch: FirstLaunch, benchmark: Callable[[], dict[Launcher, float]]) -> Any:
        """The timings from which stock takes a winner: measured, unless one is known by now."""
        contest = None
        with self._catch_faults():
            key = text_edits.tuning_of(launch.meta)
            remote = text_edits.tunes_remotely(launch.meta)
            contest = key and self._winners.contest(key, launch.declared, remote)
            if contest and (known := self._winners.find(contest)) and known in launch.launchers:
                self._keep_recipe(contest, launch.autotuner, known)
                return launch.skip(known)
        if not contest:
            return benchmark()
        with first_launch.without_torch_modes():
            measured = benchmark()
        with self._catch_faults():
            timings = {
                config_identity(launcher.config): Timing(milliseconds, str(launcher.cache_hash))
                for launcher, milliseconds in measured.items()
            }
            cache = inductor_pool.cache_directory(launch.autotuner.device_props.index)
            winner = self._winners.record(contest, timings, cache)
            self._keep_recipe(contest, launch.autotuner, winner)
            ran = winner in timings and timings[winner].milliseconds < math.inf
            if ran and timings[winner] != min(timings.values(), key=lambda t: t.milliseconds):
                return launch.overrule(winner)  # another process was first
        return measured
