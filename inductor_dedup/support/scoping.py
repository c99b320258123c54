"""Context variables that hold for one block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give ``variable`` this value inside the block, and its old one back afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
