"""Gives launches outside Inductor records, parallel builds and brief timing."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from triton import knobs
from triton.runtime import driver

from ...building.eager import Binaries, EagerBuilds
from ...building.recipes import recipe_of
from ...context import Context
from ...errors import MissingRecordError
from ...fingerprint.launches import eager_tuning_key
from ...mends import autotuner as autotuner_mends
from ...mends.autotuner import trials
from ...reporting import progress
from ...store import triton_cache
from ...support import inductor_config, machine
from ...support.memo import Memo
from ...support.patching import Patches
from ...values.configs import Fields, label
from ...values.identities import Source
from .. import gpu_state, redis_client, search, timing
from ..winners import Contest, Timing, Winners
from . import copies
from .calls import AutotunerCalls
from .launch import EagerTuning, LeaveToStockError, Timings, Untimed, UsersError
from .provisional import Provisionals

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


Outcome = tuple[Fields | None, Timings]  # a winner, if we name one


def _median(measured: Any) -> float:
    return float(measured[0] if isinstance(measured, (list, tuple)) else measured)


def _favouring(winner: Fields, timings: Timings) -> Timings:
    """The timings without any rival that stock would pick over ``winner``."""
    if min(timings, key=timings.__getitem__) == winner:
        return timings
    own = timings.get(winner)
    return {c: t for c, t in timings.items() if c == winner or _median(t) > _median(own)}


class EagerTuner:
    """The ``eager`` stage: choose, build and time, for one launch that has no winner in memory."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._settings = context.settings
        self._mode = context.settings.record_mode
        self._report = context.observer
        self._winners = context.shared(Winners)
        self._builds = EagerBuilds(context, patches, self._note_untuned)
        # By source: the tunings that chose its winners. They only say where a recipe belongs.
        self._chosen: Memo[dict[str, tuple[Contest, Fields]]] = context.memo()
        if inductor_config.tunes_remotely():
            redis_client.find_cache()
        autotuner_mends.attach(context, patches)
        stock_bench = AutotunerCalls(context, patches, self.tune, self.revise).stock_bench
        self._provisionals = None
        if self._settings.search == "background" and "compile" not in self._settings.disable:
            describe = partial(EagerTuning.of, stock_bench=stock_bench)
            self._provisionals = Provisionals(
                context, patches, self._builds, describe, self._tune_late
            )

    def finish(self) -> None:
        """Wait for the builds in the background, so that each kernel's next launch tunes it."""
        if self._provisionals:
            self._provisionals.finish()

    def tune(self, tuning: EagerTuning) -> Timings | None:
        """Stock is about to benchmark. Returns timings that make it pick our winner."""

        def timings(contest: Contest | None, binaries: Binaries) -> Outcome:
            if known := self._on_record(tuning, contest, binaries):
                return known
            self._check_pinning(tuning, contest)
            guess = self._guess(tuning, contest, binaries)
            return guess or self._benchmark(tuning, contest, binaries)

        outcome = self._attempt(tuning, timings)
        winner, found = outcome or (None, {})
        if winner is None:
            return None
        return _favouring(winner, {c: found[c] for c in tuning.configs if c in found})

    def _on_record(
        self, tuning: EagerTuning, contest: Contest | None, binaries: Binaries
    ) -> Outcome | None:
        winner = contest and self._winners.find(contest)
        if not (contest and winner and self._loads(tuning, contest, binaries, winner)):
            return None
        self._context.ledger.avoid("configs", len(tuning.configs) - 1)
        times = {winner: 0.0, **self._winners.recorded_times(contest)}
        return winner, {config: [ms] * 3 for config, ms in times.items()}

    def _guess(
        self, tuning: EagerTuning, contest: Contest | None, binaries: Binaries
    ) -> Outcome | None:
        """One config that fits, untimed. None if the kernel is to be tuned now."""
        later = self._provisionals
        if not (later.may_wait(tuning) if later else self._settings.search == "first"):
            return None
        seeds = self._winners.nearest(contest) if contest else []
        guesses = search.cheapest_first(list(tuning.configs), seeds)
        guess = next((c for c in guesses if self._why_unfit(tuning, binaries, c) is None), None)
        if guess is None or (later and not later.add(tuning, binaries, guess)):
            return None
        if not later:
            self._context.ledger.avoid("configs", len(guesses) - guesses.index(guess) - 1)
        return guess, {guess: Untimed([0.0] * 3)}

    def _tune_late(self, tuning: EagerTuning) -> None:
        """Tune a provisional kernel, on copies of a launch's tensors, and give it the winner."""

        def timings(contest: Contest | None, binaries: Binaries) -> Outcome:
            try:
                if known := self._on_record(tuning, contest, binaries):
                    return known
                for config in tuning.configs:  # another config may do what the first does not
                    self._why_unfit(tuning, binaries, config)
                if not all(map(copies.stays_within_its_arguments, binaries.compiled.values())):
                    return None, {}
                return self._benchmark(tuning, contest, binaries)
            except LeaveToStockError as error:  # stock has no tuning left to meet it in
                assert isinstance(error.__cause__, Exception)
                raise UsersError(error.__cause__) from None

        trials.allow_missing_tensors(tuning.autotuner, tuning.arguments)
        winner, found = self._attempt(tuning, timings) or (None, {})
        if winner is not None:
            tuning.autotuner.cache[tuning.loop.key] = tuning.configs[winner]
            tuning.autotuner.configs_timings = {tuning.configs[c]: t for c, t in found.items()}

    def revise(self, tuning: EagerTuning, stocks: Fields | None) -> Fields | None:
        """Stock has a winner in its own cache, and will not benchmark. Returns ours instead."""

        def winner(contest: Contest | None, binaries: Binaries) -> tuple[Fields | None, Timings]:
            if contest is None:
                self._check_pinning(tuning, contest)
                return None, {}
            hasty = self._winners.has_only_quick(contest)  # then that is where stock's came from
            if known := self._winners.find(contest, lambda: None if hasty else stocks):
                fits = known == stocks or self._loads(tuning, contest, binaries, known)
                return known if fits else None, {}
            self._check_pinning(tuning, contest)
            never_tunes = self._mode.pins or self._settings.search == "first"
            if never_tunes or (self._mode.reads and not hasty):
                return None, {}
            with gpu_state.kept(tuning.arguments.values()):
                return self._benchmark(tuning, contest, binaries)

        outcome = self._attempt(tuning, winner)
        return outcome[0] if outcome else None

    def _attempt(
        self, tuning: EagerTuning, step: Callable[[Contest | None, Binaries], Outcome]
    ) -> Outcome | None:
        """What ``step`` returns, or None to leave the launch to stock."""
        for_the_user: Exception | None = None
        with self._context.faults.catching("eager"):
            try:
                with (
                    self._report.working("building", tuning.source, eager=True),
                    self._builds.tuning(tuning.function, tuning.prepare) as binaries,
                ):
                    outcome = step(contest := self._contest(tuning), binaries)
                    is_guess = any(isinstance(each, Untimed) for each in outcome[1].values())
                    self._note_winner(
                        tuning.source, None if is_guess else contest, binaries, outcome[0]
                    )
                return outcome
            except LeaveToStockError:
                pass
            except MissingRecordError as error:
                for_the_user = error
            except UsersError as carrier:
                for_the_user = carrier.error
        if for_the_user is not None:
            raise for_the_user
        return None

    def _note_winner(
        self, source: Source, contest: Contest | None, binaries: Binaries, winner: Fields | None
    ) -> None:
        self._report.note_tuned(source, binaries.by_config(), winner)
        if contest and winner:
            chosen = self._chosen.get(source) or {}
            self._chosen.put(source, {**chosen, label(winner): (contest, winner)})
            if kernel := binaries.by_config().get(winner):
                self._winners.keep_recipe(
                    contest, kernel.hash, partial(recipe_of, kernel, label(winner))
                )

    def _note_untuned(self, source: Source, kernel: CompiledKernel) -> None:
        """Triton may be compiling a winner for other arguments than it was tuned with."""
        self._report.note_untuned(source, kernel)
        names = kernel.src.fn.arg_names
        constants = kernel.src.constants.items()
        values = {**kernel.metadata._asdict(), **{names[path[0]]: v for path, v in constants}}
        for name, (contest, winner) in (self._chosen.get(source) or {}).items():
            if all(repr(values.get(option)) == text for option, text in winner):
                self._winners.keep_recipe(contest, kernel.hash, partial(recipe_of, kernel, name))

    def _contest(self, tuning: EagerTuning) -> Contest | None:
        if "tune" in self._settings.disable:
            return None
        key = eager_tuning_key(
            "key" if tuning.authors_key_is_enough else self._settings.tuning,
            tuning.source,
            {identity: config.all_kwargs() for identity, config in tuning.configs.items()},
            machine.gpu_kind(driver.active.get_current_device()),
            {parameter.name: parameter.is_constexpr for parameter in tuning.function.params},
            tuning.autotuner.keys,
            tuning.arguments,
        )
        return self._winners.contest(key.to_dict() if key else None, list(tuning.configs))

    def _check_pinning(self, tuning: EagerTuning, contest: Contest | None) -> None:
        if self._mode.pins:
            why = self._winners.why_none(contest.key if contest else None)
            kernel = tuning.function.__name__
            refusal = self._mode.refusal(f"{kernel}, an eager launch, because {why}")
            if self._mode.pins_eager:
                raise refusal
            self._context.faults.warn_once("pin", str(refusal))

    def _loads(
        self, tuning: EagerTuning, contest: Contest, binaries: Binaries, winner: Fields
    ) -> bool:
        """Build a known winner, which other constexprs or an edit may have made too big."""
        if error := self._why_unfit(tuning, binaries, winner):
            self._winners.report_misfit(
                contest, f"its winner, {label(winner)}, cannot be loaded here ({error})"
            )
        return error is None

    def _why_unfit(
        self, tuning: EagerTuning, binaries: Binaries, config: Fields
    ) -> Exception | None:
        """Build one config. Returns the error that launching it would end in."""
        with self._report.progress.task(f"building {tuning.source.name}", 1):
            list(self._builds.as_built(binaries, [config]))
            return tuning.why_unloadable(config)

    def _benchmark(
        self, tuning: EagerTuning, contest: Contest | None, binaries: Binaries
    ) -> tuple[Fields, Timings]:
        """Time each config as its binary arrives, and record the winner."""
        configs = list(tuning.configs)
        timings: Timings = {}
        brief = "timing" in self._context.active and tuning.can_be_brief
        quick = search.budget(configs) < len(configs) and self._settings.search == "quick"
        seeds = self._winners.nearest(contest) if quick and contest else []

        def measure(config: Fields, milliseconds: int | None) -> float:
            with self._report.working("tuning", tuning.source, eager=True):
                timings[config] = tuning.time(config, milliseconds)
            return _median(timings[config])

        times: dict[Fields, float] = {}
        keyed = {n: v for n, v in tuning.arguments.items() if n in tuning.autotuner.keys}
        keyed = {name: value for name, value in keyed.items() if isinstance(value, (int, float))}
        self._report.note_tuning(tuning.source, keyed, eager=True)
        total = search.budget(configs) if quick else len(configs)
        with self._report.progress.task(f"tuning {tuning.source.name}", total):
            while (
                batch := search.next_batch(configs, times, seeds)
                if quick
                else configs[len(times) :]
            ):
                arrivals = self._builds.as_built(binaries, batch)
                # A full benchmark runs in stock's order, on a machine that is no longer building.
                for config in arrivals if brief else sorted(arrivals, key=configs.index):
                    times[config] = measure(config, timing.FIRST_MILLISECONDS if brief else None)
                    progress.advance()
        self._context.ledger.avoid("configs", len(configs) - len(times))
        times = {config: times[config] for config in configs if config in times}
        brief = brief and tuning.can_be_brief
        times = timing.settle(times, measure) if brief else times
        winner = min(times, key=times.__getitem__ if brief else timings.__getitem__)
        if contest and times[winner] < math.inf:
            folders = {c: triton_cache.folder_name(binaries.hashes[c]) for c in times}
            results = {c: Timing(times[c], folders[c]) for c in (winner, *times)}
            first = self._winners.record(contest, results, knobs.cache.dir)
            if first not in times and self._loads(tuning, contest, binaries, first):
                return first, {first: [0.0] * 3}  # another process's quick search has tried it
            winner = first if times.get(first, math.inf) < math.inf else winner
        return winner, timings
