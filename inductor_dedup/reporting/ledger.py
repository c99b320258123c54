"""Counts what the stages do, for the report."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..support.forking import Lock
from ..support.scoping import scoped
from .reports import BinaryReport, KernelReport, Report

if TYPE_CHECKING:
    from ..fingerprint import Definition, Source

_KEPT_VALUES = 64  # per field, so that a long-lived process does not grow with its graphs
_KEPT_BINARIES = 512  # per kernel, the latest
_TIMED = ("trace", "analyse", "define", "compile", "tune")
_nested: contextvars.ContextVar[list[float]] = contextvars.ContextVar("nested")


@dataclass
class _Row:
    source: Source
    eager: bool
    binaries: dict[str, BinaryReport] = field(default_factory=dict)  # by hash
    counts: Counter[str] = field(default_factory=Counter)
    first: Definition | None = None
    differences: dict[str, list[str]] = field(default_factory=dict)

    def compare(self, definition: Definition) -> None:
        """Note the fields in which ``definition`` differs from this kernel's first."""
        self.first = self.first or definition
        old, new = self.first.named_fields(), definition.named_fields()
        if old == new and self.first != definition:
            old, new = {"text": self.first.text[:6]}, {"text": definition.text[:6]}
        for name in {**old, **new}:
            if old.get(name) != new.get(name):
                values = self.differences.setdefault(name, [old.get(name, "unset")])
                if new.get(name, "unset") not in values and len(values) < _KEPT_VALUES:
                    values.append(new.get(name, "unset"))


class Ledger:
    """Events in, ``Report`` out. Thread-safe."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._rows: dict[tuple[Source, bool], _Row] = {}
        self._graphs: Counter[str] = Counter()
        self._fallbacks: dict[str, str] = {}
        self._hazards: dict[str, str] = {}
        self._seconds: dict[str, float] = {}
        self.changes = 0  # grows whenever a kernel's row does

    def _row(self, source: Source, eager: bool = False) -> _Row:
        self.changes += 1
        row = self._rows.setdefault((source, eager), _Row(source, eager))
        if source.location:  # a kernel first met in a cached graph has none
            row.source = source
        return row

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Charge the block's time to ``stage``, less that of timed blocks inside it."""
        outer = _nested.get([])
        inner: list[float] = []
        start = time.perf_counter()
        try:
            with scoped(_nested, inner):
                yield
        finally:
            outer.append(elapsed := time.perf_counter() - start)
            with self._lock:
                self._seconds[stage] = self._seconds.get(stage, 0) + elapsed - sum(inner)

    def built(self, source: Source, binaries: list[BinaryReport], *, eager: bool = False) -> None:
        """Note binaries that were loaded. One that has won once stays a winner."""
        with self._lock:
            known = self._row(source, eager).binaries
            for binary in binaries:
                won = binary.won or (binary.hash in known and known[binary.hash].won)
                known[binary.hash] = dataclasses.replace(binary, won=won)
            for oldest in list(known)[:-_KEPT_BINARIES]:
                del known[oldest]

    def count(self, source: Source, what: str, *, eager: bool = False) -> None:
        """Add one to the count of ``KernelReport`` that is named ``what``."""
        with self._lock:
            self._row(source, eager).counts[what] += 1

    def defined(self, definition: Definition) -> None:
        """Note a definition that was emitted."""
        with self._lock:
            row = self._row(definition.source)
            row.counts["definitions"] += 1
            row.compare(definition)

    def graph(self, *, from_cache: bool) -> None:
        """Note a graph that holds user kernels."""
        with self._lock:
            self._graphs["from_cache" if from_cache else "compiled"] += 1

    def fell_back(self, stage: str, why: str) -> None:
        """Note that ``stage`` left work to stock. Its first reason is the one kept."""
        with self._lock:
            self._fallbacks.setdefault(stage, why)

    def hazard(self, kernel: str, cause: str) -> None:
        """Note a kernel that may be miscompiled."""
        with self._lock:
            self._hazards.setdefault(kernel, cause)

    def report(self, stages: dict[str, str], *, clear: bool) -> Report:
        """A snapshot, given the present state of each stage."""
        with self._lock:
            report = Report(
                kernels=tuple(map(_kernel_report, self._rows.values())),
                graphs_compiled=self._graphs["compiled"],
                graphs_from_cache=self._graphs["from_cache"],
                seconds={s: self._seconds[s] for s in _TIMED if s in self._seconds},
                stages=stages,
                fallbacks=self._fallbacks,
                hazards=dict(self._hazards),
            )
            # A stage that is still left to stock keeps its reason.
            self._fallbacks = {
                stage: why
                for stage, why in self._fallbacks.items()
                if not clear or stages.get(stage) == "stock"
            }
            if clear:
                self._rows.clear()
                self._graphs.clear()
                self._seconds.clear()
                self._hazards.clear()
            return report


def _kernel_report(row: _Row) -> KernelReport:
    source = row.source
    return KernelReport(
        name=source.name,
        fingerprint=source.digest[:16],
        location=source.location,
        call_sites=row.counts["call_sites"],
        graphs=row.counts["graphs"],
        definitions=row.counts["definitions"],
        analyses=row.counts["analyses"],
        tunings=row.counts["tunings"],
        kept_apart_by={name: list(values) for name, values in row.differences.items()},
        unique_because=source.unique_because or None,
        binaries=tuple(row.binaries.values()),
        eager=row.eager,
    )
