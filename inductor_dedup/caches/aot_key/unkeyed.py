"""Describes what AOTAutograd reads besides a graph, and that some release leaves out of its key."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...support.dispatch import is_custom_op
from ...support.patching import find
from ...support.tensors import storage_of
from ...support.torch_state import state_that_chooses_ops
from ...tracing.graphs import described_results, nodes_of, op_definition, schema_and_tags
from ...values.identities import digest
from ..key_parts import key_of

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.schemas import AOTConfig


_PLAIN = (torch.Tensor, torch.nn.Parameter, find("torch._subclasses:FakeTensor"))


class Tie(NamedTuple):
    """How an input is related to the others."""

    tensor: int  # the first input that is this very tensor
    storage: int  # the first input that is in its storage
    offset: str


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout == torch.strided


def ties_between(inputs: Sequence[Any]) -> tuple[Tie, ...] | None:
    """Which inputs are one tensor or share memory, and where. None if one is a tensor subclass."""
    first: dict[Hashable, int] = {}
    ties = []
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            if not is_plain(value):
                return None
            same = first.setdefault(("tensor", id(value)), index)
            shares = first.setdefault(("storage", storage_of(value)), index)
            ties.append(Tie(same, shares, str(value.storage_offset())))
    return tuple(ties)


def _place_in_autograd(tensor: torch.Tensor) -> tuple[Any, ...]:
    grad_dtype = getattr(tensor, "grad_dtype", None) if tensor.is_leaf else None
    return tensor.is_leaf, tensor._base is not None, grad_dtype


def _custom_op(node: Node) -> tuple[Any, ...]:
    """All that AOTAutograd learns of an op that it does not open: its schema and its results."""
    op = op_definition(node.target)._opoverload
    return *schema_and_tags(op), node.is_impure(), described_results(node)


def key(gm: GraphModule, inputs: Sequence[Any], config: AOTConfig) -> str:
    """What to add to stock's key of a graph that ``refusals.check`` has passed."""
    nodes = list(nodes_of(gm))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    notes = [(at, node.meta["custom"]) for at, node in enumerate(nodes) if node.meta.get("custom")]
    return key_of(
        "a graph that stock would bypass",
        global_state=state_that_chooses_ops(),
        ties=digest(ties_between(inputs)),
        autograd=digest(list(map(_place_in_autograd, tensors))),
        static_inputs=digest(config.static_input_indices),
        decomposed=digest(sorted(map(str, config.decompositions or ()))),
        annotations=notes,
        custom_ops=[_custom_op(node) for node in nodes if is_custom_op(node.target)],
    )
