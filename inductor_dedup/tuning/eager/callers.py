"""Reads from Python's stack what a launch is part of, which decides when it may be tuned."""

from __future__ import annotations

import inspect
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

from torch.autograd.function import BackwardCFunction

from ...support.origins import package_of

_CAPTURING_MODULES = ("torch._inductor.cudagraph_trees", "torch.cuda.graphs")
_HOSTS = ("vllm", "sglang")  # each warms up and captures inside functions named after that


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def precedes_a_capture() -> bool:
    """Whether this launch is a warm-up, which a CUDA graph capture is known to follow."""
    for frame in _frames():
        module = frame.f_globals.get("__name__")
        is_a_hosts = "capture" in frame.f_code.co_name and package_of(module) in _HOSTS
        if is_a_hosts or module in _CAPTURING_MODULES:
            return True
    return False


class AwaitedBackwards:
    """The calls of ``autograd.Function`` that have launched a kernel, and await their backward.

    That pass may launch the same kernel on what the first launch left, or read its
    ``best_config``. So the kernel must keep its config until then.
    """

    def __init__(self) -> None:
        self._calls = weakref.WeakSet[BackwardCFunction]()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def note_launch(self) -> None:
        for frame in _frames():
            code = frame.f_code
            if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
                call = frame.f_locals.get(code.co_varnames[0])
                if isinstance(call, BackwardCFunction) and any(call.needs_input_grad):
                    self._add(call)

    def _add(self, call: BackwardCFunction) -> None:
        if call not in self._calls:
            self._calls.add(call)
            reference = weakref.ref(call)
            call.register_hook(lambda *_: self._calls.discard(reference()))
