"""The ``analyse`` stage: memoises which pointers a kernel writes, and its text with helpers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..context import Context
from ..fingerprint import IndescribableError, source_of
from ..reporting import advice
from ..support.memo import Memo
from ..support.patching import Patches
from . import analysis_calls
from .declarations import jit_function

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


class AnalysisMemo:
    """Answers a repeated request for the mutation analysis, or for a kernel's text, from memory.

    Why it is safe: both memos are keyed by all that stock's answer is computed from, read afresh at
    each call, so a rebound global is a miss. A kernel or argument that cannot be described is never
    looked up, and a failed analysis is shared only between callers of one kind.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("analyse")
        self._answers: Memo[Any] = context.memo()
        self._closures: Memo[str] = context.memo()

    def written(self, call: analysis_calls.AnalysisCall) -> Any:
        """What ``call.stock()`` gives."""
        with self._context.ledger.timing("analyse"):
            return self._answer(call)

    def _answer(self, call: analysis_calls.AnalysisCall) -> Any:
        identity = None
        with self._catch_faults():
            with contextlib.suppress(IndescribableError):
                identity = call.identity()
            if identity and not identity.source.unique_because:
                for key in (identity, (identity, call.caller())):
                    if (known := self._answers.get(key)) is not None:
                        self._context.ledger.avoid("analyses")
                        return copy.deepcopy(known)  # callers keep the answer, and may change it
        with self._context.observer.span("analysing a kernel"):
            answer, failed = call.run()
        with self._catch_faults():
            self._context.ledger.count(source := source_of(jit_function(call.kernel)), "analyses")
            if failed:
                topic = f"analysis {source.name}"
                self._context.ledger.advise(topic, advice.failed_analysis(source.name))
            if identity:
                key = (identity, call.caller()) if failed else identity
                self._answers.put(key, copy.deepcopy(answer))
        return answer

    def closure(self, kernel: JITFunction, stock: Callable[[], str]) -> str:
        """What ``stock()`` gives for the text of ``kernel`` with its helpers'."""
        source = None
        if self._context.enabled():
            with self._catch_faults():
                source = source_of(kernel)
        if source is None or source.unique_because:
            return stock()
        if (text := self._closures.get(source)) is None:
            self._closures.put(source, text := stock())
        return text
