"""What a stored trace holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

from .guards import Guards
from .reads import Answer, Read, Recipe


class Learner(Protocol):
    """A stage that learns from each trace, and decides by that what to leave uncompiled."""

    def knowledge(self) -> object: ...
    def lesson(self) -> Any: ...
    def learn(self, lesson: Any) -> None: ...


class Envelope(NamedTuple):
    """The outside of a trace's file."""

    surroundings: dict[str, str]
    made_up: list[str]  # the names of globals that Dynamo chose
    content: bytes  # the questions, then the outcome
    condition: str | None  # that its graph's cache entry has on sizes


@dataclass
class Questions:
    """What a frame must answer alike for the trace to be its own."""

    names: frozenset[str]
    added: Mapping[str, Recipe]
    reads: list[Read]
    answers: list[Answer]


Actions = tuple[int, int]
"""Whether Dynamo compiles a frame, and whether it compiles those beneath it."""


@dataclass
class Skipped:
    """Dynamo left the frame uncompiled."""

    actions: Actions
    applies_to_code: bool
    history: str  # a hash of what came before in the process, which may have been the cause


@dataclass
class Compiled:
    """Dynamo rewrote the frame."""

    code: CodeType
    installed: dict[str, Any]
    guards: Guards
    key: str | None  # of its graph, if it has one


@dataclass
class Outcome:
    result: Skipped | Compiled
    summary: dict[str, str | None]  # a hash of each part, for `verify`
    lesson: Any
    others: list[tuple[CodeType, Actions]]  # the frames that tracing has marked
    kernels: list[Any]  # that it added to torch's table; None for one that tracing had built
    launches: int
    picks_attention: bool  # it was the first in its process to pick an attention kernel
