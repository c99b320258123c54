"""Tells whether a tensor's bytes have changed, with little memory however large it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .copies import unseen

_PIECE_BYTES = 4 << 20  # a piece needs 17 times that while it is summed


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Cut by sizes alone, so that a copy with other strides is cut alike."""
    if values.nbytes <= _PIECE_BYTES:
        yield values.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        return
    for half in values.chunk(2, dim=values.shape.index(max(values.shape))):
        yield from _pieces(half)


class Checksum:
    """Each byte times a random weight, summed. Other bytes match less than once in 2**56."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        device = parts[0].device
        generator = torch.Generator(device).manual_seed(0)  # the program's are untouched
        count = min(max(part.nbytes for part in parts), _PIECE_BYTES)
        with unseen():
            weights = torch.randint(2**62, (count,), generator=generator, device=device)
            pieces = (piece for part in parts for piece in _pieces(part))
            self._sums = torch.stack([(piece * weights[: len(piece)]).sum() for piece in pieces])

    def matches(self, other: Checksum) -> bool:
        """This waits for the GPU."""
        with unseen():
            return bool(torch.equal(self._sums, other._sums))
