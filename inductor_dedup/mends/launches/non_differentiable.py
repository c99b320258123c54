"""Keeps a Function's ``mark_non_differentiable`` on the results that it was given.

- After a graph break in a Function, Dynamo compiles the rest of its ``forward`` and drops the mark.
- From torch 2.11, the graph's node has only a Function's tensors as results. Dynamo still counts a
  mark's place among all that it returns, so after a None or a number it lands on a later tensor.
- From torch 2.11, an input that is returned is replaced by a view of it, which has no mark.
- A marked view of a tensor with a gradient passes that gradient on.

No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.launch import fake_value
from .marks import CTX, Marks

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator

_Tuple = find("torch._dynamo.variables:TupleVariable")
_Tensor = find("torch._dynamo.variables:TensorVariable")
_Sequence = find("torch._dynamo.variables:BaseListVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")
_MARKS = "non_differentiable_idx"
_HELPER = find("torch._functorch.autograd_function:__file__")  # Dynamo traces `forward` through it


def _could_have_a_gradient(variable: Any) -> bool:
    return bool(variable.dtype.is_floating_point or variable.dtype.is_complex)


def _stands_for_an_input(node: Any) -> bool:
    """Whether torch's helper made this view. One that ``forward`` made is a tensor of its own."""
    _, is_in_helper, rest = (node.stack_trace or "").rpartition(_HELPER)
    helpers_line = "".join(rest.splitlines()[1:2])
    return bool(is_in_helper) and node.target == "view_as" and ".view_as(" in helpers_line


def _is_a_marked_input(call: Any, place: int, marks: Marks, tx: InstructionTranslator) -> bool:
    """Whether that result of a Function's node is the view that stands for one."""
    if not marks.ctx.non_differentiable:
        return False
    results, _ = tx.output.nn_modules[call.args[0].target].graph.output_node().args[0]
    view = results[place]
    return _stands_for_an_input(view) and marks.is_non_differentiable(
        view.args[0].meta.get("example_value")
    )


def apply_missed_marks(result: Any, marks: Marks, tx: InstructionTranslator) -> None:
    """``result`` is the variable for what a Function has just returned."""
    items = result.items if isinstance(result, _Sequence) else []
    nodes = {at: each.as_proxy().node for at, each in enumerate(items) if isinstance(each, _Tensor)}
    picks = {at: node.args for at, node in nodes.items() if node.target is operator.getitem}
    for at, (call, place) in picks.items():
        places = call.kwargs.get(_MARKS, ())
        is_meant = at in places or _is_a_marked_input(call, place, marks, tx)
        takes_a_mark = fake_value(items[at])._base is None  # a view follows its base
        is_marked = place in places and (takes_a_mark or not is_meant)
        if is_meant == is_marked or not _could_have_a_gradient(items[at]):
            continue
        if is_marked:
            raise _Unsupported(  # Dynamo has already taken this result for one with no gradient
                "inductor_dedup cannot compile this autograd.Function, because its mark would act "
                "on the wrong result. Have it return its tensors before its other values."
            )
        marked = items[at].realize()  # a side effect may hold this variable too
        marked.proxy = marked.call_method(tx, "detach", [], {}).proxy
        marked.requires_grad = marked.has_grad_fn = False


def replay_marks(context: Context, patches: Patches) -> None:
    """Only the ``ctx`` of a Function that is really running has a source.

    Autograd finds the mark in an attribute of it, and Dynamo does replay a write to one.
    """

    def call(original: Stock, ctx: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "mark_non_differentiable" and ctx.source and context.enabled():
            tx.output.side_effects.store_attr(ctx, "non_differentiable", _Tuple(list(args)))
        return original(ctx, tx, name, args, kwargs)

    patches.wrap(f"{CTX}.call_method", call, "self", "tx", "name", "args", "kwargs")
