"""Copies an exposed tensor in the forward pass. Anything may then overwrite it.

What a saved-tensor hook has put in other memory is left as it is.
Its old memory is kept no longer than the tensor that the hook was given.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from .copies import Copy, Place, has_values, quick_copy, unseen
from .watching import Slot, Watched


def _is_passed_through(original: Tensor | None, unpacked: Tensor, sizes: Sequence[int]) -> bool:
    """Whether the hooks gave back the tensor that they got, perhaps with other ``.data`` by now."""
    is_same = original is not None and original.untyped_storage() is unpacked.untyped_storage()
    return is_same and unpacked.shape == sizes


class Copied:
    """One exposed tensor, of one call of a graph."""

    is_recorded = True

    def __init__(self, tensor: Tensor, slot: Slot, *, has_hooks: bool) -> None:
        self._storage, self._place = weakref.ref(tensor.untyped_storage()), Place.of(tensor)
        self._copy = Copy(tensor.untyped_storage(), slot.read_of(tensor))
        self._eager_parts = slot.exposure.eager_parts or ()
        self._has_hooks = has_hooks
        with unseen():  # the tensor itself may be given other `.data`
            self._alias = alias = [tensor.detach()]
        self._tensor = weakref.ref(tensor, (lambda _: alias.clear()) if has_hooks else None)

    def for_backward(self, tensor: Tensor) -> Tensor:
        """What the backward pass is to read instead of the tensor that autograd has unpacked."""
        original = self._tensor()  # which keeps the alias
        is_ours = not self._has_hooks or _is_passed_through(original, tensor, self._place.sizes)
        saved = self._alias[0] if is_ours else tensor
        is_in_place = saved.untyped_storage() is self._storage() and Place.of(saved) == self._place
        if is_in_place and (has_values(saved) or not self._eager_parts):
            return self._copy.instead_of(saved, but_for=self._eager_parts)
        return tensor


class QuicklyCopied:
    """The same in less time, for a plain tensor that is exposed as a whole."""

    __slots__ = ("_address", "_old", "_tensor")
    is_recorded = True

    def __init__(self, tensor: Tensor, *, has_hooks: bool) -> None:
        self._old = quick_copy(tensor)
        self._address = tensor.data_ptr() if has_hooks else None
        self._tensor = weakref.ref(tensor)

    def for_backward(self, tensor: Tensor) -> Tensor:
        if self._address is None or self._address == tensor.data_ptr():
            return self._old
        return self._old if _is_passed_through(self._tensor(), tensor, self._old.shape) else tensor


Record = QuicklyCopied | Copied | Watched
