"""Keeps what each of Dynamo's frames has cost, and why, for the report."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ..support.forking import Lock

_KEPT_FRAMES = 1024  # a program may make functions without end; the cheapest rows then go
_UNFINISHED = "torch has not cached its graph: it cannot, or it awaits the first backward pass"
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_\d+")


@dataclass(frozen=True)
class FrameReport:
    """One function, or what is left of one after a graph break, summed over its compiles."""

    name: str
    location: str
    seconds: float = 0.0  # in Dynamo and everything beneath it, the backward graphs too
    compiles: int = 0  # how often Dynamo traced it
    graphs: int = 0
    breaks: int = 0  # how many of the compiles met a graph break
    cache: dict[str, int] = field(default_factory=dict)  # graphs by "hit", "miss" and "bypass"
    recompiled_because: str | None = None  # this and the others are the latest reason
    graph_break: str | None = None
    bypassed_because: str | None = None
    uncompiled_because: str | None = None
    reused: int = 0  # how often a stored trace served instead
    stored: int = 0  # traces, for a later process
    verified: int = 0  # stored traces that a fresh one was compared with
    traced_because: str | None = None  # why no stored trace served
    not_stored_because: str | None = None
    stale_because: str | None = None  # how a stored trace that would have served was different

    def __add__(self, later: FrameReport) -> FrameReport:
        """Counts add up, and a later reason replaces an earlier one."""
        changes: dict[str, Any] = {}
        for name, value in vars(later).items():
            before = getattr(self, name)
            if name == "cache":
                changes[name] = {k: before.get(k, 0) + value.get(k, 0) for k in {**before, **value}}
            else:
                changes[name] = (
                    before + value if isinstance(value, int | float) else value or before
                )
        return dataclasses.replace(self, **changes)


def frame_of(code: CodeType, **fields: Any) -> FrameReport:
    """A row for this code."""
    name = _RESUMED.sub(r"\1, resumed", code.co_name)
    return FrameReport(name, f"{code.co_filename}:{code.co_firstlineno}", **fields)


class Frames:
    """The report's rows for frames. Thread-safe."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._rows: dict[tuple[str, str], FrameReport] = {}
        self._unfinished: Counter[tuple[str, str]] = Counter()

    def add(self, news: FrameReport) -> FrameReport:
        """Add to a frame's row. Returns the row."""
        with self._lock:
            key = news.name, news.location
            if key not in self._rows and len(self._rows) >= _KEPT_FRAMES:
                del self._rows[min(self._rows, key=lambda key: self._rows[key].seconds)]
            self._rows[key] = self._rows[key] + news if key in self._rows else news
            return self._rows[key]

    def left_uncompiled(self, code: CodeType, because: str) -> None:
        self.add(frame_of(code, uncompiled_because=because))

    def awaiting_cache(self, code: CodeType, change: int) -> None:
        """Note that one more, or one fewer, of a frame's traces cannot be stored yet."""
        row = frame_of(code)
        with self._lock:
            self._unfinished[row.name, row.location] += change
            self._unfinished = +self._unfinished

    def why_uncompiled(self, code: CodeType) -> str | None:
        wanted = frame_of(code)
        return self._rows.get((wanted.name, wanted.location), wanted).uncompiled_because

    def read(self, *, clear: bool) -> tuple[FrameReport, ...]:
        """The costliest come first."""
        with self._lock:
            noted = (
                dataclasses.replace(row, not_stored_because=row.not_stored_because or _UNFINISHED)
                if key in self._unfinished
                else row
                for key, row in self._rows.items()
            )
            rows = tuple(sorted(noted, key=lambda row: -row.seconds))
            if clear:
                self._rows.clear()
                self._unfinished.clear()
            return rows
