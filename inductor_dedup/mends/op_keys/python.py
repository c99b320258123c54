"""Describes the user's Python that AOTAutograd will trace behind a graph's ops.

That is the body of each ``triton_op``, and the backward formula of each op that is differentiated.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...support.dispatch import DEFINITIONS, OPS, TORCHS_OPS
from ...support.inspecting import home_of
from ...support.origins import is_users
from ...tracing.graphs import overloads_of, results_of, triton_op_name
from ...tracing.reach import Reach, TooLargeError, body_of
from ...tracing.unseen_reads import has_python_kernel, unseen_reads
from ...values.identities import digest

_STATE_IN_NO_KEY = ("torch.distributed", "torch.backends", "torch._dynamo", "torch._inductor")


class UnlistedError(Exception):
    """No key can stand for the code. The message says what it does."""


class Python(NamedTuple):
    kernels: list[Any]  # that the formulas could launch
    facts: list[str]


def _may_be_differentiated(node: Node) -> bool:
    return any(getattr(each, "requires_grad", False) for each in results_of(node))


def _obstacles(reach: Reach) -> Iterator[str]:
    yield from unseen_reads(reach)
    homes = (str(home_of(value)) for value in reach.values)
    yield from (f"uses {home}" for home in homes if home.startswith(_STATE_IN_NO_KEY))


def _torchs_state() -> object:
    """What such code may ask torch, and that stock leaves out of its key."""
    autocast = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    return torch.get_default_dtype(), torch.get_default_device(), autocast


def _ops_of(nodes: Iterable[Node]) -> list[str]:
    """The qualified names of those that are not torch's own."""
    targets = dict.fromkeys(node.target for node in nodes if isinstance(node.target, OPS))
    return [op for each in targets for op in overloads_of(each) if not op.startswith(TORCHS_OPS)]


def python_behind(nodes: Sequence[Node]) -> Python:
    """Raises ``UnlistedError`` if that code could read something which we cannot list."""
    derived = _ops_of(filter(_may_be_differentiated, nodes))
    for op in derived:
        if op not in DEFINITIONS and has_python_kernel(op, "Autograd"):
            raise UnlistedError(f"is the formula of {op}, which `custom_op` did not make")
    ops = _ops_of(nodes)
    for op in ops:
        if has_python_kernel(op, "CompositeImplicit"):
            raise UnlistedError(f"is the composite kernel of {op}, which we cannot find")
    called = filter(None, map(DEFINITIONS.get, ops))
    bodies = Reach(opens_kernels=False)  # Dynamo has seen their launches as they were completed
    formulas = Reach()
    try:
        bodies.add(*(body_of(op) for op in called if triton_op_name(op._opoverload)))
        for op in filter(None, map(DEFINITIONS.get, derived)):
            formulas.add(op._backward_fn, op._setup_context_fn)
    except TooLargeError:
        raise UnlistedError("reaches too much") from None
    if not any(is_users(home_of(value)) for value in (*bodies.values, *formulas.values)):
        return Python([], [])
    for obstacle in (*_obstacles(bodies), *_obstacles(formulas)):
        raise UnlistedError(obstacle)
    return Python(formulas.kernels, [digest((bodies.facts, formulas.facts, _torchs_state()))])
