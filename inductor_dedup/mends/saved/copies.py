"""Copies a saved tensor just before it is overwritten, and hands the copy out in its layout."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...support.patching import find

_hiding_from_modes = find("torch:_C._DisableTorchDispatch")
_hiding_from_transforms = find("torch:_C._DisableFuncTorch")
_set_conj, _set_neg = find("torch:_C._set_conj"), find("torch:_C._set_neg")


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    address: int  # of the storage
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        address = tensor.untyped_storage().data_ptr()
        return cls(address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """The program's own modes, such as a selective checkpoint's, are not to count our ops."""
    with (
        _hiding_from_modes(),
        _hiding_from_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _elements(storage: UntypedStorage, place: Place) -> Tensor:
    """A copy that has neither the gaps of the tensor nor its broadcast repeats."""
    steps = zip(place.sizes, place.strides, strict=True)
    sizes = [size if stride else min(size, 1) for size, stride in steps]
    view = torch.empty(0, dtype=place.dtype, device=storage.device)
    return view.set_(storage, place.offset, sizes, place.strides).clone()


class Copy:
    """The values that one place had. It keeps no storage alive, and is of no use without that."""

    def __init__(self, storage: UntypedStorage, place: Place) -> None:
        with _unseen():
            values = _elements(storage, place)
        self._values = weakref.WeakKeyDictionary({storage: values})
        self._stream = torch.cuda.current_stream(values.device) if values.is_cuda else None

    def instead_of(self, tensor: Tensor) -> Tensor:
        """``tensor`` with the old values. It comes back as it is if a hook has moved it."""
        if (old := self._values.get(tensor.untyped_storage())) is None:
            return tensor
        if self._stream and self._stream != (stream := torch.cuda.current_stream(old.device)):
            stream.wait_stream(self._stream)
            old.record_stream(stream)
        with _unseen():
            if old.stride() != tensor.stride():
                old = old.new_empty_strided(old.shape, tensor.stride()).copy_(old)
            old = old.as_strided(tensor.shape, tensor.stride()).detach()
        _set_conj(old, tensor.is_conj())
        _set_neg(old, tensor.is_neg())
        return old.requires_grad_(tensor.requires_grad)  # by which torch refuses a double backward
