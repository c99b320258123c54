"""One eager launch that stock is about to tune: how to compile, load and time its configs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from triton.compiler.errors import CompilationError
from triton.errors import TritonError
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import JITFunction

from ...building.eager import is_compiling_asynchronously
from ...fingerprint import source_of
from ...mends.autotuner import trials
from ...support.patching import Stock, find
from ...support.scoping import scoped
from ...values.configs import Fields, eager_identity
from ...values.identities import Source
from .loops import Loop

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


find("triton.compiler.compiler:CompiledKernel._init_handles")
_REFUSE_LAUNCH = find("triton.compiler.compiler:_raise_error")

Timings = dict[Fields, Any]
"""For each config, what ``do_bench`` gave: the median first, in milliseconds."""


class Untimed(list[float]):
    """Stands for the timing of a config that was picked without any."""


class LeaveToStockError(Exception):
    """We have met an error that stock's own tuning will meet again, and show in its own order."""


class UsersError(Exception):
    """Carries an error that might not come again, such as a hook's, past our handling of faults."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@dataclass
class _Brief:
    """A length for the driver's benchmark, which holds unless its caller names one."""

    milliseconds: int
    applied: bool = False

    def run(self, benchmark: Stock, kernel_call: object, /, *args: Any, **kwargs: Any) -> Any:
        if not args and not {"warmup", "rep"} & kwargs.keys():
            kwargs.update(warmup=self.milliseconds / 8, rep=self.milliseconds)
            self.applied = True
        with scoped(_brief, None):  # the kernel's hooks may tune other kernels
            return benchmark(kernel_call, *args, **kwargs)


# The length for the driver's benchmark, which the author's `do_bench` calls in between.
_brief: ContextVar[_Brief | None] = ContextVar("brief", default=None)


def get_benchmarker(original: Stock, *args: Any) -> Any:
    """The driver's benchmark, which is brief if an author's ``do_bench`` asks during a race."""
    benchmark = original(*args)
    brief = _brief.get()
    return functools.partial(brief.run, benchmark) if brief else benchmark


@dataclass(frozen=True)
class EagerTuning:
    """A launch that we tune in stock's place."""

    loop: Loop
    function: JITFunction  # beneath the decorators
    configs: dict[Fields, Config]  # those left after pruning
    authors_key_is_enough: bool  # they passed `cache_results`
    stock_bench: Callable[..., Any]
    _shortened: list[bool] = field(default_factory=list)  # each timing by the author's do_bench

    @classmethod
    def of(cls, loop: Loop, authors_key_is_enough: bool, stock_bench: Stock) -> EagerTuning | None:
        """The tuning that a loop is about to run, or None for one that we leave alone."""
        function = loop.autotuner.fn
        while type(function) is Heuristics:
            function = function.fn
        distinct = dict.fromkeys(loop.configs)
        configs = {eager_identity(config): config for config in distinct}
        ordinary = (
            isinstance(function, JITFunction)  # not interpreted, nor under a second autotuner
            and 1 < len(configs) == len(distinct)  # none differ only in a hook
            and loop.has_tritons_bench
            and not loop.kwargs.get("warmup")
            and not is_compiling_asynchronously()
            and driver.active.get_current_target().backend == "cuda"
        )
        if not ordinary:
            return None
        return cls(loop, function, configs, authors_key_is_enough, stock_bench)

    @functools.cached_property
    def source(self) -> Source:
        return source_of(self.function)

    @property
    def autotuner(self) -> Autotuner:
        return self.loop.autotuner

    @property
    def arguments(self) -> dict[str, Any]:
        return self.loop.arguments

    @functools.cached_property
    def _do_bench(self) -> Any:
        # From a copy, because an autotuner keeps the first benchmark that the driver gives it.
        return copy.copy(self.autotuner).do_bench

    @property
    def _uses_default_benchmark(self) -> bool:
        is_unset = self.autotuner._do_bench is None
        return is_unset and self._do_bench is driver.active.get_benchmarker()

    @property
    def can_be_brief(self) -> bool:
        """Whether the length of a timing is Triton's default, and not the author's choice.

        That includes a ``do_bench`` which only wraps the driver's benchmark, as fla's does. Its
        code says whether it may; its first call shows whether it does.
        """
        if self._uses_default_benchmark:
            return True
        code = getattr(self._do_bench, "__code__", None)
        return code is not None and "get_benchmarker" in code.co_names and all(self._shortened)

    def prepare(self, config: Fields) -> Callable[[], Any]:
        """Run a config's hook, which may shape its arguments. Returns the call that compiles it."""
        chosen = self.configs[config]
        if chosen.pre_hook:
            _extra_call(chosen.pre_hook, {**self.arguments, **chosen.all_kwargs()})
        options = {**self.loop.kwargs, **chosen.all_kwargs(), "warmup": True}
        return functools.partial(_extra_call, self.autotuner.fn.run, *self.loop.args, **options)

    def why_unloadable(self, config: Fields) -> Exception | None:
        """The error that launching a config would end in, such as too little shared memory."""
        compile_it = self.prepare(config)
        try:
            if (kernel := compile_it()) is not None:
                _extra_call(_check_launchable, kernel)
        except LeaveToStockError as error:
            cause = error.__cause__
            assert isinstance(cause, Exception)
            if not isinstance(cause, TritonError):  # stock will not compile or load it again
                raise UsersError(cause) from None
            cause.__traceback__ = None  # whose frames hold the launch's tensors, in a cycle
            return error.with_traceback(None)
        return None

    def time(self, config: Fields, milliseconds: int | None) -> Any:
        """Stock's benchmark of one config, with all its hooks; shortened, if given a length."""
        tuner = trials.private_copy(self.autotuner, self.loop.args)
        if milliseconds is not None and self.can_be_brief:
            tuner.do_bench = functools.partial(self._bench_briefly, _Brief(milliseconds))
        options = {**self.loop.kwargs, "config": self.configs[config]}
        try:
            return self.stock_bench(tuner, *self.loop.args, **options)
        except CompilationError as error:  # nothing keeps a failed compile
            raise LeaveToStockError from error
        except Exception as error:
            raise UsersError(error) from None

    def _bench_briefly(self, brief: _Brief, /, *args: Any, **kwargs: Any) -> Any:
        if self._uses_default_benchmark:
            return brief.run(self._do_bench, *args, **kwargs)
        with scoped(_brief, brief):
            measured = self._do_bench(*args, **kwargs)
        self._shortened.append(brief.applied)
        return measured


def _check_launchable(kernel: CompiledKernel) -> None:
    """Raise what a launch would. Only Triton's first attempt to load reports too many threads."""
    kernel._init_handles()
    if getattr(kernel.run, "func", None) is _REFUSE_LAUNCH:
        kernel.run()


def _extra_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that stock would not. It may run the user's code, whose errors are not ours."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise LeaveToStockError(f"{type(error).__name__}: {error}") from error
