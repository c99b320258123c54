"""Triton's own autotuner at the moment that it lacks a winner, which a warm launch never reaches.

Stock asks for each config's time in turn, picks the least and resets ``reset_to_zero``. We answer
all of its questions at the first, so the rest of what it does is unchanged. ``Autotuner.run`` is
not wrapped, so a subclass or a patch that chooses for itself is never second-guessed.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from triton.runtime import _async_compile, autotuner, driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from ..fingerprint import Fields, Source, source_of
from ..support.faults import CatchFaults
from ..support.patching import Patches, find
from ..support.scoping import scoped

Timings = dict[Fields, Any]
"""For each config, what ``do_bench`` gave: the median first, in milliseconds."""


class LeaveToStockError(Exception):
    """The kernel or one of its hooks has raised. Stock's own tuning meets that and shows it."""


def _identity(config: Any) -> Fields:
    values = {**config.all_kwargs(), "num_ctas": config.num_ctas}
    return tuple(sorted((n, repr(v)) for n, v in values.items() if (n, v) != ("num_ctas", 1)))


@dataclass
class _Brief:
    """A length for the driver's benchmark, which holds unless its caller names one."""

    milliseconds: int
    applied: bool = False

    def run(self, benchmark: Any, kernel_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args and not {"warmup", "rep"} & kwargs.keys():
            kwargs.update(warmup=self.milliseconds / 8, rep=self.milliseconds)
            self.applied = True
        with scoped(_brief, None):  # the kernel's hooks may tune other kernels
            return benchmark(kernel_call, *args, **kwargs)


_brief: ContextVar[_Brief | None] = ContextVar("brief", default=None)


@dataclass(frozen=True)
class EagerTuning:
    """A launch that stock is about to tune."""

    autotuner: Any  # a copy, so that another thread's launch cannot change it
    function: Any  # the JITFunction beneath
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with the grid
    configs: dict[Fields, Any]  # those left after pruning
    stock_bench: Callable[..., Any]
    _shortened: list[bool] = field(default_factory=list)  # each timing by the author's do_bench

    @classmethod
    def of(cls, variables: Mapping[str, Any], stock_bench: Any) -> EagerTuning | None:
        """From the variables of stock's benchmark loop. None for a tuning that we leave alone."""
        tuner, args, kwargs = copy.copy(variables["self"]), variables["args"], variables["kwargs"]
        tuner.nargs, function = dict(zip(tuner.arg_names, args, strict=False)), tuner.fn
        while type(function) is Heuristics:
            function = function.fn
        distinct = dict.fromkeys(variables["pruned_configs"])
        configs = {_identity(config): config for config in distinct}
        ordinary = (
            isinstance(function, JITFunction)  # not interpreted, nor under a second autotuner
            and 1 < len(configs) == len(distinct)  # none differ only in a hook
            and getattr(tuner._bench, "__func__", None) is Autotuner._bench
            and not kwargs.get("warmup")
            and _async_compile.active_mode.get() is None
            and driver.active.get_current_target().backend == "cuda"
        )
        return cls(tuner, function, args, kwargs, configs, stock_bench) if ordinary else None

    @functools.cached_property
    def source(self) -> Source:
        return source_of(self.function)

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.autotuner.nargs, **self.kwargs}

    @property
    def _uses_default_benchmark(self) -> bool:
        tuner = self.autotuner
        return tuner._do_bench is None and tuner.do_bench is driver.active.get_benchmarker()

    @property
    def can_be_brief(self) -> bool:
        """Whether the length of a timing is Triton's default, and not the author's choice.

        That includes a ``do_bench`` which only wraps the driver's benchmark, as fla's does. Its
        code says whether it may; its first call shows whether it does.
        """
        if self._uses_default_benchmark:
            return True
        code = getattr(self.autotuner.do_bench, "__code__", None)
        return code is not None and "get_benchmarker" in code.co_names and all(self._shortened)

    def prepare(self, config: Fields) -> Callable[[], Any]:
        """Run a config's hook, which may shape its arguments. Returns the call that compiles it."""
        chosen = self.configs[config]
        if chosen.pre_hook:
            _users(chosen.pre_hook, {**self.arguments, **chosen.all_kwargs()})
        options = {**self.kwargs, **chosen.all_kwargs(), "warmup": True}
        return functools.partial(_users, self.autotuner.fn.run, *self.args, **options)

    def why_unloadable(self, config: Fields) -> Exception | None:
        """The error that launching a config would end in, such as too little shared memory."""
        try:
            if (kernel := self.prepare(config)()) is not None:
                _users(kernel._init_handles)
        except LeaveToStockError as error:
            return error
        return None

    def time(self, config: Fields, milliseconds: int | None) -> Any:
        """Stock's benchmark of one config, with all its hooks; shortened, if given a length."""
        tuner = self.autotuner
        options = {**self.kwargs, "config": self.configs[config]}
        if milliseconds is None or not self.can_be_brief:
            return _users(self.stock_bench, tuner, *self.args, **options)
        brief, tuner = _Brief(milliseconds), copy.copy(tuner)
        given = tuner.do_bench

        def do_bench(*args: Any, **kwargs: Any) -> Any:
            if self._uses_default_benchmark:
                return brief.run(given, *args, **kwargs)
            with scoped(_brief, brief):
                measured = given(*args, **kwargs)
            self._shortened.append(brief.applied)
            return measured

        tuner.do_bench = do_bench
        return _users(self.stock_bench, tuner, *self.args, **options)


