"""Finds the ``autograd.Function`` that a frame is a fragment of.

Where Dynamo cannot trace a Function whole, torch calls its ``forward``. Dynamo then compiles what
it can of that, between the graph breaks. Each frame that it meets there is a *fragment*.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from ..support.memo import Memo
from ..support.origins import is_users
from .dynamo import running_frames
from .fusion import Traffic


@dataclass
class Function:
    """What is known of one Function's fragments."""

    name: str
    forward: CodeType  # beneath its decorators, whose code other Functions share
    backward: CodeType | None
    traffic: Traffic = field(default_factory=Traffic)  # of the fragments before its first launch
    is_compiled: bool | None = None  # None until it has launched a kernel
    saves_tensors: bool = False  # one of its graphs does, under `enable_grad`

    @property
    def runs_as_written(self) -> bool:
        return self.is_compiled is False


def may_be_a_pass(code: CodeType) -> bool:
    """Whether this looks like a Function's ``forward`` or ``backward``, and not a module's."""
    return code.co_name in ("forward", "backward") and code.co_varnames[:1] != ("self",)


def _holds_code(argument: Any) -> bool:
    inner = argument.values() if isinstance(argument, dict) else argument
    return any(map(callable, inner if isinstance(argument, dict | list | tuple) else [argument]))


def _code_of(method: Any) -> CodeType | None:
    """None for torch's own method, and for one that the user has asked to have compiled."""
    function = inspect.unwrap(method)
    if hasattr(method, "_torchdynamo_orig_callable") or not inspect.isfunction(function):
        return None
    return function.__code__ if is_users(function.__module__) else None


def _function_with(forward: CodeType) -> Function | None:
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:  # which grows, by their subclasses
        if _code_of(kind.forward) is forward:
            backward = _code_of(kind.backward)
            is_its_own = backward is not None and backward.co_name == "backward"
            return Function(kind.__name__, forward, backward if is_its_own else None)
        kinds += kind.__subclasses__()
    return None


def _identity(code: CodeType) -> tuple[str, int]:
    """What Dynamo's rewriting of some code leaves as it was."""
    return code.co_filename, code.co_firstlineno


class Functions:
    """The Functions whose ``forward`` Dynamo has met as a frame."""

    def __init__(self, memo: Memo[Function]) -> None:
        self._known = memo  # by the identity of `forward`

    def around(self, code: CodeType, arguments: Mapping[str, Any]) -> Function | None:
        """The Function whose ``forward`` is this frame, or else the innermost that is running.

        One that is given a function or a module does not count. Like a checkpoint, it runs code
        that its author never saw.
        """
        if code.co_name == "forward" and may_be_a_pass(code):
            known = self._known.get(_identity(code))
            if known and known.forward is code:
                return known
            given = (arguments.get(name) for name in code.co_varnames)
            if (new := _function_with(code)) and not any(map(_holds_code, given)):
                self._known.put(_identity(code), new)
                return new
        callers = (frame.f_code for frame in running_frames() if frame.f_code.co_name == "forward")
        return next(filter(None, (self._known.get(_identity(each)) for each in callers)), None)
