"""Gives an input that an ``autograd.Function`` marks dirty its new place in autograd.

Older releases trace ``ctx.mark_dirty`` and then ignore it. The tensor has the Function's values but
its earlier history, so a later use of it skips the Function's backward pass.

If that tensor is an input of the graph, AOTAutograd takes the write for one that autograd does not
see, on every release up to 2.16. Such a Function is left to eager.
"""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...support.tensors import same_layout, storage_if_any
from ...tracing.launch import fake_value

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator

_VARIABLES = "torch._dynamo.variables"
_CTX = f"{_VARIABLES}.misc:AutogradFunctionContextVariable"
_Lambda = find(f"{_VARIABLES}.misc:LambdaVariable")
_Constant = find(f"{_VARIABLES}:ConstantVariable")
_Tensor = find(f"{_VARIABLES}:TensorVariable")
_Tuple = find(f"{_VARIABLES}:TupleVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")


@dataclass
class _Marks:
    """What we learn of one Function's marks. The tensors are fake ones."""

    contexts: list[Any] = field(default_factory=list)
    ignored: list[Any] = field(default_factory=list)  # marked dirty, on older releases

    def dirty(self) -> list[Any]:
        followed = (getattr(ctx, "dirty_tensors", None) or () for ctx in self.contexts)
        return [*self.ignored, *(fake_value(each) for marked in followed for each in marked)]

    def is_non_differentiable(self, tensor: Any) -> bool:
        proxies = (each for ctx in self.contexts for each in ctx.non_differentiable or ())
        return any(_is_the_same(each.node.meta["example_value"], tensor) for each in proxies)


# Set while a Function is traced for its gradient.
_marks: contextvars.ContextVar[_Marks | None] = contextvars.ContextVar("marks", default=None)


def _is_the_same(a: Any, b: Any) -> bool:
    return storage_if_any(a) == storage_if_any(b) and same_layout(a, b)


def _argument_for(marked: Any, given: Sequence[Any]) -> Any:
    """The variable that a marked tensor is, or None. Another may hold a detached alias of it."""
    tensors = [each for each in given if isinstance(each, _Tensor)]
    tensors.sort(key=lambda each: fake_value(each) is not marked)
    return next((each for each in tensors if _is_the_same(fake_value(each), marked)), None)


def _is_in_an_input(variable: Any, tx: InstructionTranslator) -> bool:
    inputs = tx.output.root_tracer.input_name_to_proxy.values()
    storages = (storage_if_any(each.node.meta.get("example_value")) for each in inputs)
    return storage_if_any(fake_value(variable)) in storages


def _corrected(result: Any, given: Sequence[Any], marks: _Marks, tx: InstructionTranslator) -> Any:
    """One of a Function's results. If it was marked, the argument that it is takes its history."""
    if not isinstance(result, _Tensor) or not fake_value(result).requires_grad:
        return result
    marked = next((each for each in marks.dirty() if _is_the_same(each, fake_value(result))), None)
    if marked is None or marks.is_non_differentiable(marked):
        return result
    if _is_in_an_input(result, tx):
        raise _Unsupported(
            "inductor_dedup cannot compile an autograd.Function that marks an input of the graph "
            "dirty, because its gradient would be wrong. Pass it a clone."
        )
    if not marks.ignored or (argument := _argument_for(marked, given)) is None:
        return result
    # The values are there already, so Inductor drops both steps. Autograd follows them.
    argument.call_method(tx, "copy_", [result.call_method(tx, "clone", [], {})], {})
    argument.requires_grad = True
    return argument


def _get_attribute(original: Stock, ctx: object, tx: object, name: str) -> Any:
    if name != "mark_dirty" or (marks := _marks.get()) is None:
        return original(ctx, tx, name)

    def mark_dirty(*tensors: Any) -> Any:
        marks.ignored = list(map(fake_value, tensors))
        return _Constant.create(None)

    return _Lambda(mark_dirty)


def _new_context(original: Stock, ctx: object, /, *args: Any, **kwargs: Any) -> None:
    original(ctx, *args, **kwargs)
    if marks := _marks.get():
        marks.contexts.append(ctx)


def watch_marks(patches: Patches) -> None:
    """Outside ``trace_function``, the hooks only pass their calls on."""
    patches.wrap(f"{_CTX}.__init__", _new_context, "self")
    if "dirty_tensors" not in inspect.signature(find(_CTX).__init__).parameters:
        patches.wrap(f"{_CTX}.var_getattr", _get_attribute, "self", "tx", "name")


def trace_function(original: Stock, function: object, tx: Any, args: Any, kwargs: Any) -> Any:
    """Around Dynamo's trace of a Function."""
    marks = _Marks()
    with_history = [fake_value(a) for a in args if isinstance(a, _Tensor) and a.requires_grad]
    with scoped(_marks, marks):
        result = original(function, tx, args, kwargs)
    if not marks.dirty():
        return result
    if not marks.ignored and any(map(marks.is_non_differentiable, with_history)):
        raise _Unsupported(  # In eager mode it keeps that history, which newer releases cut.
            "inductor_dedup cannot compile an autograd.Function that marks an argument both dirty "
            "and non-differentiable, because its gradient would be lost. Pass it detached."
        )
    if isinstance(result, _Tuple):
        return _Tuple([_corrected(each, args, marks, tx) for each in result.items])
    return _corrected(result, args, marks, tx)
