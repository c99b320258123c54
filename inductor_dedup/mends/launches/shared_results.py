"""Finds results that share memory in a way that takes a gradient past a Function's ``backward``.

AOTAutograd makes a result that is a view again after the graph, from an input or from its base.
If a Function lay between the two, as in ``Reverse.apply(x).view(-1)``, its ``backward`` is skipped.
And Inductor gives two results of a Function that have the same elements as one, with one gradient.

It reads the history that autograd keeps for Dynamo's fake tensors.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ...support.tensors import grad_fn_of, storage_of
from .twins import elements_of

Edge = tuple[Any, int]
"""A node of autograd's, and which of its results."""

_NO_EDGE = (None, 0)
_SPLITS = ("SplitBackward", "SplitWithSizesBackward", "UnbindBackward")


def _edge_of(tensor: torch.Tensor) -> Edge:
    node = grad_fn_of(tensor)
    return _NO_EDGE if node is None else (node, tensor.output_nr)


def _history(tensor: torch.Tensor, until: Edge) -> Iterator[Edge]:
    """Back through each op's first input, which for a view is its source."""
    edge = _edge_of(tensor)
    while edge != until and edge[0] is not None:
        yield edge
        edge = next(iter(edge[0].next_functions), _NO_EDGE)


def _function_behind(tensor: torch.Tensor, until: Edge = _NO_EDGE) -> Edge | None:
    return next((e for e in _history(tensor, until) if isinstance(e[0], BackwardCFunction)), None)


def _is_from_a_split(tensor: torch.Tensor) -> bool:
    """AOTAutograd leaves the results of an op with several views as they are."""
    views = _history(tensor, until=_edge_of(tensor._base)) if tensor._base is not None else ()
    return any(type(node).__name__.startswith(_SPLITS) for node, _ in views)


def _made_alone(aliases: list[Any]) -> int:
    return sum(not _is_from_a_split(each) for each in aliases)


def _skips_from_an_input(aliases: list[Any]) -> bool:
    """AOTAutograd does know a Function's own result there, but not a view of it."""
    views = (each for each in aliases if each._base is not None)
    is_skipped = any(_function_behind(each) not in (None, _edge_of(each)) for each in views)
    return is_skipped and _made_alone(aliases) > 0


def _skips_from_a_base(aliases: list[Any]) -> bool:
    """A view that shares its memory with no other result stays as it is."""
    views = (each for each in aliases if each._base is not None and each._base.requires_grad)
    is_skipped = any(_function_behind(each, until=_edge_of(each._base)) for each in views)
    return is_skipped and _made_alone(aliases) > 1


def _has_twins(aliases: list[Any]) -> bool:
    """Whether two of them, or of their bases, have one place and gradients for two results."""
    edges = defaultdict(set)
    for each in (*aliases, *(each._base for each in aliases if each._base is not None)):
        made_by = _edge_of(each if each._base is None else each._base)
        if edge := _function_behind(each, until=made_by):
            edges[elements_of(each)].add(edge)
        elif isinstance(made_by[0], BackwardCFunction):
            edges[elements_of(each)].add(made_by)
    return any(len(alike) > 1 for alike in edges.values())


def lose_a_gradient(results: Iterable[torch.Tensor], of_inputs: Container[int | None]) -> bool:
    """``results`` are a graph's fake tensors, and ``of_inputs`` its inputs' storages."""
    by_storage = defaultdict(list)
    for result in results:
        by_storage[storage_of(result)].append(result)
    return any(
        _skips_from_an_input(aliases)
        if storage in of_inputs
        else len(aliases) > 1 and (_skips_from_a_base(aliases) or _has_twins(aliases))
        for storage, aliases in by_storage.items()
    )
