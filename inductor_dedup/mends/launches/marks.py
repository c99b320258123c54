"""Learns which tensors an ``autograd.Function`` marks, while Dynamo traces it for its gradient.

A Function that it calls, forward or backward, has a ``ctx`` and marks of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...tracing.launch import fake_value

CTX = "torch._dynamo.variables.misc:AutogradFunctionContextVariable"
_Lambda = find("torch._dynamo.variables.misc:LambdaVariable")
_Constant = find("torch._dynamo.variables:ConstantVariable")


@dataclass
class Marks:
    """One Function's marks. The tensors are fake ones."""

    ctx: Any = None  # Dynamo's variable, which is the first that it makes for the Function
    ignored: list[Any] = field(default_factory=list)  # marked dirty, on older releases

    def dirty(self) -> list[Any]:
        return self.ignored or list(map(fake_value, getattr(self.ctx, "dirty_tensors", None) or ()))

    def is_non_differentiable(self, tensor: Any) -> bool:
        """A mark is on one tensor, and not on its aliases."""
        proxies = self.ctx.non_differentiable or ()
        return any(each.node.meta["example_value"] is tensor for each in proxies)


_marks: contextvars.ContextVar[Marks | None] = contextvars.ContextVar("marks", default=None)


@contextlib.contextmanager
def collected() -> Iterator[Marks]:
    """Around Dynamo's trace of a Function."""
    with scoped(_marks, marks := Marks()):
        yield marks


def _new_context(original: Stock, ctx: object, /, *args: Any, **kwargs: Any) -> None:
    original(ctx, *args, **kwargs)
    if (marks := _marks.get()) and marks.ctx is None:
        marks.ctx = ctx


def _get_attribute(original: Stock, ctx: object, tx: object, name: str) -> Any:
    if name != "mark_dirty" or (marks := _marks.get()) is None:
        return original(ctx, tx, name)

    def mark_dirty(*tensors: Any) -> Any:
        if ctx is marks.ctx:
            marks.ignored = list(map(fake_value, tensors))
        return _Constant.create(None)

    return _Lambda(mark_dirty)


def watch(patches: Patches) -> None:
    """Outside ``collected``, the hooks only pass their calls on."""
    patches.wrap(f"{CTX}.__init__", _new_context, "self")
    if "dirty_tensors" not in inspect.signature(find(CTX).__init__).parameters:
        patches.wrap(f"{CTX}.var_getattr", _get_attribute, "self", "tx", "name")
