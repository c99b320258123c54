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
from .copies import Copy, Place, has_values, unseen
from .marks import Exposure


@dataclass
class Slot:
    """One exposed tensor of a graph, over all its calls."""

    exposure: Exposure
    gets_written: bool = False
    """Whether an earlier backward pass found it written. Each forward pass then takes a copy."""

    def read_of(self, tensor: Tensor) -> Place:
        """The place in its storage that the backward pass may read."""
        return Place.around(tensor) if self.exposure.reads_beyond else Place.holding(tensor)

    def checksum(self, tensor: Tensor) -> Checksum:
        """Of the exposed parts alone, if they are known. The program may write the rest."""
        storage, start = tensor.untyped_storage(), tensor.storage_offset()
        with unseen():
            parts = [part.within(storage, start) for part in self.exposure.exposed_parts or ()]
            return Checksum(parts or [self.read_of(tensor).within(storage)])

    def check_unchanged(self, before: Checksum, tensor: Tensor, writer: str) -> None:
        if before.matches(self.checksum(tensor)):
            return
        self.gets_written = True
        raise RuntimeError(
            f"A compiled graph's backward pass needs one of its inputs or results, of shape "
            f"{list(tensor.shape)} and {tensor.dtype}, which {writer} has changed "
            "since the forward pass. inductor_dedup cannot be sure of the old values. "
            "Pass the graph a clone of that tensor or, if it is a result, overwrite a clone."
        )


class Watched:
    """One exposed tensor, of one call of a graph."""

    def __init__(self, tensor: Tensor, slot: Slot) -> None:
        storage = tensor.untyped_storage()
        self._slot = slot
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(storage)
        self._address, self._place = storage.data_ptr(), Place.of(tensor)
        self._read = slot.read_of(tensor)
        self._checksum: Checksum | None = None
        self._copy: Copy | None = None
        self._writer: str | None = None
        self._others = watched.get(self._storage) or weakref.WeakSet()
        self._others.add(self)
        watched[self._storage] = self._others

    @property
    def is_recorded(self) -> bool:
        """Whether anything is known of the values that it had."""
        return bool(self._copy or self._checksum)

    def take_checksum(self, tensor: Tensor) -> None:
        self._checksum = self._slot.checksum(tensor)

    def before_write(self, storage: UntypedStorage, writer: str) -> None:
        if self._address == storage.data_ptr():  # or a graph has freed that memory
            self._copy = self._copy or Copy(storage, self._read)
            self._writer = writer

    def for_backward(self, tensor: Tensor) -> Tensor:
        """What the backward pass is to read instead of the tensor that autograd has unpacked."""
        if not self.is_recorded or not has_values(tensor):
            return tensor
        if not self.is_in_place(tensor):  # a hook has moved it, or it was given other `.data`
            if self._checksum and tensor.shape == self._place.sizes and tensor is self._tensor():
                self._check_unchanged(self._checksum, tensor)
            return tensor
        self._slot.gets_written |= bool(self._writer)
        if self._copy is None:
            self._check_unchanged(cast(Checksum, self._checksum), tensor)
            return tensor
        parts = self._slot.exposure.eager_parts
        of_old = self._slot.checksum(self._copy.instead_of(tensor))
        if self._checksum is None or parts is None:  # then it has to be what stock would read
            self._check_unchanged(self._checksum or of_old, tensor)
        elif not self._checksum.matches(of_old):  # a hidden write came before the copy
            self._check_unchanged(self._checksum, tensor)
            return tensor
        return tensor if parts is None else self._copy.instead_of(tensor, but_for=parts)

    def copy_now(self, tensor: Tensor) -> Tensor:
        return Copy(tensor.untyped_storage(), self._read).instead_of(tensor)

    def is_in_place(self, tensor: Tensor) -> bool:
        """Whether it has been neither moved nor freed."""
        is_same = tensor.untyped_storage() is self._storage() and Place.of(tensor) == self._place
        return is_same and has_values(tensor)

    def _check_unchanged(self, before: Checksum, tensor: Tensor) -> None:
        writer = self._writer or "something other than a Triton kernel"
        self._slot.check_unchanged(before, tensor, writer)


watched: weakref.WeakValueDictionary[weakref.ref[UntypedStorage], weakref.WeakSet[Watched]]
watched = weakref.WeakValueDictionary()
"""By storage, the tensors that have no copy yet, and whose backward pass is yet to run."""


def is_watched(tensor: Tensor) -> bool:
    return weakref.ref(tensor.untyped_storage()) in watched


def before_write(tensor: Tensor, writer: str) -> None:
    """Copy what is watched in the storage of ``tensor``. A kernel may write any of that storage."""
    storage = tensor.untyped_storage()
    for saved in list(watched.pop(weakref.ref(storage), ())):
        saved.before_write(storage, writer)
