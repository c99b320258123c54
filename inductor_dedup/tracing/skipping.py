"""Tells Dynamo to leave a function's frames uncompiled."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from ..support.patching import Patches, Stock, find

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_SKIP = find("torch._dynamo.types:FrameAction.SKIP")
WITH_ALL_THAT_IT_CALLS = find("torch._dynamo.types:FrameExecStrategy")(_SKIP, _SKIP)
set_strategy = find("torch._dynamo.eval_frame:set_code_exec_strategy")
_codes_to_reset = find("torch._dynamo.convert_frame:input_codes")


def never_compile(code: CodeType) -> None:
    """Until torch's caches are reset, a frame of this code runs uncompiled, with all that it calls.

    Dynamo still inlines it into a caller's graph, where it can.
    """
    _codes_to_reset.add(code)
    set_strategy(code, WITH_ALL_THAT_IT_CALLS)


def untraced(function: F) -> F:
    """As ``torch.compiler.disable``, at no cost in a call. For what runs in every step."""
    set_strategy(function.__code__, WITH_ALL_THAT_IT_CALLS)
    return function


def skip_our_frames(context: object, patches: Patches) -> None:
    """Dynamo skips the frames of torch's own machinery. Have it skip our wrappers around that too.

    It may be watching when one runs, as when a compiled function starts compiled autograd.
    """

    def is_skipped(original: Stock, thing: object, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(thing, CodeType) and thing.co_filename.startswith(_PACKAGE)
        return is_ours or original(thing, *args, **kwargs)

    patches.wrap("torch._dynamo.trace_rules:check", is_skipped, "obj")
