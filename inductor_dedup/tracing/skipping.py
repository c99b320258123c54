"""Tells Dynamo to leave a function's frames uncompiled."""

from __future__ import annotations

from types import CodeType

from ..support.patching import find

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
