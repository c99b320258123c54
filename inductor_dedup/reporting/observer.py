"""Feeds the report with binaries and tunings, and sends it to torch's logs."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from typing import Any

from ..codegen.kernel_text import KernelText, path_of
from ..context import Context
from ..fingerprint import Fields, Source
from ..support.memo import Memo
from ..support.patching import find
from ..support.scoping import scoped
from .reports import BinaryReport, Report

log = logging.getLogger(__name__)

_compiling = contextvars.ContextVar("compiling", default=False)


class Observer:
    """Says which row of the report a loaded kernel belongs to. Its memo serves nothing else."""

    def __init__(self, context: Context, report: Callable[[], Report]) -> None:
        self._ledger, self._catch_faults = context.ledger, context.fault_catcher("report")
        self._sources: Memo[Source] = context.memo()  # by the path that a kernel is loaded from
        self._report, self._published = report, self._ledger.changes

    def expect(self, kernel: KernelText) -> None:
        """Stock is about to load this text."""
        with self._catch_faults():
            self._sources.put(path_of(kernel.source), kernel.fingerprint())

    def tuning(self, path: str) -> contextlib.AbstractContextManager[None]:
        """Around a benchmark of the kernel that was loaded from ``path``."""
        if (source := self._sources.get(path)) is None:
            return contextlib.nullcontext()
        self._ledger.count(source, "tunings")
        return self._ledger.timing("tune")

    def note_binaries(self, path: str, built: Callable[[], list[tuple[Fields, Any, bool]]]) -> None:
        """The kernel at ``path`` has been loaded or tuned."""
        if source := self._sources.get(path):
            with self._catch_faults():
                self._ledger.built(source, [BinaryReport(dict(c), k, won) for c, k, won in built()])
            if not _compiling.get():  # tuning at first launch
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
            find("torch._logging:trace_structured")(  # free unless TORCH_TRACE is set
                "artifact",
                metadata_fn=lambda: {"name": "inductor_dedup_report", "encoding": "json"},
                payload_fn=lambda: self._report().to_json(),
            )
            if log.isEnabledFor(logging.INFO):
                log.info("report so far:\n%s", self._report())
