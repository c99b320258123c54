"""Describes the user's Python that AOTAutograd will trace behind a graph's ops.

That is the body of each ``triton_op``, and the backward formula of each op that is differentiated.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...support.inspecting import home_of
from ...support.origins import is_users
from ...tracing.graphs import op_definition, triton_op_name
from ...tracing.reach import Reach, TooLargeError, body_of
from ...tracing.unseen_reads import unseen_reads
from ...values.identities import digest

log = logging.getLogger(__name__)

_STATE_IN_NO_KEY = ("torch.distributed", "torch.backends", "torch._dynamo", "torch._inductor")


class Python(NamedTuple):
    kernels: list[Any]  # that the formulas could launch
    facts: list[str]


def _may_be_differentiated(node: Node) -> bool:
    results = tree_leaves(node.meta.get("example_value", node.meta.get("val")))
    return any(getattr(each, "requires_grad", False) for each in results)


def _obstacles(reach: Reach) -> Iterator[str]:
    yield from unseen_reads(reach)
    homes = (str(home_of(value)) for value in reach.values)
    yield from (f"uses {home}" for home in homes if home.startswith(_STATE_IN_NO_KEY))


def python_behind(nodes: Sequence[Node]) -> Python | None:
    """None if that code could read something which we cannot list."""
    calls = [node for node in nodes if op_definition(node.target)]
    opened = {op_definition(call.target): None for call in calls if triton_op_name(call.target)}
    derived = {op_definition(call.target): None for call in calls if _may_be_differentiated(call)}
    bodies = Reach(opens_kernels=False)  # Dynamo has seen their launches as they were completed
    formulas = Reach()
    try:
        bodies.add(*map(body_of, opened))
        formulas.add(*((op._backward_fn, op._setup_context_fn) for op in derived))
    except TooLargeError:
        log.debug("the code behind an op reaches too much")
        return None
    if not any(is_users(home_of(value)) for value in (*bodies.values, *formulas.values)):
        return Python([], [])  # torch's own ops are in its key
    for obstacle in (*_obstacles(bodies), *_obstacles(formulas)):
        log.debug("the code behind an op %s", obstacle)
        return None
    return Python(formulas.kernels, [digest((bodies.facts, formulas.facts))])
