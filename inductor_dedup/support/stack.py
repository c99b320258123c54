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

from .patching import Patches

_SLOTS = 2**16  # 512 KiB of address space, of which only what frames use is ever touched
_ENTRIES = (
    "torch._dynamo.convert_frame:_compile",
    "torch._inductor.compile_fx:compile_fx",  # which `standalone_compile` enters without Dynamo
    "torch._inductor.compile_fx:_compile_fx_inner",  # and a backward graph without either
)


def _in_large_block(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


_in_large_block.__code__ = _in_large_block.__code__.replace(co_stacksize=_SLOTS)


def attach(context: object, patches: Patches) -> bool:
    """The ``stack`` stage."""
    if sys.version_info < (3, 11):
        return False
    for path in _ENTRIES:
        patches.wrap(path, _in_large_block)
    return True
