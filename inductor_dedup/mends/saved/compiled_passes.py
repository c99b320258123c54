"""Gives compiled autograd the old values. It takes all saved tensors before its pass begins.

So a tensor is either replaced by a copy for the whole pass, or read as in stock.
The pass is one graph, which may also update a parameter that it reads as a saved tensor.
That graph is right only while the same inputs share memory, and torch does not guard that.
So its key has to tell which tensors are replaced.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from .copied import Record
from .copies import has_values
from .watching import Slot, Watched


def _as_packed(tensor: Tensor) -> Tensor:
    return tensor


def replace(slot: Slot, record: Record, tensor: Tensor, variable: Any) -> bool:
    """Put a proven copy into ``variable``, the ``SavedVariable`` of ``tensor``, if there is one."""
    old = record.for_backward(tensor)
    if slot.exposure.eager_parts != ():  # those are to be read with the values of their time
        if old is not tensor and has_values(tensor) and old.shape == tensor.shape:
            slot.check_unchanged(slot.checksum(old), tensor, "the program")
        return False
    if old is tensor and isinstance(record, Watched) and record.is_in_place(tensor):
        slot.gets_written = True  # for all that we will learn of it in the pass
        if record.is_recorded:  # so it has just been found unchanged
            old = record.copy_now(tensor)
    if old is not tensor:
        with contextlib.suppress(RuntimeError):  # the program has given it a hook
            variable.register_hooks(lambda _: old.detach(), _as_packed)
    return old is not tensor


class Keys:
    """Torch's key for a call of one graph begins with that graph's number. We add to that."""

    def __init__(self) -> None:
        self._numbers: dict[frozenset[int], int] = {frozenset(): 0}

    def with_replaced(self, positions: frozenset[int], key: tuple[Any, ...]) -> tuple[Any, ...]:
        number = self._numbers.setdefault(positions, len(self._numbers))
        return (key[0] + (number << 32), *key[1:])
