"""Gives deeply nested Python calls one large block of frame memory.

From 3.11, CPython keeps frames in 16 KiB blocks, and maps and unmaps a block each time that a call
crosses the end of one. A compiler makes millions of calls at every depth, so some hot loop always
sits on such an edge, and every wrapper above it moves the edges. A frame that is too big for a
block gets one of twice its size, and all calls beneath it share the half that is left.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_SLOTS = 2**16  # 512 KiB of address space, of which only what frames use is ever touched


def _in_large_block(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


_in_large_block.__code__ = _in_large_block.__code__.replace(co_stacksize=_SLOTS)


def attach(context: object, patches: object) -> Callable[..., Any] | bool:
    """The ``stack`` stage. Returns what each compile is called through."""
    return sys.version_info >= (3, 11) and _in_large_block
