"""``search="background"``: a launch runs one config, and a later one tunes the kernel.

Until then the config is *provisional*. The others are built meanwhile.

Why it is safe: the provisional config is one of the kernel's own, any of which stock might have
picked. The late tuning runs on copies of the tensors. The config changes only at a launch like the
first one, and only when no backward pass could still count on it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import Autotuner

from ...building.background import BackgroundBuilds, Batch
from ...building.compilations import Compilation
from ...building.eager import Binaries, EagerBuilds
from ...context import Context
from ...fingerprint import source_of
from ...mends.autotuner import trials
from ...reporting import advice, progress
from ...support.forking import Lock
from ...support.patching import Patches
from ...values.configs import Fields
from ...values.identities import Source
from .. import gpu_state
from . import callers, copies, watched
from .launch import EagerTuning
from .loops import Loop

PATIENCE = 64  # launches of other problems, after which the first is no longer waited for

Problem = tuple[dict[str, Any], dict[str, Any]]
"""A launch's flags, which say what it does, and its sizes."""


@dataclass(eq=False)
class _Provisional:
    """One key of one autotuner. It holds no tensor."""

    tuner: weakref.ref[Autotuner]
    key: Hashable
    source: Source
    authors_key_is_enough: bool
    problem: Problem
    batch: Batch
    is_wanted: bool = False  # `finish_tuning()` has asked that the next launch settle it
    other_problems: int = 0  # launches since the builds ended
    other_flags: int = 0  # those of them in a row that had other flags too
    backwards: callers.AwaitedBackwards = field(default_factory=callers.AwaitedBackwards)
    lock: Lock = field(default_factory=Lock)

    def is_due(self, problem: Problem) -> bool:
        """A kernel may work in passes that must agree, so it changes at the first of them."""
        if self.backwards or not (self.batch.is_done or self.batch.is_lost):
            return False
        if self.is_wanted or problem == self.problem:
            return True
        self.other_problems += 1
        self.other_flags = 0 if problem[0] == self.problem[0] else self.other_flags + 1
        return self.other_problems > PATIENCE and not 0 < self.other_flags <= PATIENCE


def _problem(loop: Loop) -> Problem:
    flags, sizes = {}, {}
    for name, value in loop.arguments.items():
        if isinstance(value, torch.Tensor):
            sizes[name] = value.shape
        elif type(value) is int and value > 1:
            sizes[name] = value
        elif value is None or isinstance(value, (int, str)):
            flags[name] = value
    return flags, sizes


