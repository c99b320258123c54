"""The report: a snapshot that prints as a table and converts to JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from . import layout
from .frames import FrameReport

FORMAT_VERSION = 1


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
    eager_because: str | None = None  # with the line, where torch.compile was in use
    seconds: float = 0.0  # building and tuning it

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "binaries": [binary.to_dict() for binary in self.binaries]}


@dataclass(frozen=True)
class Report:
    """What ``inductor_dedup.report()`` returns. Graphs count only if they hold a user kernel."""

    kernels: tuple[KernelReport, ...]
    graphs_compiled: int
    graphs_from_cache: int
    seconds: dict[str, float]  # by stage, spent on user kernels in this process
    stages: dict[str, str]  # name: "on", "off", "stock", "needless" or "waiting"
    fallbacks: dict[str, str]  # name: why it fell back to stock
    cold_start: dict[str, float] = field(default_factory=dict)  # seconds by part, which add up
    avoided: dict[str, int] = field(default_factory=dict)  # counts of work that was not needed
    advice: dict[str, str] = field(default_factory=dict)  # by topic
    hazards: dict[str, str] = field(default_factory=dict)  # kernel: why it was left to eager
    layers: dict[str, int] = field(default_factory=dict)  # pieces "found", and "compiled"
    layers_kept_apart: dict[str, int] = field(default_factory=dict)  # by "what: why", how often
    provisional: dict[str, int] = field(default_factory=dict)  # kernel: keys not yet tuned
    frames: tuple[FrameReport, ...] = ()  # that Dynamo met, the costliest first

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers."""
        kernels = [kernel.to_dict() for kernel in self.kernels]
        frames = [dict(vars(frame)) for frame in self.frames]
        return {"version": FORMAT_VERSION, **vars(self), "kernels": kernels, "frames": frames}

    def to_json(self, indent: int | None = 2) -> str:
        """``to_dict()`` as JSON."""
        return json.dumps(self.to_dict(), indent=indent)

    def __str__(self) -> str:
        return layout.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return layout.as_html(self.to_dict())
