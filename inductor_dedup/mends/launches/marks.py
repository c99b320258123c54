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

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...tracing.launch import fake_value

CTX = "torch._dynamo.variables.misc:AutogradFunctionContextVariable"
_Lambda = find("torch._dynamo.variables.misc:LambdaVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")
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


def watch(context: Context, patches: Patches) -> None:
    """Older releases have no place for a dirty mark, so it is taken where it is looked up."""

    def get_attribute(original: Stock, ctx: Any, tx: Any, name: str) -> Any:
        marks = _marks.get()
        if name != "mark_dirty" or not (marks or (context.enabled() and not tx.export)):
            return original(ctx, tx, name)

        def mark_dirty(*tensors: Any) -> Any:
            if marks:
                if ctx is marks.ctx:
                    marks.ignored = list(map(fake_value, tensors))
                return _Constant.create(None)
            if not ctx.source and any(fake_value(each).requires_grad for each in tensors):
                raise _Unsupported(  # eager mode cuts its history
                    "inductor_dedup cannot compile an autograd.Function that marks a tensor with a "
                    "history dirty under `no_grad`, because it would keep it. Pass it detached."
                )
            return original(ctx, tx, name).call_function(tx, list(tensors), {})

        return _Lambda(mark_dirty)

    patches.wrap(f"{CTX}.__init__", _new_context, "self")
    if "dirty_tensors" not in inspect.signature(find(CTX).__init__).parameters:
        patches.wrap(f"{CTX}.var_getattr", get_attribute, "self", "tx", "name")
