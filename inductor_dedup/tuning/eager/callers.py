"""Reads from Python's stack what a launch is part of, which decides when it may be tuned."""

from __future__ import annotations

import functools
import inspect
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

import torch
from torch.autograd.function import BackwardCFunction

from ...support.origins import package_of
from ...support.patching import find

_will_run_again = find("torch:_C._autograd._get_current_graph_task_keep_graph")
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


def _function_calls() -> Iterator[BackwardCFunction | None]:
    """The ``ctx`` of each ``autograd.Function`` that the launch is in.

    None stands for a ``forward`` that has none, as under ``setup_context``.
    """
    for frame in _frames():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first
            elif code.co_varnames[0] != "self" and not torch.is_grad_enabled():
                yield None


def hides_its_backward() -> bool:
    """Whether the launch may be in a Function whose backward pass we could not wait for."""
    return any(call is None for call in _function_calls())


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
        for call in _function_calls():
            if call is not None and any(call.needs_input_grad) and call not in self._calls:
                self._calls.add(call)
                call.register_hook(functools.partial(self._has_run, weakref.ref(call)))

    def _has_run(self, call: weakref.ref[BackwardCFunction], *gradients: object) -> None:
        if not _will_run_again():
            self._calls.discard(call())
