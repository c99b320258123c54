"""Gives compiled autograd the old values. It takes all saved tensors before its pass begins.

The whole pass is one graph, which may also update a parameter that it reads as a saved tensor.
That graph is right only while the same inputs share memory, and torch does not guard that.
So a slot's first such pass decides for all later ones whether it gets a copy or the tensor itself.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...support.patching import Patches, Stock
from ...tracing.skipping import untraced, wrap_in_every_step
from .checkpoints import keep_for_backward_pass
from .copied import Record
from .copies import has_values
from .watching import Slot, Watched

_END_CAPTURE = "torch._dynamo.compiled_autograd:AutogradCompilerInstance.end_capture"
_checks_after_pass: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()  # one runs at a time


def _as_packed(tensor: Tensor) -> Tensor:
    return tensor


def _copy_for_whole_pass(record: Record, tensor: Tensor, old: Tensor) -> Tensor | None:
    """None if the tensor is freed or swapped just now. A hook may put it back during the pass."""
    if old is not tensor:
        return old
    if not isinstance(record, Watched) or (copy := record.copy_now(tensor)) is None:
        return None
    if not record.is_recorded:  # a hook may yet undo a hidden write
        check = functools.partial(record.check_no_hidden_write, tensor, tensor._version, copy)
        _checks_after_pass.add(check)
        keep_for_backward_pass(check)
    return copy


def _replace(variable: Any, values: Tensor) -> None:
    with contextlib.suppress(RuntimeError):  # it has a hook, of an earlier pass or the program's
        variable.register_hooks(lambda _: values.detach(), _as_packed)


def hand_on(slot: Slot, record: Record | None, tensor: Tensor, variable: Any) -> None:
    """Have the pass read what is right from ``variable``, the ``SavedVariable`` of ``tensor``."""
    old, copy = record.for_backward(tensor) if record else tensor, None
    if record and slot.exposure.eager_parts == () and slot.is_replaced is not False:
        copy = _copy_for_whole_pass(record, tensor, old)
    if slot.is_replaced is None:
        slot.is_replaced = copy is not None
    if not slot.is_replaced:
        if old is not tensor and has_values(tensor) and old.shape == tensor.shape:
            slot.check_unchanged(slot.checksum(old), tensor, "the program")
    elif record is None:  # torch's key does not tell which variables have a hook
        _replace(variable, tensor)
    elif copy is None:
        raise slot.changed(tensor, "the program")
    else:
        slot.gets_written = True  # a copy from the forward pass needs no proof
        _replace(variable, copy)


def check_after_each_pass(patches: Patches) -> None:
    """Compiled autograd runs no callback that is queued before its graph."""

    def end_capture(original: Stock, /, *args: Any) -> Any:
        run, graph = original(*args)

        @untraced
        def run_and_check(*inputs: Any) -> Any:
            checks = list(_checks_after_pass)
            _checks_after_pass.clear()
            gradients = run(*inputs)
            for check in checks:
                check()
            return gradients

        return run_and_check, graph

    wrap_in_every_step(patches, _END_CAPTURE, end_capture)
