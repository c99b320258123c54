"""Builds the binaries of kernels that are launched outside Inductor.

A launch is first *rehearsed*, up to the point where Triton would compile, to learn what it needs.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from triton import knobs
from triton.runtime._async_compile import active_mode

from ..context import Context
from ..fingerprint import source_of
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from ..values.configs import Fields
from ..values.identities import Source
from .builder import Builder
from .compilations import Compilation, WorkerBuilds
from .launchers import Launchers

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


_PARAMETERS = ("self", "key", "signature", "device", "constexprs", "options", "attrs", "warmup")

Prepare = Callable[[Fields], Callable[[], Any]]
"""Given a config, returns a call that has Triton compile it, launch nothing, and return it."""


def is_compiling_asynchronously() -> bool:
    """Whether the program builds kernels in its own threads, under ``triton.AsyncCompileMode``.

    A compile then returns a future, which waits for the build if any attribute is asked of it.
    """
    return active_mode.get() is not None


class _Failure(NamedTuple):
    """A compile that raised when we ran it ahead of stock."""

    error: Exception
    kernel: Any  # what Triton had put in its memory by then, if a later hook raised; or None


@dataclass
class Binaries:
    """The binaries that one eager tuning has asked for, which its record and the report name."""

    function: Any  # the JITFunction
    prepare: Prepare
    hashes: dict[Fields, str] = field(default_factory=dict)
    compiled: dict[str, Any] = field(default_factory=dict)  # Triton's kernel objects, by hash
    rehearsed: list[Compilation] | None = None  # set only during a rehearsal
    is_ahead: bool = False  # true while we compile before stock asks
    failures: dict[str, _Failure] = field(default_factory=dict)  # by Triton's key in memory

    def by_config(self) -> dict[Fields, Any]:
        """Triton's kernel object for each config that has been compiled."""
        hashes = self.hashes.items()
        return {config: self.compiled[name] for config, name in hashes if name in self.compiled}


# The tuning that a compile belongs to. Triton's `run` lies between the two.
_tuning: contextvars.ContextVar[Binaries | None] = contextvars.ContextVar("tuning", default=None)


class EagerBuilds:
    """The build step for eager launches. ``note_untuned`` hears of binaries outside a tuning."""

    def __init__(
        self, context: Context, patches: Patches, note_untuned: Callable[[Source, Any], None]
    ) -> None:
        self._enabled = context.enabled
        self._catch_faults = context.fault_catcher("eager")
        self._on = "compile" not in context.settings.disable
        self._note_untuned = note_untuned
        self._report = context.observer
        self._builder = context.shared(Builder)
        self._launchers = context.shared(Launchers)
        self._worker_builds = context.shared(WorkerBuilds)
        patches.callback(self._worker_builds.workers.close)
        path = "triton.runtime.jit:JITFunction._do_compile"
        patches.wrap_untraced(path, self._do_compile, *_PARAMETERS)

    @property
    def _has_workers(self) -> bool:
        return self._on and self._worker_builds.workers.limit > 0

    @contextlib.contextmanager
    def tuning(self, function: JITFunction, prepare: Prepare) -> Iterator[Binaries]:
        """Around a tuning, whose binaries it collects."""
        binaries = Binaries(function, prepare)
        with scoped(_tuning, binaries), self._worker_builds.collecting():
            yield binaries

    def as_built(self, binaries: Binaries, configs: list[Fields]) -> Iterator[Fields]:
        """Each config, as soon as stock can load its binary, or will find that it cannot."""
        wanted = {config: self.rehearse(binaries, config) for config in configs}
        yield from (config for config in configs if wanted[config] is None or not self._on)
        needed = {c: each for c, each in wanted.items() if each is not None and self._on}
        builds = self._worker_builds.builds(needed.values())
        if not builds:
            return

        def configs_of(compilation: Compilation) -> list[Fields]:
            return [config for config, each in needed.items() if each.key == compilation.key]

        def compile_here(compilation: Compilation) -> tuple[None, Any]:
            binaries.is_ahead = True
            with contextlib.suppress(Exception):  # stock meets it later, and shows it or drops it
                binaries.prepare(configs_of(compilation)[0])()
            binaries.is_ahead = False
            return None, compilation.entry()

        launcher = None
        if self._has_workers:
            signature = next(iter(needed.values())).source.signature
            launcher = self._launchers.start(signature, knobs.cache.dir)
        if launcher and len(builds) > 1:
            finished = self._builder.as_finished(list(builds))
        else:
            here = {b: functools.partial(compile_here, each) for b, each in builds.items()}
            finished = self._builder.each_here(here)
        for build in finished:
            if launcher:
                launcher.join()
            yield from configs_of(builds[build])

    def rehearse(self, binaries: Binaries, config: Fields) -> Compilation | None:
        """What Triton would compile for a config. None if it has the binary in memory."""
        call = binaries.prepare(config)
        rehearsed: list[Compilation] = []
        binaries.rehearsed = rehearsed
        try:
            kernel = call()
        finally:
            binaries.rehearsed = None
        binaries.hashes[config] = rehearsed[0].hash if rehearsed else kernel.hash
        if not rehearsed:
            binaries.compiled[kernel.hash] = kernel
        return rehearsed[0] if rehearsed else None

    def _do_compile(self, original: Stock, function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        call = {**dict(zip(_PARAMETERS[1:], args, strict=False)), **kwargs}
        binaries = _tuning.get()
        if binaries is None or binaries.function is not function:
            stock = functools.partial(original, function, *args, **kwargs)
            if is_compiling_asynchronously() or not self._enabled():
                return stock()
            return self._compile_untuned(function, stock, call)
        if binaries.rehearsed is not None:
            source = function.ASTSource(
                function, call["signature"], call["constexprs"], call["attrs"]
            )
            target = function.device_caches[call["device"]][2]
            binaries.rehearsed.append(Compilation.of(source, target, vars(call["options"])))
            return None
        return self._compile_tuned(original, binaries, call)

    def _compile_tuned(self, original: Stock, binaries: Binaries, call: dict[str, Any]) -> Any:
        """Stock's compile. An error that comes ahead of stock's own call is kept for that call.

        Compiling again would not bring it back: Triton keeps a kernel before it runs its hooks.
        """
        key = call["key"]
        in_memory = binaries.function.device_caches[call["device"]][0]
        try:
            if failure := binaries.failures.pop(key, None):
                if failure.kernel is not None:
                    in_memory[key] = failure.kernel
                raise failure.error
            # Triton's hooks are told of a launch, as in stock, even where we only compile.
            kernel = original(binaries.function, *{**call, "warmup": False}.values())
        except Exception as error:
            if binaries.is_ahead:
                binaries.failures[key] = _Failure(error, in_memory.pop(key, None))
            raise
        if kernel is not None:
            binaries.compiled[kernel.hash] = kernel
        return kernel

    def _compile_untuned(
        self, function: JITFunction, stock: Callable[[], Any], call: dict[str, Any]
    ) -> Any:
        launcher = source = None
        with contextlib.ExitStack() as stack:
            with self._catch_faults():
                source = source_of(function)
                stack.enter_context(self._report.working("building", source, eager=True))
                stack.enter_context(self._report.progress.task(f"building {source.name}", 1))
                if self._has_workers and not call["warmup"]:
                    launcher = self._launchers.start(call["signature"], knobs.cache.dir)
            kernel = stock()
            with self._catch_faults():
                if launcher:
                    launcher.join()
                if source and hasattr(kernel, "metadata_group"):  # or a hook has vetoed it
                    self._note_untuned(source, kernel)
        return kernel
