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
    """What we learn of one Function's marks: the first on older releases, the second on newer."""

    ignored: list[Any] = field(default_factory=list)
    contexts: list[Any] = field(default_factory=list)

    def tensors(self) -> list[Any]:
        followed = (each for ctx in self.contexts for each in ctx.dirty_tensors or ())
        return [*self.ignored, *followed]


# Set while a Function is traced for its gradient.
_marks: contextvars.ContextVar[_Marks | None] = contextvars.ContextVar("marks", default=None)


def _found_among(variables: Sequence[Any], wanted: Any) -> Any:
    """The one that is the same tensor, or None."""
    tensors = (each for each in variables if isinstance(each, _Tensor))
    inside = (
        t for t in tensors if storage_if_any(fake_value(t)) == storage_if_any(fake_value(wanted))
    )
    return next(
        (each for each in inside if same_layout(fake_value(each), fake_value(wanted))), None
    )


def _is_in_an_input(variable: Any, tx: InstructionTranslator) -> bool:
    inputs = tx.output.root_tracer.input_name_to_proxy.values()
    storages = (storage_if_any(each.node.meta.get("example_value")) for each in inputs)
    return storage_if_any(fake_value(variable)) in storages


def _corrected(result: Any, given: Sequence[Any], marks: _Marks, tx: InstructionTranslator) -> Any:
    """One of a Function's results. If it was marked, the argument that it is takes its history."""
    if not isinstance(result, _Tensor) or not fake_value(result).requires_grad:
        return result
    if _found_among(marks.tensors(), result) is None:
        return result
    if _is_in_an_input(result, tx):
        raise _Unsupported(
            "inductor_dedup cannot compile an autograd.Function that marks an input of the graph "
            "dirty, because its gradient would be wrong. Pass it a clone."
        )
    if not marks.ignored or (argument := _found_among(given, result)) is None:
        return result
    # The values are there already, so Inductor drops both steps. Autograd follows them.
    argument.call_method(tx, "copy_", [result.call_method(tx, "clone", [], {})], {})
    argument.requires_grad = True
    return argument


def _get_attribute(original: Stock, ctx: object, tx: object, name: str) -> Any:
    if name != "mark_dirty" or (marks := _marks.get()) is None:
        return original(ctx, tx, name)

    def mark_dirty(*tensors: Any) -> Any:
        marks.ignored = list(tensors)
        return _Constant.create(None)

    return _Lambda(mark_dirty)


def _new_context(original: Stock, ctx: object, /, *args: Any, **kwargs: Any) -> None:
    original(ctx, *args, **kwargs)
    if marks := _marks.get():
        marks.contexts.append(ctx)


def watch_marks(patches: Patches) -> None:
    """Outside ``trace_function``, the hook only passes its call on."""
    if "dirty_tensors" in inspect.signature(find(_CTX).__init__).parameters:
        patches.wrap(f"{_CTX}.__init__", _new_context, "self")
    else:
        patches.wrap(f"{_CTX}.var_getattr", _get_attribute, "self", "tx", "name")


def trace_function(original: Stock, function: object, tx: Any, args: Any, kwargs: Any) -> Any:
    """Around Dynamo's trace of a Function."""
    marks = _Marks()
    with scoped(_marks, marks):
        result = original(function, tx, args, kwargs)
    if not marks.tensors():
        return result
    if isinstance(result, _Tuple):
        return _Tuple([_corrected(each, args, marks, tx) for each in result.items])
    return _corrected(result, args, marks, tx)
