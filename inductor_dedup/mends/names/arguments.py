"""Finds the constexpr arguments that do not survive Inductor's way of passing them.

Inductor writes each one's ``repr`` into the kernel's module and again into its launcher, and
pickles it between processes. We pass a plain string instead, which the kernel's text maps back.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import enum
import math
from typing import TYPE_CHECKING, Any

import sympy
import triton.language as tl

from ...support.patching import exists
from .module_text import UnwritableError, token_for
from .scopes import parse

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


_STOCK_SANITISES = exists("torch._inductor.utils:sanitize_constexpr_for_repr")


def _survives(value: Any, *, nested: bool = False) -> bool:
    """Whether every torch release passes ``value`` as it is."""
    kind = type(value)
    if kind is float:
        return math.isfinite(value)
    if kind is str:  # the launcher puts it between r' and '
        return nested or (value.isprintable() and not {"'", "\\"} & set(value))
    if kind is tuple or isinstance(value, list):
        return all(_survives(item, nested=True) for item in value)
    return kind in (type(None), bool, int, tl.dtype) or isinstance(value, sympy.Expr)


def _is_rebuilt(value: Any, *, nested: bool = False) -> bool:
    """Whether a torch that rebuilds named tuples, and imports dataclasses, passes ``value``."""
    if dataclasses.is_dataclass(value):
        return "<" not in type(value).__qualname__ and type(value).__module__ != "__main__"
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
        return all(_is_rebuilt(item, nested=True) for item in value)
    return _survives(value, nested=nested)


def _only_compared(names: set[str], kernel: JITFunction) -> bool:
    """Whether these parameters are used for nothing but ``==`` and ``!=`` among themselves."""
    nodes = list(ast.walk(parse(kernel.src)))
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id in names}
    for node in nodes:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            operands = {node.left, *node.comparators}
            uses -= operands if operands <= uses else set()
    return not uses


def _stock_copes(hard: list[tuple[str, Any]], kernel: JITFunction) -> bool:
    """From torch 2.16, stock rebuilds named tuples and passes an enum member's value."""
    if not _STOCK_SANITISES:
        return False
    members = [(name, value) for name, value in hard if isinstance(value, enum.Enum)]
    return (
        all(_is_rebuilt(v.value if isinstance(v, enum.Enum) else v) for _, v in hard)
        and len({type(value) for _, value in members}) < 2
        and _only_compared({name for name, _ in members}, kernel)
    )


def replace_hard_constants(arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Put tokens into the ``kwargs`` and ``configs`` of a call site. Returns their meanings."""
    kernel, given, configs = (arguments[name] for name in ("kernel", "kwargs", "configs"))
    names = [p.name for p in kernel.params if p.is_constexpr]
    tables = [given, *(config.kwargs for config in configs)]
    hard = [(n, t[n]) for t in tables for n in names if n in t and not _survives(t[n])]
    in_configs = any(n in t and not _survives(t[n]) for t in tables[1:] for n in names)
    meanings: dict[str, dict[str, Any]] = {}
    if hard and (in_configs or not _stock_copes(hard, kernel)):

        def with_tokens(table: dict[str, Any]) -> dict[str, Any]:
            tokens = {}
            for name in (n for n in names if n in table and not _survives(table[n])):
                try:
                    tokens[name] = token_for(table[name])
                except UnwritableError:
                    continue
                meanings.setdefault(name, {})[tokens[name]] = table[name]
            return {**table, **tokens}

        given = with_tokens(given)
        configs = [copy.copy(config) for config in configs]
        for config in configs:
            config.kwargs = with_tokens(config.kwargs)
    arguments.update(kwargs=given, configs=configs)
    return meanings
