"""Keeps results apart that a graph inside an ``autograd.Function`` would give as one object.

After a graph break, Dynamo compiles pieces of a Function's ``forward``. For ``y, y.detach()``,
Inductor's code returns one tensor twice. Autograd knows a result by its object, so both gradients
would go to the later one, and a mark on either would act on both.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..support.patching import find
from ..support.tensors import storage_if_any

_is_forward_mode_on = find("torch:_C._is_fwd_grad_enabled")


def _has_aliases(values: Sequence[Any]) -> bool:
    """Whether two of these fake tensors are other objects for the very same elements."""
    tensors = {id(each): each for each in values if storage_if_any(each) is not None}.values()
    places = {(storage_if_any(t), str((t.shape, t.stride(), t.storage_offset()))) for t in tensors}
    return len(places) < len(tensors)


def identities_of(gm: GraphModule) -> list[int]:
    """For each result, the first that is the same object in eager mode. Empty if none matter.

    No guard keeps a graph that was compiled under ``no_grad`` from running in a Function later.
    """
    is_in_a_function = not _is_forward_mode_on()  # which autograd turns off for a `forward`
    if torch.is_inference_mode_enabled() or (torch.is_grad_enabled() and not is_in_a_function):
        return []
    nodes = gm.graph.output_node().args[0]
    values = [getattr(node, "meta", {}).get("example_value") for node in nodes]
    if len(values) < 2 or not (is_in_a_function or _has_aliases(values)):
        return []
    first: dict[int, int] = {}
    return [first.setdefault(id(value), place) for place, value in enumerate(values)]


def kept_apart(compiled: Callable[..., Any], identities: Sequence[int]) -> Callable[..., Any]:
    """``compiled``, with a detached alias wherever it gives one tensor for two."""

    def call(*arguments: Any) -> list[Any]:
        results = list(compiled(*arguments))
        owners: dict[int, int] = {}
        for place, (result, first) in enumerate(zip(results, identities, strict=True)):
            is_plain = isinstance(result, torch.Tensor) and not result.requires_grad
            if is_plain and owners.setdefault(id(result), first) != first:
                results[place] = result.detach() if first == place else results[first]
        return results

    return call if identities else compiled
