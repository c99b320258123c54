"""What the parts of one installation share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .reporting.ledger import Ledger
from .settings import Settings
from .support.faults import CatchFaults, Faults
from .support.memo import Memo

if TYPE_CHECKING:
    from .building.compiled import CompiledBuilds
    from .mends.names import CompleteDefinitions
    from .mends.op_keys import OpLaunches
    from .reporting.observer import Observer
    from .tracing.analysis import AnalysisMemo
    from .tracing.grids import Grids
    from .tuning.chooser import Chooser

T = TypeVar("T")
Wrapper = Callable[..., Any]  # called with a function of torch's, then with its arguments


class Attached:
    """What each stage's ``attach`` returned, under the stage's name. None if it is not on."""

    report: Observer
    grids: Grids | None = None
    shapes: Callable[[], None] | None = None
    stack: Wrapper | None = None
    analyse: AnalysisMemo | None = None
    tune: Chooser | None = None
    compile: CompiledBuilds | None = None
    views: Callable[[], AbstractContextManager[None]] | None = None
    names: CompleteDefinitions | None = None
    scalars: Callable[[Any], AbstractContextManager[None]] | None = None
    op_keys: OpLaunches | None = None
    launches: Callable[..., tuple[Any, Any]] | None = None
    hazards: Callable[[Any], None] | None = None
    layers: Wrapper | None = None


@dataclass
class Context:
    """The settings, the counts, the handling of faults, the memos, and the stages that are on."""

    settings: Settings
    ledger: Ledger
    faults: Faults
    enabled: Callable[[], bool]  # the config flag, as it is at this moment
    active: set[str] = field(default_factory=set)
    attached: Attached = field(default_factory=Attached)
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
