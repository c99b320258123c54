"""What every stage is handed: the settings, the report, and the handling of faults."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from .reporting.faults import CatchFaults, Faults
from .reporting.ledger import Ledger
from .reporting.observer import Observer
from .settings import Settings
from .support.memo import Memo

T = TypeVar("T")


@dataclass
class Context:
    """One installation, as a stage sees it. It gives no stage a way to reach another."""

    settings: Settings
    ledger: Ledger
    faults: Faults
    enabled: Callable[[], bool]  # the config flag, as it is at this moment
    observer: Observer = field(init=False)
    active: set[str] = field(default_factory=set)  # the names of the stages that are on
    _shared: dict[Any, Any] = field(default_factory=dict)
    _memos: list[Memo[Any]] = field(default_factory=list)

    def memo(self) -> Memo[Any]:
        """A memo that clears when torch's own caches do."""
        self._memos.append(Memo())
        return self._memos[-1]

    def shared(self, kind: Callable[[Context], T]) -> T:
        """The one ``kind(context)`` that serves compiled and eager kernels alike."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return cast(T, self._shared[kind])

    def clear_memos(self) -> None:
        for memo in self._memos:
            memo.clear()

    def fault_catcher(self, stage: str) -> CatchFaults:
        """Makes ``with`` blocks in which an error is reported as a fallback of ``stage``."""
        return functools.partial(self.faults.catching, stage)
