"""Describes the user's Python that AOTAutograd will trace behind a graph's ops.

That is the body of each ``triton_op``, and the backward formula of each op that is differentiated.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ...support.dispatch import DEFINITIONS, TORCHS_OPS
from ...support.inspecting import home_of
from ...support.origins import is_users
from ...support.torch_state import state_that_code_may_ask_for
from ...tracing.graphs import is_under_a_transform, results_of, triton_op_name
from ...tracing.reach import Reach, TooLargeError, body_of
from ...tracing.unseen_reads import hides_python, unseen_reads
from ...values.identities import digest
from .declarations import custom_ops_at, declaration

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


def _ops_of(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(op for node in nodes for op in custom_ops_at(node)))


def _users_rules(definition: Any) -> list[Any]:
    """Those for tensor subclasses and modes."""
    return [rule for rule in definition._torch_dispatch_fns.values() if is_users(home_of(rule))]


def python_behind(nodes: Sequence[Node]) -> Python:
    """Raises ``UnlistedError`` if that code could read something which we cannot list."""
    calls = list(filter(custom_ops_at, nodes))
    for node in filter(is_under_a_transform, calls):
        raise UnlistedError(f"is the rule of {node.target} for a torch.func transform")
    ops = _ops_of(calls)
    for op in filter(hides_python, ops):
        raise UnlistedError(f"is a kernel of {op}, which we cannot find")
    derived = _ops_of(filter(_may_be_differentiated, calls))
    bodies = Reach(opens_kernels=False)  # Dynamo has seen their launches as they were completed
    formulas = Reach()
    try:
        for op in filter(None, map(DEFINITIONS.get, ops)):
            bodies.add(body_of(op) if triton_op_name(op._opoverload) else None, _users_rules(op))
        for op in filter(None, map(DEFINITIONS.get, derived)):
            formulas.add(op._backward_fn, op._setup_context_fn)
    except TooLargeError:
        raise UnlistedError("reaches too much") from None
    if not any(is_users(home_of(value)) for value in (*bodies.values, *formulas.values)):
        return Python([], [])
    for obstacle in (*_obstacles(bodies), *_obstacles(formulas)):
        raise UnlistedError(obstacle)
    inner = [op for op in (*bodies.ops, *formulas.ops) if not op.startswith(TORCHS_OPS)]
    facts = bodies.facts, formulas.facts, list(map(declaration, inner))
    return Python(formulas.kernels, [digest((facts, state_that_code_may_ask_for()))])