def _users(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call what may run the user's code, whose errors are no fault of ours."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise LeaveToStockError(f"{type(error).__name__}: {error}") from error


def _timing_of(config: Any, timings: Timings) -> Any:
    """Infinite for a config that has none, in a form that stock can compare with the others."""
    other = next(iter(timings.values()))
    never = type(other)([math.inf] * 3) if isinstance(other, (list, tuple)) else math.inf
    return timings.get(_identity(config), never)


def _benchmark_loop(tuner: Any) -> Any:
    """The frame of stock's loop over this autotuner's configs, if that is what has called us."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is vars(autotuner) and frame.f_code.co_name == "benchmark":
            return frame if frame.f_locals.get("self") is tuner else None
    return None


def intercept(
    patches: Patches,
    tune: Callable[[EagerTuning], Timings | None],
    revise: Callable[[EagerTuning, Fields | None], Fields | None],
    enabled: Callable[[], bool],
    catch_faults: CatchFaults,
) -> None:
    """Have ``tune`` time each eager tuning, unless it returns None.

    Where Triton's own ``cache_results`` file has a winner, ``revise`` may name another.
    """
    local = threading.local()  # the answers that stock has yet to ask for, in its order
    stock_bench = find("triton.runtime.autotuner:Autotuner._bench", "self")

    def describe(variables: Mapping[str, Any]) -> EagerTuning | None:
        with catch_faults():
            return EagerTuning.of(variables, stock_bench)
        return None

    def bench(original: Any, tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        loop = _benchmark_loop(tuner) if enabled() else None
        owner, answers = vars(local).pop("waiting", (None, []))
        if loop is None:
            answers = [(config, None)]
        elif owner != id(loop) or answers[0][0] is not config:
            configs, timings = loop.f_locals.get("pruned_configs") or [config], None
            if config is configs[0] and (tuning := describe(loop.f_locals)):
                timings = tune(tuning)
            configs = configs if timings or config is configs[0] else [config]
            answers = [(c, timings and _timing_of(c, timings)) for c in configs]
        (_, timing), *rest = answers
        if timing is None:
            timing = original(tuner, *args, config=config, **kwargs)
        if rest:
            local.waiting = id(loop), rest
        return timing

    def check_disk(original: Any, tuner: Any, tuning_key: Any, configs: Any, bench_fn: Any) -> Any:
        hit = original(tuner, tuning_key, configs, bench_fn)
        if hit and enabled() and (tuning := describe(inspect.getclosurevars(bench_fn).nonlocals)):
            stocks = _identity(tuner.cache[tuning_key])
            if winner := revise(tuning, stocks if stocks in tuning.configs else None):
                tuner.cache[tuning_key] = tuning.configs[winner]
        return hit

    def get_benchmarker(original: Any, *args: Any) -> Any:
        benchmark, brief = original(*args), _brief.get()
        return functools.partial(brief.run, benchmark) if brief else benchmark

    patches.wrap("triton.backends.nvidia.driver:CudaDriver.get_benchmarker", get_benchmarker)
    patches.wrap_untraced("triton.runtime.autotuner:Autotuner._bench", bench)
    path = "triton.runtime.autotuner:Autotuner.check_disk_cache"
    patches.wrap_untraced(path, check_disk, "self", "tuning_key", "configs", "bench_fn")
