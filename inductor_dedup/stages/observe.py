"""Feeds the report with binaries, tunings and times, and sends it to torch's logs."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Iterator
from typing import Any

from ..fingerprint import Fields, Source
from ..memo import Memo
from ..reports import BinaryReport
from ..scoping import scoped
from ..seams import autotuner, declarations, loading, runtime
from ..seams.loading import Kernel, Loader
from ..seams.patching import Patches
from .context import Context

log = logging.getLogger(__name__)

_compiling = contextvars.ContextVar("compiling", default=False)


class Observe:
    """Attached before the tune stage, so that it sees only the tunings that really happen.

    Why its memo is safe: it only says which row of the report a loaded text belongs to.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._ledger, self._guard = context, context.ledger, context.guard("report")
        self._sources: Memo[Source] = context.memo()  # by the path that a kernel is loaded from
        self._published = self._ledger.changes
        autotuner.intercept_tuning(patches, self._tuning)
        autotuner.on_binaries(patches, self._binaries, self._guard)
        runtime.around_compiles(patches, self._publishing)
        patches.wrap(declarations.LAUNCH, self._tracing)
        context.around_load.insert(0, self._timing_load)
        context.before_stock_loads.append(self._loading)

    def _tracing(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._ledger.timing("trace") if self._context.enabled() else contextlib.nullcontext():
            return original(*args, **kwargs)

    def _timing_load(self, kernel: Kernel, load: Loader) -> Any:
        with self._ledger.timing("compile"):
            loaded = load(kernel)
        loading.while_waiting(loaded, lambda: self._ledger.timing("compile"))
        return loaded

    def _loading(self, kernel: Kernel) -> None:
        with self._guard():
            self._sources.put(loading.path_of(kernel.source), kernel.fingerprint())

    def _tuning(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        if (source := self._sources.get(tuning.autotuner.filename)) is None:
            return tuning.benchmark()
        self._ledger.count(source, "tunings")
        with self._ledger.timing("tune"):
            return tuning.benchmark()

    def _binaries(self, path: str, binaries: list[tuple[Fields, Any, bool]]) -> None:
        if source := self._sources.get(path):
            self._ledger.built(source, [BinaryReport(dict(c), k, won) for c, k, won in binaries])
            if not _compiling.get():  # tuning at first launch
                self._publish()

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[None]:
        with scoped(_compiling, True):
            yield
        self._publish()

    def _publish(self) -> None:
        if self._published == self._ledger.changes:
            return
        self._published = self._ledger.changes
        with self._guard():
            runtime.trace_artifact(
                "inductor_dedup_report", lambda: self._context.report().to_json()
            )
            if log.isEnabledFor(logging.INFO):
                log.info("report so far:\n%s", self._context.report())
