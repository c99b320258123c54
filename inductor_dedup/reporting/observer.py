"""Feeds the report with times, binaries and tunings, and sends it to torch's logs.

Under ``run`` this is imported with torch, so it imports neither Triton nor the compiler.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..settings import Settings
from ..store.tree import Tree
from ..support.memo import Memo
from ..support.patching import find_function
from ..support.scoping import scoped
from ..values.configs import Fields
from ..values.identities import Source
from . import advice, jobs
from .faults import Faults
from .ledger import Ledger
from .progress import Progress
from .reports import BinaryReport, Report

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


log = logging.getLogger(__name__)

# True inside Inductor's compile, which loads kernels and so calls back here.
_compiling = contextvars.ContextVar("compiling", default=False)


class Observer:
    """Says which row of the report a loaded kernel belongs to. Its memo serves nothing else."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        faults: Faults,
        enabled: Callable[[], bool],
        report: Callable[[], Report],
        sources: Memo[Source],
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._catch_faults = functools.partial(faults.catching, "report")
        self._enabled = enabled
        self._report = report
        self._sources = sources  # by the path that a kernel is loaded from
        self._published = ledger.changes
        self.progress = Progress(enabled=settings.progress)
        self.make_span: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext
        self.around_parts: AbstractContextManager[object] = contextlib.nullcontext()
        self._trace: Callable[..., None] | None = None
        with self._catch_faults():
            self._trace = find_function("torch._logging:trace_structured")

    def span(self, name: str) -> AbstractContextManager[object]:
        """A ``with`` block that Perfetto and tlparse draw, from torch's compile trace."""
        return self.make_span(f"inductor_dedup: {name}")

    @contextlib.contextmanager
    def part(self, part: str, kernel: tuple[Source, bool] | None = None) -> Iterator[None]:
        """Around one part of the cold start. Under ``run``, the report is saved after each."""
        try:
            with contextlib.ExitStack() as stack:
                if self._enabled():
                    stack.enter_context(self._ledger.part(part, kernel))
                    stack.enter_context(self.around_parts)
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
            self.span(f"{part} {source.name}"),
        ):
            yield

    def expect(self, path: str, source: Source) -> None:
        """Stock is about to load a text of this kernel from ``path``."""
        self._sources.put(path, source)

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
            text = advice.retuning(
                source.name, problems, None if eager else self._ledger.key_of(source), eager=eager
            )
            self._ledger.advise(f"retuning {source.name}", text)

    def note_binaries(self, path: str, built: Callable[[], list[tuple[Fields, Any, bool]]]) -> None:
        """The kernel at ``path`` has been loaded or tuned."""
        if source := self._sources.get(path):
            with self._catch_faults():
                self._ledger.built(source, [BinaryReport(dict(c), k, won) for c, k, won in built()])
            if not _compiling.get():  # tuning at first launch
                self._publish()

    def note_untuned(self, source: Source, kernel: CompiledKernel) -> None:
        """Eager Triton has compiled this kernel, or found it in its cache, outside any tuning."""
        names = kernel.src.fn.arg_names
        constants = kernel.src.constants.items()
        config = {names[path[0]]: repr(value) for path, value in constants if len(path) == 1}
        config.update({n: repr(getattr(kernel.metadata, n)) for n in ("num_stages", "num_warps")})
        self._ledger.built(source, [BinaryReport(config, kernel, True)], eager=True)
        self._ledger.explain_eager(source, self._why_eager)

    def note_tuned(self, source: Source, compiled: Mapping[Fields, Any], winner: object) -> None:
        """An eager launch has been given its winner. ``compiled`` has Triton's kernels."""
        configs = sorted(compiled, key=lambda config: config == winner)
        built = [BinaryReport(dict(each), compiled[each], each == winner) for each in configs]
        if built:
            self._ledger.built(source, built, eager=True)
            self._ledger.explain_eager(source, self._why_eager)
            if len(built) > 1 and self._settings.search == "full":
                self._ledger.advise("search", advice.waiting_for_builds(self._ledger.parts()))
            self._publish()

    def _why_eager(self) -> str | None:
        return advice.why_outside_inductor(self._ledger.frames.why_uncompiled)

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
