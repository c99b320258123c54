"""Keeps a Function's ``mark_non_differentiable`` on the results that it was given.

- After a graph break in a Function, Dynamo compiles the rest of its ``forward`` and drops the mark.
- From torch 2.11, the graph's node has only a Function's tensors as results. Dynamo still counts a
  mark's place among all that it returns, so after a None or a number it lands on a later tensor.

No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import operator
from typing import Any

from ...context import Context
from ...support.patching import Patches, Stock, find

_Tensor = find("torch._dynamo.variables:TensorVariable")
_Sequence = find("torch._dynamo.variables:BaseListVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")
_MARKS = "non_differentiable_idx"


def move_marks(result: Any) -> None:
    """``result`` is the variable for what a Function has just returned."""
    items = result.items if isinstance(result, _Sequence) else ()
    nodes = {at: each.as_proxy().node for at, each in enumerate(items) if isinstance(each, _Tensor)}
    picks = {at: node.args for at, node in nodes.items() if node.target is operator.getitem}
    call = next((source for source, _ in picks.values() if _MARKS in source.kwargs), None)
    if call is None:
        return
    places = {at: place for at, (source, place) in picks.items() if source is call}
    marked = [places[at] for at in call.kwargs[_MARKS] if at in places]
    if any(place in call.kwargs[_MARKS] and place not in marked for place in places.values()):
        raise _Unsupported(  # Dynamo has already taken that result for one with no gradient
            "inductor_dedup cannot compile this autograd.Function, because mark_non_differentiable "
            "would act on the wrong result. Have it return its tensors before its other values."
        )
    if marked != list(call.kwargs[_MARKS]):
        call.update_kwarg(_MARKS, marked)


def _could_have_a_gradient(variable: Any) -> bool:
    dtype = variable.dtype if isinstance(variable, _Tensor) else None
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def keep_marks_after_breaks(context: Context, patches: Patches) -> None:
    """Only the ``ctx`` of a Function that is really running has a source."""

    def call(original: Stock, ctx: Any, tx: object, name: str, args: Any, kwargs: Any) -> Any:
        is_dropped = name == "mark_non_differentiable" and ctx.source and context.enabled()
        if is_dropped and any(map(_could_have_a_gradient, args)):
            raise _Unsupported("inductor_dedup leaves mark_non_differentiable to eager mode.")
        return original(ctx, tx, name, args, kwargs)

    path = "torch._dynamo.variables.misc:AutogradFunctionContextVariable.call_method"
    patches.wrap(path, call, "self", "tx", "name", "args", "kwargs")
