"""Memoises arithmetic on symbolic sizes, which call sites repeat. Needless from torch 2.16."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, find

if TYPE_CHECKING:
    from torch.fx.experimental.sym_node import SymNode


Launching = MutableMapping[Any, dict[Any, Any]]
"""The shape environment of each compile that launches a kernel, with a memo that ends with it."""
MEMO_LIMIT = 4096
_NODE = "torch.fx.experimental.sym_node:SymNode"
# Their results depend on the operands alone. That of `mod`, for one, depends on known ranges.
_PURE = ("add", "sub", "mul", "sym_min", "sym_max", "eq", "ne", "lt", "le", "gt", "ge")


def memoise(patches: Patches, launching: Launching, catch_faults: CatchFaults) -> None:
    """Have stock work out each result once for a compile.

    Why it is safe: these operations read only their operands, which are the key, after the
    replacements known at that moment. Every call still gets a node of its own, because tracers
    tell nodes apart by identity.
    """
    node = find(_NODE, "expr", "shape_env", "pytype", "hint")
    recording = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")

    def place(operation: Stock, left: SymNode, right: SymNode) -> tuple[Any, Any]:
        memo = launching.get(env := left.shape_env) if left.shape_env is not None else None
        if memo is None or type(right) is not node or right.shape_env is not env:
            return None, None
        if type(left._hint) is not int or type(right._hint) is not int:
            return None, None  # a float, or a size that depends on data
        if recording() is not None:
            return None, None  # the step becomes a node of a graph
        sums = left._optimized_summation, right._optimized_summation
        # `expr` applies the replacements, and is slow to find that there are none.
        terms = (left.expr, right.expr) if env.replacements else (left._expr, right._expr)
        return memo, (operation, terms, left._hint, right._hint, sums)

    def compute(original: Stock, left: SymNode, /, other: SymNode) -> Any:
        if not launching:
            return original(left, other)
        try:  # cheaper than entering the guard, at tens of thousands of calls a second
            memo, key = place(original, left, other)
            if memo is not None and (known := memo.get(key)):
                expr, pytype, hint, is_sum = known
                return node(expr, left.shape_env, pytype, hint, optimized_summation=is_sum)
        except Exception:
            memo = None
            with catch_faults():
                raise
        result = original(left, other)
        if memo is not None and len(memo) < MEMO_LIMIT:
            with catch_faults():
                memo[key] = result._expr, result.pytype, result._hint, result._optimized_summation
        return result

    for name in _PURE:
        patches.wrap(f"{_NODE}.{name}", compute, "self", "other")
