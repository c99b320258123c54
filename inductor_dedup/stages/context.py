"""What the stages of one installation share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..faults import Faults
from ..ledger import Ledger
from ..memo import Memo
from ..reports import Report
from ..seams.loading import Kernel
from ..seams.patching import Guard
from ..settings import Settings


@dataclass
class Context:
    """Settings, memos, the handling of faults, and the hooks by which stages cooperate."""

    settings: Settings
    ledger: Ledger
    faults: Faults
    enabled: Callable[[], bool]  # the config flag, as it is at this moment
    report: Callable[[], Report]
    active: set[str] = field(default_factory=set)
    on_defined: list[Callable[[Kernel], None]] = field(default_factory=list)
    around_load: list[Callable[..., Any]] = field(default_factory=list)
    """Each is called as ``step(kernel, load)``, the first outermost."""
    before_stock_loads: list[Callable[[Kernel], None]] = field(default_factory=list)
    _memos: list[Memo[Any]] = field(default_factory=list)

    def memo(self) -> Memo[Any]:
        """A memo that clears when torch's own caches do."""
        self._memos.append(Memo())
        return self._memos[-1]

    def clear_memos(self) -> None:
        for memo in self._memos:
            memo.clear()

    def guard(self, stage: str) -> Guard:
        return functools.partial(self.faults.guarding, stage)
