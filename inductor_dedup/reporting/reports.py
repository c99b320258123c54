"""The report: a snapshot that prints as a table and converts to JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from ..support.tables import table

FORMAT_VERSION = 1
_COUNTS = ("call_sites", "graphs", "definitions", "analyses", "tunings")
_SHOWN_VALUES = 4


@dataclass(frozen=True)
class BinaryReport:
    """One compiled config, read from the object that its compile returned."""

    config: dict[str, str]  # the repr of each value
    compiled: Any = field(repr=False)  # Triton's CompiledKernel
    won: bool  # some definition launches it: it won a tuning, or had no rival

    @property
    def hash(self) -> str:
        """Triton's hash of it."""
        return str(self.compiled.hash)

    @property
    def cubin(self) -> bytes | None:
        cubin: bytes | None = getattr(self.compiled, "asm", {}).get("cubin")
        return cubin or getattr(self.compiled, "cubin_raw", None)

    @property
    def ptx(self) -> str | None:
        """None under Inductor's static launcher, which keeps only the cubin."""
        ptx: str | None = getattr(self.compiled, "asm", {}).get("ptx")
        return ptx

    @property
    def registers(self) -> int | None:
        """Per thread. None if the binary was too big to load."""
        return getattr(self.compiled, "n_regs", None)

    @property
    def spills(self) -> int | None:
        return getattr(self.compiled, "n_spills", None)

    @property
    def shared_memory(self) -> int:
        """In bytes."""
        return int(getattr(self.compiled, "metadata", self.compiled).shared)

    def to_dict(self) -> dict[str, Any]:
        names = ("hash", "config", "won", "registers", "spills", "shared_memory")
        return {name: getattr(self, name) for name in names}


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
    binaries: tuple[BinaryReport, ...]
    eager: bool = False  # launched by Triton itself, outside Inductor

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "binaries": [binary.to_dict() for binary in self.binaries]}

    def _reasons(self) -> str:
        reasons = [f"unique ({self.unique_because})"] if self.unique_because else []
        for name, values in self.kept_apart_by.items():
            more = ["..."] if len(values) > _SHOWN_VALUES else []
            reasons.append(f"{name}: {', '.join(values[:_SHOWN_VALUES] + more)}")
        return "; ".join(reasons)


@dataclass(frozen=True)
class Report:
    """What ``inductor_dedup.report()`` returns. Graphs count only if they hold a user kernel."""

    kernels: tuple[KernelReport, ...]
    graphs_compiled: int
    graphs_from_cache: int
    seconds: dict[str, float]  # by stage, spent on user kernels in this process
    stages: dict[str, str]  # name: "on", "off", "stock" or "needless"; empty if not installed
    fallbacks: dict[str, str]  # name: why it fell back to stock
    hazards: dict[str, str] = field(default_factory=dict)  # kernel: why it may be miscompiled

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers."""
        kernels = [kernel.to_dict() for kernel in self.kernels]
        return {"version": FORMAT_VERSION, **vars(self), "kernels": kernels}

    def to_json(self, indent: int | None = 2) -> str:
        """``to_dict()`` as JSON."""
        return json.dumps(self.to_dict(), indent=indent)

    def __str__(self) -> str:
        return "\n".join([self._table(), *self._notes()])

    def _table(self) -> str:
        if not self.kernels:
            return "No user-defined Triton kernel has been compiled."
        names = [(kernel.name, kernel.eager) for kernel in self.kernels]
        counts = [*(count.replace("_", " ") for count in _COUNTS), "binaries"]
        rows = [
            [
                k.name
                + ("" if names.count((k.name, k.eager)) == 1 else f" #{k.fingerprint[-6:]}")
                + (" (eager)" if k.eager else ""),
                *(getattr(k, count) for count in _COUNTS),
                len(k.binaries),
                k._reasons(),
            ]
            for k in self.kernels
        ]
        return table(["kernel", *counts, "kept apart by"], rows, right=range(1, len(counts) + 1))

    def _notes(self) -> list[str]:
        notes = []
        if self.seconds:
            spent = (f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())
            notes.append(f"Seconds: {', '.join(spent)}.")
        if count := self.graphs_from_cache:
            graphs = "1 graph" if count == 1 else f"{count} graphs"
            notes.append(f"{graphs} came from Inductor's cache, with nothing to define.")
        notes += [f"{stage} fell back to stock: {why}" for stage, why in self.fallbacks.items()]
        notes += [f"{kernel} may be miscompiled: {why}" for kernel, why in self.hazards.items()]
        if not self.stages:
            notes.append("inductor_dedup is not installed.")
        elif off := [stage for stage, state in self.stages.items() if state == "off"]:
            notes.append(f"Switched off: {', '.join(off)}.")
        return notes
