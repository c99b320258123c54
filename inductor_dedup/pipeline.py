"""The path of a user kernel through Inductor: define, choose, build, load, and its first launch.

Inductor calls the three public methods at three moments. Choosing and building happen at both of
the first two: at the definition to start early, and at the load to be up to date.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from .building import loading
from .codegen import wrapper_calls
from .codegen.define import Definer
from .mends import compiler_options, fx_workers, reset_arguments
from .support.patching import Patches
from .tracing import naming
from .tuning import added_tunings, first_launch
from .tuning.best_config import stocks_choice
from .values.choice import Choice
from .values.identities import Source
from .values.inductor_names import path_of
from .values.kernel_text import KernelText
from .wiring import Wiring


class Pipeline:
    """The ``define`` stage. The ``tune`` and ``compile`` stages take their steps if they are on."""

    def __init__(self, context: Wiring, patches: Patches) -> None:
        self._context = context
        self._stages = context.attached
        self._ledger = context.ledger
        self._observer = context.observer
        self._catch_faults = catch_faults = context.fault_catcher("define")
        self._definer = Definer(context, self._usable_name, added_tunings.note_if_stock_has_tuned)
        wrapper_calls.intercept(patches, self.define, context.enabled, catch_faults)
        loading.intercept(patches, self._definer.recognise, self.load, self._observer.part)
        first_launch.intercept(patches, self.tune, self._observer, catch_faults)
        reset_arguments.ignore_grid_sizes(patches)
        fx_workers.keep_kernels_here(patches, context.enabled, catch_faults)

    def define(self, call: wrapper_calls.DefineCall) -> Any:
        """Inductor is writing a call site, and needs a definition for it to refer to."""
        with self._ledger.timing("define"), ExitStack() as mends:
            if "text_hook" in self._context.active:
                with self._catch_faults():
                    has_options = compiler_options.move_into_configs(call.site.arguments)
                    mends.enter_context(compiler_options.defining(has_options))
            if self._stages.names:
                mends.enter_context(self._stages.names.defining(call.site.arguments))
            if self._stages.scalars:
                mends.enter_context(self._stages.scalars(call.site))
            with self._catch_faults():
                reset_arguments.restore_declaration(call.site)
            return self._definer.define(call, self._emitting)

    def _usable_name(self, name: str) -> str:
        return self._stages.names.usable_name(name) if self._stages.names else name

    def _emitting(self, kernel: KernelText | None) -> AbstractContextManager[None]:
        """Start on a new kernel's binaries. Stock may have to leave it alone until it loads."""
        if kernel is None:
            return loading.emitting(hold_back=False)
        choice = self._choose(kernel)
        builds = self._stages.compile
        started = builds is not None and builds.start(kernel, choice)
        return loading.emitting(hold_back=started or self._is_tuned(kernel))

    def load(self, kernel: KernelText, stock: loading.Loader) -> Any:
        """A generated module, new or from a cache, is being imported and needs the kernel."""
        source = kernel.fingerprint()
        with self._context.faults.catching("report"):
            source = naming.source_behind(kernel)
        building = functools.partial(self._observer.working, "building", source)
        with building():
            choice = self._choose(kernel)
            if kernel.target and choice.is_narrowed:
                self._ledger.avoid("configs", len(kernel.configs) - len(choice.configs))
            with self._observer.progress.task(f"building {kernel.entry}", len(choice.configs)):
                loaded = self._build_and_load(kernel, source, choice, stock)
        loading.while_waiting(loaded, building)
        return loaded

    def tune(self, launch: first_launch.FirstLaunch) -> dict[Any, float]:
        """The kernel is launched for the first time, and still has several configs."""

        path = launch.autotuner.filename

        def benchmark() -> dict[Any, float]:
            with self._observer.tuning(path, launch.scalars, len(launch.launchers)):
                brief = "timing" in self._context.active and self._context.enabled()
                return launch.benchmark_briefly() if brief else launch.benchmark()

        return self._stages.tune.pick(launch, benchmark) if self._stages.tune else benchmark()

    def _is_tuned(self, kernel: KernelText) -> bool:
        return self._stages.tune is not None and len(kernel.configs) > 1

    def _choose(self, kernel: KernelText) -> Choice:
        if self._stages.tune and self._is_tuned(kernel):
            return self._stages.tune.choose(kernel)
        return stocks_choice(kernel, self._catch_faults)

    def _build_and_load(
        self, kernel: KernelText, source: Source, choice: Choice, stock: loading.Loader
    ) -> Any:
        chooser = self._stages.tune
        builds = self._stages.compile
        if choice.error:
            raise choice.error

        def load() -> Any:
            with self._catch_faults():
                self._observer.expect(path_of(choice.text.source), source)
            with builds.building(kernel, choice) if builds else nullcontext(False) as in_process:
                return stock(choice.text, in_process)

        def with_every_config(error: Exception) -> Any:
            assert chooser is not None
            again = chooser.choose_again(kernel, choice, error)
            return self._build_and_load(kernel, source, again, stock)

        if chooser is None or not self._is_tuned(kernel):
            return load()
        return loading.when_loaded(
            load,
            then=lambda loaded: chooser.note_loaded(kernel, choice, loaded),
            otherwise=with_every_config if choice.is_narrowed else None,
        )
