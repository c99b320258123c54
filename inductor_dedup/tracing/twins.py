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

_is_forward_mode_on = find("torch:_C._is_fwd_grad_enabled")


def _is_inside_a_function() -> bool:
    """Autograd turns forward mode off for a Function's ``forward``. So does inference mode."""
    return not _is_forward_mode_on() and not torch.is_inference_mode_enabled()


def identities_of(gm: GraphModule) -> list[int]:
    """For each result, the first that is the same object in eager mode. Empty if none matter."""
    if not _is_inside_a_function() or len(nodes := gm.graph.output_node().args[0]) < 2:
        return []
    first: dict[int, int] = {}
    values = (getattr(node, "meta", {}).get("example_value") for node in nodes)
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
