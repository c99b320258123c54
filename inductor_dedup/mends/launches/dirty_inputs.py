"""Gives an input that an ``autograd.Function`` marks dirty its new place in autograd.

Older releases trace ``ctx.mark_dirty`` and then ignore it. The tensor has the Function's values but
its earlier history, so a later use of it skips the Function's backward pass.

If that tensor is an input of the graph, AOTAutograd takes the write for one that autograd does not
see, on every release up to 2.16. Such a Function is left to eager.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...support.patching import find
from ...support.tensors import certainly, same_layout, span, storage_if_any
from ...tracing.graphs import input_storages
from ...tracing.launch import fake_value
from ...tracing.skipping import never_compile
from .marks import Marks

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator

_Tensor = find("torch._dynamo.variables:TensorVariable")
_Tuple = find("torch._dynamo.variables:TupleVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")


def _is_the_same(a: Any, b: Any) -> bool:
    return storage_if_any(a) == storage_if_any(b) and same_layout(a, b)


def _argument_for(marked: Any, given: Sequence[Any]) -> Any:
    """The variable that a marked tensor is, or None. Another may hold a detached alias of it."""
    tensors = [each for each in given if isinstance(each, _Tensor)]
    tensors.sort(key=lambda each: fake_value(each) is not marked)
    return next((each for each in tensors if _is_the_same(fake_value(each), marked)), None)


def _marked_behind(result: Any, marks: Marks) -> Any:
    """The dirty tensor that a result with a gradient is, or None."""
    if not isinstance(result, _Tensor) or not fake_value(result).requires_grad:
        return None
    return next((each for each in marks.dirty() if _is_the_same(each, fake_value(result))), None)


def _corrected(result: Any, given: Sequence[Any], marks: Marks, tx: InstructionTranslator) -> Any:
    """One of a Function's results. If it was marked, the argument that it is takes its history."""
    marked = _marked_behind(result, marks)
    if marked is None or marks.is_non_differentiable(marked):
        return result
    if storage_if_any(marked) in input_storages(tx.output.root_tracer.graph):
        raise _Unsupported(
            "inductor_dedup cannot compile an autograd.Function that marks an input of the graph "
            "dirty, because its gradient would be wrong. Pass it a clone."
        )
    if not marks.ignored or (argument := _argument_for(marked, given)) is None:
        return result
    if certainly(span(marked) < marked.numel()):
        raise _Unsupported(
            "inductor_dedup cannot compile an autograd.Function that marks a view dirty whose "
            "elements overlap, because its gradient would be wrong. Pass it a clone."
        )
    # The values are there already, so Inductor drops both steps. Autograd follows them.
    argument.call_method(tx, "copy_", [result.call_method(tx, "clone", [], {})], {})
    argument.requires_grad = True
    return argument


def _is_at_another_place(place: int, result: Any) -> bool:
    """Dynamo counts a mark's place among all results, but its node gives only the tensors."""
    node = result.as_proxy().node
    return node.target is operator.getitem and node.args[1] != place


def with_history(given: Sequence[Any]) -> list[Any]:
    """The fake tensors of the arguments that need a gradient. Ask before the Function is traced."""
    return [fake_value(each) for each in given if isinstance(each, _Tensor) and each.requires_grad]


def corrected(
    result: Any,
    given: Sequence[Any],
    had_history: list[Any],
    marks: Marks,
    tx: InstructionTranslator,
) -> Any:
    """What stands for the result of a Function that Dynamo has just traced."""
    if not marks.dirty():
        return result
    if not marks.ignored and any(map(marks.is_non_differentiable, had_history)):
        raise _Unsupported(  # In eager mode it keeps that history, which newer releases cut.
            "inductor_dedup cannot compile an autograd.Function that marks an argument both dirty "
            "and non-differentiable, because its gradient would be lost. Pass it detached."
        )
    if not isinstance(result, _Tuple):
        return _corrected(result, given, marks, tx)
    behind = [_marked_behind(each, marks) for each in result.items]
    if any(sum(each is dirty for each in behind) > 1 for dirty in marks.ignored):
        raise _Unsupported(
            "inductor_dedup cannot compile an autograd.Function that returns a dirty tensor and an "
            "alias of it, because their gradients could be mixed up. Return a clone."
        )
    dirty = [(at, each) for at, each in enumerate(result.items) if behind[at] is not None]
    if not marks.ignored and any(_is_at_another_place(*each) for each in dirty):
        raise _Unsupported(
            "inductor_dedup cannot compile this autograd.Function, because its mark would act on "
            "the wrong result. Have it return its tensors before its other values."
        )
    return _Tuple([_corrected(each, given, marks, tx) for each in result.items])


def leave_to_eager(function: Any) -> None:
    """Keep Dynamo from compiling a refused ``forward`` alone: the inputs it writes may overlap."""
    forward = inspect.unwrap(vars(function).get("fwd_fn") or function.fwd_graph)
    if code := getattr(forward, "__code__", None):
        never_compile(code)
