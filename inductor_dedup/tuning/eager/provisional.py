"""``search="background"``: a launch runs one config, and a later one tunes the kernel.

Until then the config is *provisional*. The others are built meanwhile.

Why it is safe: the provisional config is one of the kernel's own, any of which stock might have
picked. The late tuning runs on copies of the tensors. The config changes only at a launch like the
first one, and only when no backward pass could still count on it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton import knobs
from triton.runtime.autotuner import Autotuner, Config

from ...building.background import BackgroundBuilds, Batch
from ...building.compilations import Compilation
from ...building.eager import Binaries, EagerBuilds
from ...context import Context
from ...fingerprint import source_of
from ...mends.autotuner import trials
from ...reporting import advice, progress
from ...store import triton_cache
from ...support.forking import Lock
from ...support.patching import Patches
from ...values.configs import Fields
from ...values.identities import Source
from .. import gpu_state
from . import callers, copies, watched
from .launch import EagerTuning, LeaveToStockError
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
    guess: Config
    configs: list[Config]  # that the first launch's pruning left, which are all that may win
    problem: Problem
    batch: Batch
    cache: str  # Triton's, when the builds began
    asked_for: set[str]  # the hashes of those builds. One that is still missing has failed
    pause: int = 0  # launches to pass over, after the GPU has run out of memory
    is_wanted: bool = False  # `finish_tuning()` has asked that the next launch settle it
    other_problems: int = 0  # launches since the builds ended
    other_flags: int = 0  # those of them in a row that had other flags too
    backwards: callers.AwaitedBackwards = field(default_factory=callers.AwaitedBackwards)
    lock: Lock = field(default_factory=Lock)

    def is_due(self, problem: Problem) -> bool:
        """A kernel may work in passes that must agree, so it changes at the first of them."""
        if self.backwards or not (self.batch.is_done or self.batch.is_lost):
            return False
        if self.pause:
            self.pause -= 1
            return False
        if problem == self.problem or (self.is_wanted and problem[0] == self.problem[0]):
            return True
        self.other_problems += 1
        self.other_flags = 0 if problem[0] == self.problem[0] else self.other_flags + 1
        return self.other_problems > PATIENCE and not 0 < self.other_flags <= PATIENCE


def _problem(loop: Loop) -> Problem:
    flags: dict[str, Any] = {}
    sizes = {}
    for name, value in loop.arguments.items():
        if isinstance(value, torch.Tensor):
            sizes[name] = value.shape
            flags[name] = value.numel() > 0
        elif type(value) is int and value > 1:
            sizes[name] = value
        elif value is None or isinstance(value, (int, str)):
            flags[name] = value
    return flags, sizes


def _prunes_to(loop: Loop, configs: list[Config]) -> bool:
    """Triton would not prune for this launch at all, so an error in that is nobody's concern."""
    trials.resume(loop.autotuner, loop.args)
    with contextlib.suppress(Exception):
        return list(loop.autotuner.prune_configs(loop.kwargs)) == configs
    return False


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
            and not callers.hides_its_backward()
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
            tuning.configs[config],
            list(loop.configs),
            _problem(loop),
            self._start(tuning, missing),
            knobs.cache.dir,
            {each.hash for each in missing},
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
                if tuner.cache[this.key] is not this.guess:  # the program has put its own there
                    return self._remove(this)
                if gpu_state.is_capturing():
                    name = this.source.name
                    self._context.ledger.advise(f"captured {name}", advice.captured_untuned(name))
                    return
                must_wait = callers.precedes_a_capture()
                is_due = must_wait or this.is_due(_problem(loop))
                is_due = is_due and copies.can_be_copied(loop) and not callers.hides_its_backward()
            try:
                if is_due:
                    with _disable_current_modes(), torch.no_grad():
                        self._settle(this, loop, must_wait=must_wait or this.is_wanted)
            except torch.OutOfMemoryError:
                this.pause = PATIENCE
            if this in self._waiting:
                with self._catch_faults():
                    this.backwards.note_launch()
        trials.resume(tuner, args)

    def _settle(self, this: _Provisional, loop: Loop, *, must_wait: bool) -> None:
        """Tune on this launch, unless it needs other configs or binaries than the first."""
        if not _prunes_to(loop, this.configs):
            return
        copied = copies.on_copies(replace(loop, configs=this.configs))
        tuning = None
        with self._catch_faults():
            described = self._describe(copied, this.authors_key_is_enough)
            if described is None or not (self._has_binaries(this, described) or must_wait):
                return
            self._wait_for(this)
            tuning = described
        is_over = True
        try:
            if tuning:
                with self._background.worker_builds.collecting():
                    self._tune(tuning)
        except torch.OutOfMemoryError:
            is_over = False
            raise
        finally:
            if is_over:
                self._remove(this)

    def _has_binaries(self, this: _Provisional, tuning: EagerTuning) -> bool:
        """If not, they are started, and this launch's problem becomes the one to wait for."""
        if this.batch.is_lost:
            this.asked_for.clear()
        if this.cache != knobs.cache.dir:  # Inductor moves it at its first compile
            for name in map(triton_cache.folder_name, this.asked_for):
                with contextlib.suppress(OSError):
                    triton_cache.copy_entry(Path(this.cache, name), Path(knobs.cache.dir))
            this.cache = knobs.cache.dir
        try:
            with self._builds.tuning(tuning.function, tuning.prepare) as binaries:
                wanted = self._missing(tuning, binaries)
        except LeaveToStockError:  # the user's, which the tuning shows
            return True
        missing = [c for c in wanted if c.hash not in this.asked_for and c.entry() is None]
        if missing:
            this.problem = _problem(tuning.loop)
            this.batch = self._start(tuning, missing)
            this.asked_for.update(each.hash for each in missing)
            this.other_problems = this.other_flags = 0
        return not missing

    def _remove(self, this: _Provisional) -> None:
        with self._lock:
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
                name = this.source.name
                self._context.ledger.advise(f"untuned {name}", advice.left_untuned(name))
