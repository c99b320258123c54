"""Watches a large exposed tensor from a graph's forward pass to its backward pass.

It is copied just before a write that we see. Other writes are hidden from us, such as a
collective's, and one of those may have come first. So that copy is used only if a checksum from the
forward pass proves it right. Where neither it nor the tensor is, the backward pass raises an error.
No tensor is kept alive meanwhile.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import cast

from torch import Tensor, UntypedStorage

from .checksums import Checksum
from .copies import Copy, Place, has_values, quick_copy
from .marks import Exposure


@dataclass
class Slot:
    """One exposed tensor of a graph, over all its calls."""

    exposure: Exposure
    gets_written: bool = (
        False  # before an earlier backward pass, so each forward pass now takes a copy
    )

    def read_of(self, tensor: Tensor) -> Place:
        """The place in its storage that the backward pass may read."""
        return Place.around(tensor) if self.exposure.reads_beyond else Place.holding(tensor)


class Saved:
    """One exposed tensor, of one call of a graph."""

    def __init__(self, tensor: Tensor, slot: Slot, *, copied: bool, has_hooks: bool) -> None:
        storage = tensor.untyped_storage()
        self._slot = slot
        self._has_hooks = has_hooks
        self._storage, self._address = weakref.ref(storage), storage.data_ptr()
        self._place = Place.of(tensor)
        self._read = slot.read_of(tensor)
        self._checksum: Checksum | None = None
        self._writer = "something other than a Triton kernel"
        self._is_written = self._is_handed_on = False
        self._copy = Copy(storage, self._read) if copied else None
        self._is_copy_proven = copied
        if not copied:
            self._others = watched.get(self._storage) or weakref.WeakSet()
            self._others.add(self)
            watched[self._storage] = self._others

    @property
    def is_recorded(self) -> bool:
        """Whether anything is known of the values that it had."""
        return bool(self._copy or self._checksum)

    def take_checksum(self, tensor: Tensor) -> None:
        self._checksum = Checksum.at(tensor.untyped_storage(), self._read)

    def before_write(self, storage: UntypedStorage, writer: str) -> None:
        if self._address == storage.data_ptr():  # or a graph has freed that memory
            self._copy = self._copy or Copy(storage, self._read)
            self._writer = writer
            self._is_written = True
            self._slot.gets_written |= self._is_handed_on

    def for_backward(self, tensor: Tensor) -> Tensor:
        """What the backward pass is to read instead of the tensor that autograd has unpacked."""
        if not self.is_recorded:
            return tensor
        if self._has_moved(tensor):
            if self._checksum and not self._has_hooks and has_values(tensor):  # by `.data = ...`
                self._check_unchanged(self._checksum, tensor)
            return tensor
        self._slot.gets_written |= self._is_written
        storage, parts = tensor.untyped_storage(), self._slot.exposure.eager_parts
        if parts is not None and (proven := self._proven_copy(storage)):
            return proven.instead_of(tensor, but_for=parts)
        before = self._checksum or Checksum(cast(Copy, self._copy).values(storage))
        self._check_unchanged(before, tensor)
        if parts is not None and self._copy and not self._checksum:  # so the two are equal, but
            return self._copy.instead_of(tensor, but_for=parts)  # another stream may yet write
        return tensor

    def for_later(self, tensor: Tensor) -> Tensor:
        """As ``for_backward``, where more may be written before the result is read."""
        self._is_handed_on = True
        if not self._copy and not self._has_moved(tensor):
            self._copy = Copy(tensor.untyped_storage(), self._read)
        return self.for_backward(tensor)

    def _has_moved(self, tensor: Tensor) -> bool:
        """Whether other memory has been put in its place, or its own is freed."""
        is_same = tensor.untyped_storage() is self._storage() and Place.of(tensor) == self._place
        return not (is_same and has_values(tensor))

    def _proven_copy(self, storage: UntypedStorage) -> Copy | None:
        if self._copy and self._checksum and not self._is_copy_proven:
            self._is_copy_proven = self._checksum.matches(Checksum(self._copy.values(storage)))
        return self._copy if self._is_copy_proven else None

    def _check_unchanged(self, before: Checksum, tensor: Tensor) -> None:
        if before.matches(Checksum.at(tensor.untyped_storage(), self._slot.read_of(tensor))):
            return
        self._slot.gets_written = True
        raise RuntimeError(
            f"A compiled graph's backward pass needs one of its inputs or results, of shape "
            f"{list(self._place.sizes)} and {self._place.dtype}, which {self._writer} has changed "
            "since the forward pass. inductor_dedup cannot be sure of the old values. "
            "Pass the graph a clone of that tensor or, if it is a result, overwrite a clone."
        )


class Copied:
    """As a ``Saved`` that was copied in the forward pass, for a plain tensor and in less time."""

    __slots__ = ("_address", "_old")
    is_recorded = True

    def __init__(self, tensor: Tensor, *, has_hooks: bool) -> None:
        self._old = quick_copy(tensor)
        self._address = tensor.data_ptr() if has_hooks else None

    def for_backward(self, tensor: Tensor) -> Tensor:
        """What a hook has put in other memory is left as it is."""
        return self._old if self._address in (None, tensor.data_ptr()) else tensor

    for_later = for_backward


watched: weakref.WeakValueDictionary[weakref.ref[UntypedStorage], weakref.WeakSet[Saved]]
watched = weakref.WeakValueDictionary()
"""By storage, the tensors that have no copy yet, and whose backward pass is yet to run."""


def is_watched(tensor: Tensor) -> bool:
    return weakref.ref(tensor.untyped_storage()) in watched


def before_write(tensor: Tensor, writer: str) -> None:
    """Copy what is watched in the storage of ``tensor``. A kernel may write any of that storage."""
    storage = tensor.untyped_storage()
    for saved in list(watched.pop(weakref.ref(storage), ())):
        saved.before_write(storage, writer)
