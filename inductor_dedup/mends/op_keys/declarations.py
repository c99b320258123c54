"""Describes how a graph's custom ops were declared. Stock's keys have only their names.

Both AOTAutograd and Inductor build a schema's defaults and a fake function's results into a graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from ...support.dispatch import DEFINITIONS, OPS, TORCHS_OPS, op_named
from ...tracing.graphs import described_results, overloads_of, schema_and_tags


def custom_ops_at(node: Node) -> list[str]:
    """The qualified names of those that it calls, also through an op that wraps the call."""
    wrapped = node.args[:2] if node.op == "call_function" else ()  # `with_effects` has it second
    ops = (each for each in (node.target, *wrapped) if isinstance(each, OPS))
    return [name for op in ops for name in overloads_of(op) if not name.startswith(TORCHS_OPS)]


def declaration(name: str) -> object:
    """An op's defaults, its tags and how autocast treats it."""
    fields = vars(DEFINITIONS[name]) if name in DEFINITIONS else {}
    casts = [value for field, value in fields.items() if field.startswith("_autocast")]
    return *schema_and_tags(op_named(name)), casts


def declarations_in(nodes: Iterable[Node]) -> list[Any]:
    """Empty for a graph with none but torch's own ops."""
    calls = {node: names for node in nodes if (names := custom_ops_at(node))}
    ops = dict.fromkeys(name for names in calls.values() for name in names)
    return [*map(declaration, ops), *map(described_results, calls)]
