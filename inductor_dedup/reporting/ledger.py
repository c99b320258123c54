"""Counts what the stages do, for the report."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..support.forking import Lock
from .frames import Frames
from .reports import BinaryReport, KernelReport, Report
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from ..values.identities import Definition, Source

_KEPT_VALUES = 64  # per field, so that a long-lived process does not grow with its graphs
_KEPT_BINARIES = 512  # per kernel, the latest
_TIMED = ("trace", "analyse", "define", "compile", "tune")


@dataclass
class _Row:
    source: Source
    eager: bool
    binaries: dict[str, BinaryReport] = field(default_factory=dict)  # by hash
    counts: Counter[str] = field(default_factory=Counter)
    first: Definition | None = None
    key: tuple[str, ...] | None = None  # the author's, at the latest definition
    eager_because: str | None = None
    tuned_for: list[dict[str, Any]] = field(default_factory=list)
    differences: dict[str, list[str]] = field(default_factory=dict)

    def compare(self, definition: Definition) -> None:
        """Note the fields in which ``definition`` differs from this kernel's first."""
        self.first = self.first or definition
        old = self.first.named_fields()
        new = definition.named_fields()
        if old == new and self.first != definition:
            old = {"text": self.first.text[:6]}
            new = {"text": definition.text[:6]}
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
        self._advice: dict[str, str] = {}
        self._avoided: Counter[str] = Counter()
        self._stages: Stopwatch[str] = Stopwatch()
        self.cold_start: Stopwatch[tuple[str, tuple[Source, bool] | None]] = Stopwatch()
        self._hazards: dict[str, str] = {}
        self._layers: Counter[str] = Counter()
        self._layers_apart: Counter[str] = Counter()
        self._provisional: Counter[str] = Counter()
        self.frames = Frames()
        self.changes = 0  # grows with each event that is worth logging the report for

    def _row(self, source: Source, eager: bool = False) -> _Row:
        self.changes += 1
        row = self._rows.setdefault((source, eager), _Row(source, eager))
        if source.location:  # a kernel first met in a cached graph has none
            row.source = source
        return row

    def timing(self, stage: str) -> AbstractContextManager[None]:
        """Charge the block's time to one of our stages."""
        return self._stages.running(stage)

    def part(self, part: str, kernel: tuple[Source, bool] | None = None) -> Any:
        """Charge the block's time to a part of the cold start, and to a (source, eager) row."""
        return self.cold_start.running((part, kernel))

    def parts(self) -> dict[str, float]:
        """The seconds in each part of the cold start, but for the blocks that are still open."""
        by_part = defaultdict[str, float](float)
        for (part, _), seconds in self.cold_start.read(clear=False).items():
            by_part[part] += seconds
        return dict(by_part)

    def avoid(self, what: str, count: int = 1) -> None:
        """Note work that did not have to be done."""
        with self._lock:
            self._avoided[what] += count

    def advise(self, topic: str, advice: str | None) -> None:
        with self._lock:
            self._advice.update({topic: advice} if advice else {})

    def has_advised(self, topic: str) -> bool:
        return topic in self._advice

    def explain_eager(self, source: Source, why: Callable[[], str | None]) -> None:
        """Note why a kernel ran outside Inductor. Its first reason is the one kept."""
        with self._lock:
            row = self._row(source, eager=True)
            row.eager_because = row.eager_because or why()

    def tuned(
        self, source: Source, scalars: dict[str, Any], *, eager: bool
    ) -> list[dict[str, Any]]:
        """Note a tuning. Returns the scalars of this kernel's latest ones."""
        with self._lock:
            row = self._row(source, eager)
            row.counts["tunings"] += 1
            row.tuned_for = [*row.tuned_for[1 - _KEPT_VALUES :], scalars]
            return row.tuned_for

    def built(self, source: Source, binaries: list[BinaryReport], *, eager: bool = False) -> None:
        """Note binaries that were loaded. One that has won once stays a winner."""
        with self._lock:
            known = self._row(source, eager).binaries
            for binary in binaries:
                won = binary.won or (binary.hash in known and known[binary.hash].won)
                known[binary.hash] = dataclasses.replace(binary, won=won)
            for oldest in list(known)[:-_KEPT_BINARIES]:
                del known[oldest]

    def count(self, source: Source, what: str) -> None:
        """Add one to the count of ``KernelReport`` that is named ``what``."""
        with self._lock:
            self._row(source).counts[what] += 1

    def key_of(self, source: Source) -> tuple[str, ...] | None:
        """The author's tuning key. None if it is unknown, as for a graph from the cache."""
        with self._lock:
            return self._row(source).key

    def defined(self, definition: Definition, key: tuple[str, ...] | None) -> None:
        """Note a definition that was emitted, and the author's tuning key."""
        with self._lock:
            row = self._row(definition.source)
            row.key = key
            row.counts["definitions"] += 1
            row.compare(definition)

    def graph(self, *, from_cache: bool) -> None:
        """Note a graph that holds user kernels."""
        with self._lock:
            self._graphs["from_cache" if from_cache else "compiled"] += 1

    def layers(self, found: int, compiled: int, kept_apart: Mapping[str, int]) -> None:
        """Note a graph's repeated pieces, and the reasons for which look-alikes stayed apart."""
        with self._lock:
            self.changes += bool(found or kept_apart)
            self._layers.update({"found": found, "compiled": compiled} if found else {})
            for why, count in kept_apart.items():
                if why in self._layers_apart or len(self._layers_apart) < _KEPT_VALUES:
                    self._layers_apart[why] += count

    def provisional(self, kernel: str, change: int) -> None:
        """Note that one more, or one fewer, of a kernel's keys runs on an untuned config."""
        with self._lock:
            self.changes += 1
            self._provisional[kernel] += change

    def fell_back(self, stage: str, why: str) -> None:
        """Note that ``stage`` left work to stock. Its first reason is the one kept."""
        with self._lock:
            self.changes += stage not in self._fallbacks
            self._fallbacks.setdefault(stage, why)

    def hazard(self, kernel: str, cause: str) -> None:
        """Note a kernel that was left to eager, because a graph could get it wrong."""
        with self._lock:
            self.changes += kernel not in self._hazards
            self._hazards.setdefault(kernel, cause)

    def report(self, stages: dict[str, str], *, clear: bool) -> Report:
        """A snapshot, given the present state of each stage."""
        with self._lock:
            by_stage = self._stages.read(clear=clear)
            by_part = defaultdict[str, float](float)
            by_kernel = defaultdict[Any, float](float)
            for (part, kernel), seconds in self.cold_start.read(clear=clear).items():
                by_part[part] += seconds
                by_kernel[kernel] += seconds
            report = Report(
                kernels=tuple(_kernel_report(row, by_kernel[k]) for k, row in self._rows.items()),
                graphs_compiled=self._graphs["compiled"],
                graphs_from_cache=self._graphs["from_cache"],
                seconds={stage: by_stage[stage] for stage in _TIMED if stage in by_stage},
                cold_start=dict(by_part),
                avoided=dict(self._avoided),
                advice=dict(self._advice),
                stages=stages,
                fallbacks=self._fallbacks,
                hazards=dict(self._hazards),
                layers=dict(self._layers),
                layers_kept_apart=dict(self._layers_apart),
                provisional=dict(+self._provisional),
                frames=self.frames.read(clear=clear),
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
                self._avoided.clear()
                self._advice.clear()
                self._hazards.clear()
                self._layers.clear()
                self._layers_apart.clear()
            return report


def _kernel_report(row: _Row, seconds: float) -> KernelReport:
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
        eager_because=row.eager_because,
        seconds=seconds,
    )
