"""Copies a saved tensor, and hands the copy out in that tensor's layout."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...support.patching import find
from ...support.tensors import span

_Fake = find("torch._subclasses:FakeTensor")
_hiding_from_modes = find("torch:_C._DisableTorchDispatch")
_hiding_from_transforms = find("torch:_C._DisableFuncTorch")
_set_conj, _set_neg = find("torch:_C._set_conj"), find("torch:_C._set_neg")


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The program's own modes, such as a selective checkpoint's, are not to count our ops."""
    with (
        _hiding_from_modes(),
        _hiding_from_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def has_values(tensor: Tensor) -> bool:
    """Dynamo runs the parts of a graph that it has split for DDP on fake tensors."""
    return (
        not (isinstance(tensor, _Fake) or tensor.is_meta) and tensor.untyped_storage().nbytes() > 0
    )


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        return cls(tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def holding(cls, tensor: Tensor) -> Place:
        """Its own, unless its elements overlap so much that all the memory between is less."""
        place = cls.of(tensor)
        if tensor.is_contiguous() or (between := span(tensor)) >= math.prod(place._distinct()):
            return place
        return place._replace(sizes=(between,), strides=(1,))

    @classmethod
    def around(cls, tensor: Tensor) -> Place:
        """All of its storage."""
        return cls(0, (tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), tensor.dtype)

    def _distinct(self) -> list[int]:
        steps = zip(self.sizes, self.strides, strict=True)
        return [size if stride else min(size, 1) for size, stride in steps]

    def within(self, storage: UntypedStorage, shift: int = 0) -> Tensor:
        """A view of the elements, without their broadcast repeats."""
        dtype = torch.uint8 if self.dtype.itemsize == 1 else self.dtype  # torch cannot copy fp4
        memory = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        return memory.as_strided(self._distinct(), self.strides, self.offset + shift)


class Copy:
    """The values that one place had. It keeps no storage alive, and is of no use without that."""

    def __init__(self, storage: UntypedStorage, place: Place) -> None:
        with unseen():
            values = place.within(storage).clone()  # which has no gaps
        self._place = place
        self._values = weakref.WeakKeyDictionary({storage: values})
        self._stream = torch.cuda.current_stream(values.device) if values.is_cuda else None

    def values(self, storage: UntypedStorage) -> Tensor:
        """The copied elements, ready for use on the current stream."""
        old = self._values[storage]
        if self._stream and self._stream != (stream := torch.cuda.current_stream(old.device)):
            stream.wait_stream(self._stream)
            old.record_stream(stream)
        return old

    def instead_of(self, tensor: Tensor, but_for: Iterable[Place] = ()) -> Tensor:
        """``tensor`` with the old values, but for some parts, which count from its start."""
        storage, start = tensor.untyped_storage(), tensor.storage_offset()
        old, offset = self.values(storage), start - self._place.offset
        with unseen():
            if old.stride() != self._place.strides:
                old = old.new_empty_strided(old.shape, self._place.strides).copy_(old)
            for part in but_for:
                new = part.within(storage, start)
                part.within(old.untyped_storage(), offset).view(new.dtype).copy_(new)
            old = old.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset).detach()
        _set_conj(old, tensor.is_conj())
        _set_neg(old, tensor.is_neg())
        return old


def whole_copy(tensor: Tensor) -> Tensor:
    """With its layout. ``clone`` does where it can, as a ``Copy`` takes several times as long."""
    if tensor.is_conj() or tensor.is_neg() or tensor.itemsize == 1 or not tensor.is_contiguous():
        return Copy(tensor.untyped_storage(), Place.holding(tensor)).instead_of(tensor)
    with _hiding_from_modes():
        return tensor.clone()


class _WithHistory(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, old: Tensor) -> Tensor:
        return old.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def with_history_of(tensor: Tensor, old: Tensor) -> Tensor:
    """Torch refuses a double backward only if that would reach its graph's tensors."""
    is_needed = torch.is_grad_enabled() and old is not tensor and tensor.requires_grad
    return _WithHistory.apply(tensor, old) if is_needed else old