class Provisionals:
    """The kernels that have yet to be tuned."""

    def __init__(
        self,
        context: Context,
        patches: Patches,
        builds: EagerBuilds,
        describe: Callable[[Loop, bool], EagerTuning | None],
        tune: Callable[[EagerTuning], None],
    ) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("eager")
        self._builds = builds
        self._describe = describe
        self._tune = tune
        self._background = BackgroundBuilds(context)
        self._waiting: dict[_Provisional, None] = {}
        self._lock = Lock()
        watched.attach(patches)
        patches.callback(self._close)

    def may_wait(self, tuning: EagerTuning) -> bool:
        """Whether a first launch may go without a tuning, as far as its arguments tell."""
        tuner = tuning.autotuner
        has_hooks = tuner.user_defined_pre_hook or tuner.user_defined_post_hook  # of any effect
        return (
            self._background.has_workers
            and not has_hooks
            and copies.can_be_copied(tuning.loop)
            and not callers.precedes_a_capture()
        )

    def add(self, tuning: EagerTuning, binaries: Binaries, config: Fields) -> bool:
        """Let ``config`` serve until the others are built. False if they must be built now."""
        missing = self._missing(tuning, binaries)
        if not copies.stays_within_its_arguments(binaries.by_config()[config]):
            return False
        if not all(each.can_leave_this_process() for each in missing):
            return False
        loop = tuning.loop
        this = _Provisional(
            weakref.ref(loop.autotuner),
            loop.key,
            tuning.source,
            tuning.authors_key_is_enough,
            _problem(loop),
            self._start(tuning, missing),
        )
        this.backwards.note_launch()
        with self._lock:
            for twin in list(self._waiting):  # from another thread, or before its cache was cleared
                if twin.tuner() is None or (twin.tuner, twin.key) == (this.tuner, this.key):
                    self._remove(twin)
            self._waiting[this] = None
            watched.watch(loop.autotuner, loop.key, functools.partial(self._launching, this))
            self._context.ledger.provisional(this.source.name, 1)
        return True

    def finish(self) -> None:
        """Wait for all builds, and have each kernel's next launch tune it."""
        with self._lock:
            waiting = list(self._waiting)
        for this in waiting:
            self._wait_for(this)
            this.is_wanted = True

    def _missing(self, tuning: EagerTuning, binaries: Binaries) -> list[Compilation]:
        wanted = (self._builds.rehearse(binaries, config) for config in tuning.configs)
        return [each for each in wanted if each is not None]

    def _start(self, tuning: EagerTuning, missing: list[Compilation]) -> Batch:
        function, source = tuning.function, tuning.source
        return self._background.start(missing, lambda: source_of(function) == source)

    def _wait_for(self, this: _Provisional) -> None:
        report = self._context.observer
        left = this.batch.left

        def tick() -> None:
            nonlocal left
            progress.advance(left - (left := this.batch.left))

        with (
            report.working("building", this.source, eager=True),
            report.progress.task(f"building {this.source.name}", left),
        ):
            self._background.wait_for(this.batch, tick)

    def _launching(
        self, this: _Provisional, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """A provisional kernel is about to be launched. Another thread may be tuning it."""
        loop = Loop(tuner, args, kwargs, [], this.key)
        with this.lock:
            is_due = must_wait = False
            with self._catch_faults():
                if this not in self._waiting or kwargs.get("warmup") or not self._context.enabled():
                    return
                if gpu_state.is_capturing():
                    name = this.source.name
                    self._context.ledger.advise(f"captured {name}", advice.captured_untuned(name))
                    return
                must_wait = callers.precedes_a_capture()
                is_due = (must_wait or this.is_due(_problem(loop))) and copies.can_be_copied(loop)
                if not is_due:
                    this.backwards.note_launch()
            if is_due:
                with _disable_current_modes(), torch.no_grad():
                    self._settle(this, loop, must_wait=must_wait or this.is_wanted)
        trials.resume(tuner, args)

    def _settle(self, this: _Provisional, loop: Loop, *, must_wait: bool) -> None:
        """Tune on this launch, unless it needs other binaries than those that were built."""
        trials.resume(loop.autotuner, loop.args)
        loop = replace(loop, configs=loop.autotuner.prune_configs(loop.kwargs))
        tuning = None
        with self._catch_faults():
            try:
                tuning = self._describe(copies.on_copies(loop), this.authors_key_is_enough)
            except torch.OutOfMemoryError:
                return this.backwards.note_launch()
            is_other = this.batch.is_lost or _problem(loop) != this.problem
            if tuning and is_other and not self._has_binaries(this, tuning) and not must_wait:
                return this.backwards.note_launch()
            self._wait_for(this)
        try:
            if tuning:
                with self._background.worker_builds.collecting():
                    self._tune(tuning)
        finally:
            with self._lock:
                self._remove(this)

    def _has_binaries(self, this: _Provisional, tuning: EagerTuning) -> bool:
        """If not, they are started, and this launch's problem becomes the one to wait for."""
        with self._builds.tuning(tuning.function, tuning.prepare) as binaries:
            missing = [each for each in self._missing(tuning, binaries) if each.entry() is None]
        if missing:
            this.problem = _problem(tuning.loop)
            this.batch = self._start(tuning, missing)
            this.other_problems = this.other_flags = 0
        return not missing

    def _remove(self, this: _Provisional) -> None:
        if self._waiting.pop(this, False) is None:
            self._context.ledger.provisional(this.source.name, -1)
            if (tuner := this.tuner()) is not None:
                watched.stop_watching(tuner, this.key)

    def _close(self) -> None:
        """Each kernel keeps its config, because Triton would tune it on the real tensors."""
        self._background.close()
        with self._lock:
            for this in list(self._waiting):
                self._remove(this)
