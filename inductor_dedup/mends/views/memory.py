"""Says where tensors lie in memory, and whether two of them have a byte in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...support.patching import find
from ...support.tensors import certainly, storage_of

_SHAPES = "torch.fx.experimental.symbolic_shapes"
_DependsOnData = find(f"{_SHAPES}:GuardOnDataDependentSymNode")
_SEARCH_LIMIT = 10_000  # steps; slices of one tensor take a few for each dimension


class Place(NamedTuple):
    """Where a tensor lies in its storage, in bytes. The bytes of an element are a dimension."""

    start: Any
    steps: list[tuple[Any, Any]]  # the size and stride of each dimension

    @property
    def end(self) -> Any:
        return self.start + 1 + sum((size - 1) * stride for size, stride in self.steps)


def place_of(tensor: torch.Tensor, number: Callable[[Any], Any] = lambda n: n) -> Place:
    """Where a tensor lies. ``number`` may turn each symbolic size and offset into an int."""
    width = tensor.element_size()
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    steps = [(number(size), number(stride) * width) for size, stride in dimensions]
    return Place(number(tensor.storage_offset()) * width, [*steps, (width, 1)])


def may_overlap(a: Place, b: Place) -> bool:
    """Whether two places in one storage may have a byte in common. False is certain.

    Comparing their ends is not enough: the column blocks of one matrix interleave, and are apart.
    With symbolic sizes, the answer adds the guards that keep it true.
    """
    try:
        if any(certainly(size == 0) for size, _ in a.steps + b.steps):
            return False
        if a.end <= b.start or b.end <= a.start:
            return False
        return _can_reach(b.start - a.start, _moves(a, b))
    except _DependsOnData:
        return True


class _Move(NamedTuple):
    """A stride, and how often it may be taken: forwards in one tensor, backwards in the other."""

    stride: Any
    forwards: Any
    backwards: Any


def _moves(a: Place, b: Place) -> list[_Move]:
    """One move for each distinct stride, the longest first."""
    each = [_Move(stride, size - 1, 0) for size, stride in a.steps]
    each += [_Move(stride, 0, size - 1) for size, stride in b.steps]
    moves: list[_Move] = []
    for move in sorted(each, key=lambda move: move.stride, reverse=True):
        if moves and moves[-1].stride == move.stride:
            last = moves.pop()
            move = _Move(
                move.stride, move.forwards + last.forwards, move.backwards + last.backwards
            )
        if move.stride != 0:
            moves.append(move)
    return moves


def _can_reach(distance: Any, moves: list[_Move]) -> bool:
    """Whether the moves can add up to ``distance``. True also if the search grows too long."""
    pending = [(distance, 0)]
    tried = 0
    while pending:
        left, depth = pending.pop()
        move = moves[depth]
        ahead = sum(later.stride * later.forwards for later in moves[depth + 1 :])
        behind = sum(later.stride * later.backwards for later in moves[depth + 1 :])
        fewest = max(-move.backwards, -((ahead - left) // move.stride))
        most = min(move.forwards, (left + behind) // move.stride)
        if fewest > most:
            continue
        if depth == len(moves) - 1:
            return True
        count = int(most - fewest + 1)
        tried += count
        if tried > _SEARCH_LIMIT:
            return True
        pending += [(left - (fewest + i) * move.stride, depth + 1) for i in range(count)]
    return False


def sharing_groups(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """For each storage that several of these tensors lie in, their positions."""
    groups: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault(storage_of(tensor), []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def overlapping_pairs(places: dict[int, Place]) -> list[tuple[int, int]]:
    """The keys of each two places that may overlap. All are in one storage, and none is symbolic.

    Only neighbours are compared, so a flat buffer of many parameters takes no quadratic time.
    """
    pairs = []
    ends = {key: place.end for key, place in places.items()}
    unfinished: list[int] = []
    for key in sorted(places, key=lambda key: places[key].start):
        unfinished = [other for other in unfinished if ends[other] > places[key].start]
        for other in unfinished:
            if may_overlap(places[other], places[key]):
                pairs.append((min(key, other), max(key, other)))
        unfinished.append(key)
    return sorted(pairs)
