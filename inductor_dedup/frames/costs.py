"""Tells the report what each frame costs: its time, its recompiles, its breaks and its caches."""

from __future__ import annotations

import contextlib
import contextvars
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType
from typing import Any

from ..context import Context
from ..reporting import advice
from ..reporting.frames import FrameReport, frame_of
from ..support.memo import Memo
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from . import dynamo
from .dynamo import OutputGraph

_CACHE_EVENT = re.compile(r"(autograd|fx_graph)_cache_(hit|miss|bypass)")
_LIMIT = re.compile(r"Dynamo recompile limit exceeded|\w*recompile_limit reached")
_LONGEST_REASON = 300  # characters; a guard may list every key of a dict


@dataclass
class _Compile:
    """One compile of a frame, or of a backward graph that was left for later."""

    code: CodeType
    news: list[FrameReport] = field(default_factory=list)

    def note(self, **fields: Any) -> None:
        self.news.append(frame_of(self.code, **fields))


# Dynamo's frames lie between the start of a compile and the hooks that take part in it.
_compile: contextvars.ContextVar[_Compile | None] = contextvars.ContextVar("compile", default=None)


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:_LONGEST_REASON]


def _with_line(reason: object, stack: Sequence[FrameSummary] | None) -> str:
    where = f" at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    return _first_line(reason) + where


def _guard(reason: str) -> str:
    """Torch gives the compile's number, the guard, and in comments its source and its line."""
    guard, *comments = re.sub(r"^\S+: ", "", reason).partition("\n")[0].split("  # ")
    lines = re.findall(r"[^\s(]+\.py:\d+", " ".join(comments))
    return _first_line(guard) + (f" at {lines[0]}" if lines else "")


class Costs:
    """It only watches."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("report")
        self._codes: Memo[CodeType] = context.memo()  # by Dynamo's number for the frame
        patches.wrap("torch._dynamo.utils:CompileEventLogger.instant", self._event, "event_name")
        reasons = "torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons"
        patches.wrap(reasons, self._recompiling)

    def compile_frame(self, original: Stock, code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
        """Around Dynamo's compile of a frame."""
        if not self._context.enabled():
            return original(code, *args, **kwargs)
        self._codes.put(dynamo.frame_number(), code)
        with self._timing(code) as this:
            try:
                result = original(code, *args, **kwargs)
            except dynamo.Unsupported as error:
                with self._catch_faults():
                    self._gave_up(this, error)
                raise
            this.note(compiles=1)
            return result

    def compile_graph(self, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Around Inductor's compile of a graph. A backward graph's comes after its frame's."""
        code = None if (number := dynamo.frame_number()) is None else self._codes.get(number)
        with self._timing(code) if code and not _compile.get() else contextlib.nullcontext():
            return original(*args, **kwargs)

    def end_of_graph(self, output: OutputGraph, reason: Any) -> None:
        """Dynamo has compiled what it could trace of a frame."""
        if this := _compile.get():
            with self._catch_faults():
                this.note(graphs=int(output.count_calls() > 0))
                if reason.graph_break:
                    this.note(breaks=1, graph_break=_with_line(reason.reason, reason.user_stack))

    @contextlib.contextmanager
    def _timing(self, code: CodeType) -> Iterator[_Compile]:
        this = _Compile(code)
        start = time.perf_counter()
        try:
            with scoped(_compile, this):
                yield this
        finally:
            with self._catch_faults():
                total = sum(this.news, frame_of(code, seconds=time.perf_counter() - start))
                row = self._context.ledger.frames.add(total)
                if total.recompiled_because:
                    is_static = dynamo.has_only_static_shapes()
                    text = advice.recompiles(row, has_only_static_shapes=is_static)
                    self._context.ledger.advise(f"recompiles {row.location}", text)

    def _gave_up(self, this: _Compile, error: Any) -> None:
        if _LIMIT.match(error.msg):
            this.note(uncompiled_because=advice.AT_THE_LIMIT)
            return
        cause = dynamo.cause_of(error)
        this.note(compiles=1, breaks=1, graph_break=_with_line(cause.msg, cause.real_stack))

    def _recompiling(self, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo asks why each of the frame's graphs does not fit. The latest comes first."""
        reasons = original(*args, **kwargs)
        if reasons and (this := _compile.get()):
            with self._catch_faults():
                this.note(recompiled_because=_guard(reasons[0]))
        return reasons

    def _event(self, original: Stock, event_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """AOTAutograd's cache is the one that is counted. Inductor's is asked only on its miss."""
        event = _CACHE_EVENT.fullmatch(event_name)
        if event and (this := _compile.get()):
            with self._catch_faults():
                cache, outcome = event.groups()
                if cache == "autograd":
                    this.note(cache={outcome: 1})
                if outcome == "bypass":
                    metadata = args[0] if args else kwargs["metadata"]
                    this.note(bypassed_because=_first_line(metadata["cache_bypass_reason"]))
        return original(event_name, *args, **kwargs)
