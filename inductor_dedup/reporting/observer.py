"""Feeds the report with binaries and tunings, and sends it to torch's logs."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..codegen.kernel_text import KernelText, path_of
from ..context import Context
from ..fingerprint import Fields, Source, source_of
from ..support.memo import Memo
from ..support.patching import find
from ..support.scoping import scoped
from .reports import BinaryReport, Report

if TYPE_CHECKING:
    from ..building.eager import Binaries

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

    def note_untuned(self, kernel: Any) -> None:
        """Eager Triton has compiled this kernel, or found it in its cache, outside any tuning."""
        names, constants = kernel.src.fn.arg_names, kernel.src.constants.items()
        config = {names[path[0]]: repr(value) for path, value in constants if len(path) == 1}
        config.update({n: repr(getattr(kernel.metadata, n)) for n in ("num_stages", "num_warps")})
        self._ledger.built(
            source_of(kernel.src.fn), [BinaryReport(config, kernel, True)], eager=True
        )

    def count_eager_tuning(self, function: Any) -> None:
        self._ledger.count(source_of(function), "tunings", eager=True)

    def note_tuned(self, binaries: Binaries, winner: object) -> None:
        """An eager launch has been given its winner."""
        built = [
            BinaryReport(dict(config), binaries.compiled[name], config == winner)
            for config, name in sorted(binaries.hashes.items(), key=lambda item: item[0] == winner)
            if name in binaries.compiled
        ]
        if built:
            self._ledger.built(source_of(binaries.function), built, eager=True)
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
