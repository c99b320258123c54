"""The report: a snapshot that prints as a table and converts to JSON."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
_COUNTS = ("call_sites", "graphs", "definitions", "analyses", "tunings")
_SHOWN_VALUES = 4


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel source, with counts summed over all graphs."""

    name: str
    fingerprint: str
    location: str
    call_sites: int
    graphs: int
    definitions: int
    analyses: int
    tunings: int
    kept_apart_by: dict[str, list[str]]
    unique_because: str | None

    def _reasons(self) -> str:
        reasons = [f"unique ({self.unique_because})"] if self.unique_because else []
        for field, values in self.kept_apart_by.items():
            more = ["..."] if len(values) > _SHOWN_VALUES else []
            reasons.append(f"{field}: {', '.join(values[:_SHOWN_VALUES] + more)}")
        return "; ".join(reasons)


@dataclass(frozen=True)
class Report:
    """What ``inductor_dedup.report()`` returns. Graphs count only if they hold a user kernel."""

    kernels: tuple[KernelReport, ...]
    graphs_compiled: int
    graphs_from_cache: int
    stages: dict[str, str]  # name: "on", "off" or "stock"; empty when not installed
    fallbacks: dict[str, str]  # name: why it fell back to stock

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers."""
        data = dataclasses.asdict(self)
        return {"version": FORMAT_VERSION, **data, "kernels": list(data["kernels"])}

    def to_json(self, indent: int | None = 2) -> str:
        """``to_dict()`` as JSON."""
        return json.dumps(self.to_dict(), indent=indent)

    def __str__(self) -> str:
        return "\n".join([*self._table(), *self._notes()])

    def _table(self) -> list[str]:
        if not self.kernels:
            return ["No user-defined Triton kernel has been compiled."]
        names = [kernel.name for kernel in self.kernels]
        rows = [["kernel", *(count.replace("_", " ") for count in _COUNTS), "kept apart by"]]
        for k in self.kernels:
            name = k.name if names.count(k.name) == 1 else f"{k.name} #{k.fingerprint[-6:]}"
            rows.append([name, *(str(getattr(k, count)) for count in _COUNTS), k._reasons()])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for name, *counts, reasons in rows:
            cells = map(str.rjust, counts, widths[1:])
            lines.append("  ".join([name.ljust(widths[0]), *cells, reasons]).rstrip())
        return lines

    def _notes(self) -> list[str]:
        notes = []
        if self.graphs_from_cache:
            graphs = (
                "1 graph" if self.graphs_from_cache == 1 else f"{self.graphs_from_cache} graphs"
            )
            notes.append(f"{graphs} came from Inductor's cache, with nothing to define.")
        notes += [f"{stage} fell back to stock: {why}" for stage, why in self.fallbacks.items()]
        if not self.stages:
            notes.append("inductor_dedup is not installed.")
        elif off := [stage for stage, state in self.stages.items() if state == "off"]:
            notes.append(f"Switched off: {', '.join(off)}.")
        return notes
