"""Builds the binaries of compiled kernels: one job for each config, submitted at the definition.

While Inductor's workers are starting, this process compiles, and hands over the rest when it can.
With one compile thread there are none, and ours serve instead if ``workers`` is given.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from threading import Thread
from typing import TYPE_CHECKING, Any

from ..context import Context
from ..mends import ptxas_version
from ..reporting import progress
from ..support import machine
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from ..values.choice import Choice
from ..values.configs import Fields
from ..values.identities import digest
from ..values.inductor_names import AUTOTUNER, config_identity
from ..values.kernel_text import BuildTarget, KernelText
from . import inductor_pool as pool
from .builder import Build, Builder, Compile, binaries_are_cached
from .compilations import Compilation, WorkerBuilds
from .generated import share_out_configs
from .launchers import Launchers, prepare_triton

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import Config


# Each carries a decision of ours through Inductor's autotuner, to where it compiles a config.
_loading_here: contextvars.ContextVar[Choice | None] = contextvars.ContextVar("here", default=None)
_rehearsing = contextvars.ContextVar("rehearsing", default=False)


class _Rehearsed(BaseException):
    """Carries the arguments of ``triton.compile`` out through Inductor's handlers."""


def _compile_unless_rehearsing(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
    if _rehearsing.get():
        raise _Rehearsed(Compilation.of(*args, **kwargs))
    return original(*args, **kwargs)


def _build(choice: Choice, config: Fields) -> Build:
    kernel = choice.text
    alone = len(choice.configs) == 1
    assert kernel.target is not None
    name = digest((digest(replace(kernel.target.binary, config=config)), machine.versions()))[:32]
    cache = pool.cache_directory(kernel.target.device)
    return Build(name, cache, lambda: pool.submit(kernel.only(config), cache, keep=alone))


class CompiledBuilds:
    """The ``compile`` stage: the build step of the pipeline."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._enabled = context.enabled
        self._catch_faults = context.fault_catcher("compile")
        self._builder = context.shared(Builder)
        self._launchers = context.shared(Launchers)
        self._worker_builds = context.shared(WorkerBuilds)
        self._workers_given = isinstance(context.settings.workers, int)
        patches.callback(self._worker_builds.workers.close)
        if self._workers_given:
            patches.wrap("triton:compile", _compile_unless_rehearsing)
        ptxas_version.attach(context, patches)
        share_out_configs(context, patches)
        patches.wrap(f"{AUTOTUNER}._precompile_config", self._compile_config, "self", "cfg")

    def start_workers(self, tracer: InstructionTranslator | None) -> None:
        """Dynamo has met a user kernel, so the workers can start while it traces on."""
        with self._catch_faults():
            if pool.will_compile(tracer) and pool.usable():
                pool.start()
                prepare_triton()

    def start(self, kernel: KernelText, choice: Choice) -> bool:
        """Start on a kernel that has just been defined. False if there are no workers."""
        with self._catch_faults():
            if kernel.target and (pool.usable() or self._uses_our_workers()):
                self._launcher(kernel.target)
                self._builder.queue(kernel.source.strip(), self._builds(choice))
                if not pool.usable() or pool.ready():
                    self._builder.start_queued()
                return True
        return False

    @contextlib.contextmanager
    def building(self, kernel: KernelText, choice: Choice) -> Iterator[bool]:
        """Around stock's load. Gives True if that must compile in this process."""
        here = False
        with self._catch_faults():
            self._builder.unqueue(kernel.source.strip())
            if kernel.target and (pool.ready() if pool.usable() else self._uses_our_workers()):
                self._builder.wait_for(self._builds(choice))
                self._launcher(kernel.target).join()
            elif kernel.target:  # or its graph was cached, and brings its binaries along
                here = binaries_are_cached()
        with scoped(_loading_here, choice if here else None), self._worker_builds.collecting():
            yield here

    def _uses_our_workers(self) -> bool:
        return self._workers_given and self._worker_builds.workers.limit > 0

    def _builds(self, choice: Choice) -> list[Build]:
        if pool.usable() or not choice.configs:
            return [_build(choice, config) for config in choice.configs]
        compilations = []
        # An error here is the user's, or a config that is dropped: stock meets it again.
        with scoped(_rehearsing, True), contextlib.suppress(Exception):
            autotuner = pool.load_uncompiled(choice.text)
            for config in autotuner.configs or ():
                try:
                    autotuner._precompile_config(config)
                except _Rehearsed as rehearsed:
                    compilations.append(rehearsed.args[0])
        return list(self._worker_builds.builds(compilations))

    def _launcher(self, target: BuildTarget) -> Thread:
        return self._launchers.start(target.signature, pool.cache_directory(target.device))

    def _compile_config(
        self, original: Stock, autotuner: CachingAutotuner, cfg: Config, *a: Any, **k: Any
    ) -> Any:
        def stock(cfg: Config) -> Any:
            with ptxas_version.as_workers_hash(self._enabled()):
                return original(autotuner, cfg, *a, **k)

        choice = _loading_here.get()
        builds = {}
        if choice is not None and autotuner.custom_kernel:
            with self._catch_faults():
                builds = self._builds_from(cfg, autotuner.configs or [], choice, stock)
        if not builds:
            return stock(cfg)
        first = next(iter(builds))
        compiled = self._builder.build_here(first, builds.pop(first), later=builds)
        progress.advance()
        return compiled

    def _builds_from(
        self, cfg: Config, cfgs: list[Any], choice: Choice, stock: Callable[[Any], Any]
    ) -> dict[Build, Compile]:
        """The builds of ``cfg`` and the configs after it; none if workers have taken them over."""

        def compile_here(cfg: Config, cache: str) -> tuple[Any, Any]:
            compiled = stock(cfg)
            entry = None
            with self._catch_faults():
                entry = pool.entry_of(compiled, cache)
            return compiled, entry

        left = cfgs[next((i for i, each in enumerate(cfgs) if each is cfg), len(cfgs)) :] or [cfg]
        # A kernel without configs is compiled with a default one.
        configs = [
            c if (c := config_identity(each)) in choice.text.configs else () for each in left
        ]
        builds = [_build(choice, config) for config in configs]
        if len(choice.configs) > 1 and pool.usable() and pool.ready():
            self._builder.queue(choice.text.source, builds[1:])
            self._builder.wait_for(builds[:1])
            return {}
        pairs = zip(builds, left, strict=True)
        return {build: functools.partial(compile_here, each, build.cache) for build, each in pairs}
