"""Feeds the report with times, binaries and tunings, and sends it to torch's logs.

Under ``run`` this is imported with torch, so it imports neither Triton nor the compiler.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..context import Context
from ..store.tree import Tree
from ..support.memo import Memo
from ..support.patching import Patches, find_function
from ..support.scoping import scoped
from . import advice, jobs
from .progress import Progress
from .reports import BinaryReport, Report

if TYPE_CHECKING:
    from ..building.eager import Binaries
    from ..codegen.kernel_text import KernelText
    from ..fingerprint import Fields, Source

log = logging.getLogger(__name__)

_compiling = contextvars.ContextVar("compiling", default=False)
_span_makers: list[Callable[[str], Any]] = []  # Dynamo's, once it has been imported


def span(name: str) -> Any:
    """A ``with`` block that Perfetto and tlparse draw, from torch's compile trace."""
    return _span_makers[-1](f"inductor_dedup: {name}") if _span_makers else contextlib.nullcontext()


def attach_spans(context: Context, patches: Patches) -> None:
    """Have ``span`` draw. The trace is Dynamo's, so a program without Dynamo has none."""
    _span_makers.append(find_function("torch._dynamo.utils:chromium_event_timed"))
    patches.callback(_span_makers.pop)


class Observer:
    """Says which row of the report a loaded kernel belongs to. Its memo serves nothing else."""

    def __init__(self, context: Context, report: Callable[[], Report]) -> None:
        self._ledger, self._catch_faults = context.ledger, context.fault_catcher("report")
        self._sources: Memo[Source] = context.memo()  # by the path that a kernel is loaded from
        self._report, self._published = report, self._ledger.changes
        self._settings, self._enabled = context.settings, context.enabled
        self.progress = Progress(enabled=context.settings.progress)
        self._trace: Callable[..., None] | None = None
        with self._catch_faults():
            self._trace = find_function("torch._logging:trace_structured")

    @contextlib.contextmanager
    def part(self, part: str, kernel: tuple[Source, bool] | None = None) -> Iterator[None]:
        """Around one part of the cold start. Under ``run``, the report is saved after each."""
        try:
            with self._ledger.part(part, kernel) if self._enabled() else contextlib.nullcontext():
                yield
        finally:
            if jobs.FOLDER_VARIABLE in os.environ and not self._ledger.cold_start.is_running:
                with self._catch_faults():
                    jobs.save(self._report())

    @contextlib.contextmanager
    def working(self, part: str, source: Source, *, eager: bool = False) -> Iterator[None]:
        """Around the ``building`` or ``tuning`` of a user kernel."""
        with (
            self.part(f"eager_{part}" if eager else part, (source, eager)),
            self._ledger.timing("tune" if part == "tuning" else "compile"),
            span(f"{part} {source.name}"),
        ):
            yield

    def expect(self, kernel: KernelText) -> None:
        """Stock is about to load this text."""
        from ..codegen.kernel_text import path_of  # loaded by now, since `kernel` is from there

        with self._catch_faults():
            self._sources.put(path_of(kernel.source), kernel.fingerprint())

    @contextlib.contextmanager
    def tuning(self, path: str, scalars: dict[str, Any], configs: int) -> Iterator[None]:
        """Around a benchmark of the kernel that was loaded from ``path``."""
        with contextlib.ExitStack() as stack:
            if source := self._sources.get(path):
                self.note_tuning(source, scalars, eager=False)
                stack.enter_context(self.working("tuning", source))
                stack.enter_context(self.progress.task(f"tuning {source.name}", configs))
            yield

    def note_tuning(self, source: Source, scalars: dict[str, Any], *, eager: bool) -> None:
        """A kernel is being tuned for these values."""
        problems = self._ledger.tuned(source, scalars, eager=eager)
        with self._catch_faults():
            text = advice.retuning(source.name, problems, eager=eager)
            self._ledger.advise(f"retuning {source.name}", text)

    def note_binaries(self, path: str, built: Callable[[], list[tuple[Fields, Any, bool]]]) -> None:
        """The kernel at ``path`` has been loaded or tuned."""
        if source := self._sources.get(path):
            with self._catch_faults():
                self._ledger.built(source, [BinaryReport(dict(c), k, won) for c, k, won in built()])
            if not _compiling.get():  # tuning at first launch
                self._publish()

    def note_untuned(self, source: Source, kernel: Any) -> None:
        """Eager Triton has compiled this kernel, or found it in its cache, outside any tuning."""
        names, constants = kernel.src.fn.arg_names, kernel.src.constants.items()
        config = {names[path[0]]: repr(value) for path, value in constants if len(path) == 1}
        config.update({n: repr(getattr(kernel.metadata, n)) for n in ("num_stages", "num_warps")})
        self._ledger.built(source, [BinaryReport(config, kernel, True)], eager=True)
        self._ledger.explain_eager(source, advice.why_outside_inductor)

    def note_tuned(self, source: Source, binaries: Binaries, winner: object) -> None:
        """An eager launch has been given its winner."""
        built = [
            BinaryReport(dict(config), binaries.compiled[name], config == winner)
            for config, name in sorted(binaries.hashes.items(), key=lambda item: item[0] == winner)
            if name in binaries.compiled
        ]
        if built:
            self._ledger.built(source, built, eager=True)
            self._ledger.explain_eager(source, advice.why_outside_inductor)
            self._publish()

    @contextlib.contextmanager
    def publishing_afterwards(self) -> Iterator[None]:
        """Around a compile, which logs one report however many kernels it loads."""
        with scoped(_compiling, True):
            yield
        self._publish()

    def _publish(self) -> None:
        if self._published == self._ledger.changes:
            return
        self._published = self._ledger.changes
        with self._catch_faults():
            root = Tree.in_use(self._settings.cache_dir).root
            self._ledger.advise("cache", advice.short_lived_cache(root))
            if self._trace:  # which is free unless TORCH_TRACE is set
                self._trace(
                    "artifact",
                    metadata_fn=lambda: {"name": "inductor_dedup_report", "encoding": "json"},
                    payload_fn=lambda: self._report().to_json(),
                )
            if log.isEnabledFor(logging.INFO):
                log.info("report so far:\n%s", self._report())
