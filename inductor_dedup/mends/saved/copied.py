"""Copies an exposed tensor in the forward pass. Anything may then overwrite it.

What a saved-tensor hook has put in other memory is left as it is, and is not kept alive here.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from .copies import Copy, Place, has_values, unseen, whole_copy
from .watching import Slot, Watched


class Copied:
    """One exposed tensor, of one call of a graph."""

    is_recorded = True

    def __init__(self, tensor: Tensor, slot: Slot, *, has_hooks: bool) -> None:
        self._storage, self._place = weakref.ref(tensor.untyped_storage()), Place.of(tensor)
        self._copy = Copy(tensor.untyped_storage(), slot.read_of(tensor))
        self._eager_parts = slot.exposure.eager_parts or ()
        with unseen():  # the tensor itself may be given other `.data`
            self._alias = None if has_hooks else tensor.detach()

    def for_backward(self, tensor: Tensor) -> Tensor:
        """What the backward pass is to read instead of the tensor that autograd has unpacked."""
        saved = tensor if self._alias is None else self._alias
        is_in_place = saved.untyped_storage() is self._storage() and Place.of(saved) == self._place
        if is_in_place and (has_values(saved) or not self._eager_parts):
            return self._copy.instead_of(saved, but_for=self._eager_parts)
        return tensor


class QuicklyCopied:
    """The same in less time, for a small tensor that is exposed as a whole."""

    __slots__ = ("_address", "_old", "_tensor")
    is_recorded = True

    def __init__(self, tensor: Tensor, *, has_hooks: bool) -> None:
        self._old = whole_copy(tensor)
        self._address = tensor.data_ptr() if has_hooks else None
        self._tensor = weakref.ref(tensor) if has_hooks else None

    def for_backward(self, tensor: Tensor) -> Tensor:
        if self._tensor is None or self._address == tensor.data_ptr():
            return self._old
        original = self._tensor()  # the hooks may have passed it on, and it got other `.data`
        is_original = original is not None and original.data_ptr() == tensor.data_ptr()
        return self._old if is_original and tensor.shape == self._old.shape else tensor


Record = QuicklyCopied | Copied | Watched
