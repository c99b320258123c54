"""Finds the ``autograd.Function`` that a frame is a fragment of.

Where Dynamo cannot trace a Function whole, torch calls its ``forward``. Dynamo then compiles what
it can of that, between the graph breaks. Each frame that it meets there is a *fragment*.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import CodeType

import torch

from ..support.origins import is_users
from .dynamo import running_frames

_APPLY = torch.autograd.Function.apply.__func__.__code__


@dataclass(frozen=True)
class RunningFunction:
    name: str
    forward: CodeType  # beneath its decorators, whose code other Functions share
    backward: CodeType | None
    has_begun: bool  # if not, the frame is `forward` itself


def _code_of(cls: type, method: str) -> CodeType | None:
    code = getattr(inspect.unwrap(getattr(cls, method)), "__code__", None)
    return code if code is not None and code.co_name == method else None


def _identity(code: CodeType) -> tuple[str, str, int]:
    """What Dynamo's rewriting of some code leaves as it was."""
    return code.co_filename, code.co_name, code.co_firstlineno


def function_around(code: CodeType) -> RunningFunction | None:
    """The innermost Function whose ``forward`` is about to run ``code``, or is that code.

    One that is given a function or a module does not count. Like a checkpoint, it runs code that
    its author never saw.
    """
    callers = set()
    for frame in running_frames():
        if frame.f_code is _APPLY:
            cls, args = frame.f_locals["cls"], frame.f_locals["args"]
            forward = _code_of(cls, "forward")
            if forward is None or not is_users(cls.__module__) or any(map(callable, args)):
                return None
            has_begun = _identity(forward) in callers
            if not has_begun and code is not forward:
                return None
            is_own = cls.backward is not torch.autograd.Function.backward
            backward = _code_of(cls, "backward") if is_own else None
            return RunningFunction(cls.__name__, forward, backward, has_begun)
        callers.add(_identity(frame.f_code))
    return None
