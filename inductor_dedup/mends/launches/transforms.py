"""Leaves to eager what Dynamo would differentiate wrongly under a ``torch.func`` transform.

- Under ``vmap``, and on older releases under ``grad``, Dynamo does not see that a Function needs a
  gradient. It traces the forward pass as plain code, so the Function's ``backward`` is ignored.
- Before torch 2.16 it ignores a Function's own ``vmap`` and ``jvp`` in the same way.
- It traces a ``backward`` without autograd, so a second derivative loses that part.
- Before torch 2.12, the function that ``vjp`` returns gives zeros if a graph break came between.

No release up to torch 2.16 makes the first and third needless.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import under_transforms
from ...tracing.launch import fake_value

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator

_VARIABLES = "torch._dynamo.variables"
_Tensor = find(f"{_VARIABLES}:TensorVariable")
_visit = find(f"{_VARIABLES}:VariableTracker.visit")
_Unsupported = find("torch._dynamo.exc:Unsupported")
_RestartAnalysis = find("torch._dynamo.exc:RestartAnalysis")
_active_transforms = find("torch:_C._functorch.get_interpreter_stack")
_VMAP = find("torch:_C._functorch.TransformType.Vmap")
_is_batched = find("torch:_C._functorch.is_batchedtensor")
_forward_mode = find("torch.autograd:forward_ad")
_differentiate = find("torch._functorch.eager_transforms:_autograd_grad")

# Marks on Dynamo's objects: the graph of one attempt, and the log that all attempts share.
_HAS_A_FUNCTION = "inductor_dedup_has_a_transformed_function"
_DIFFERENTIATES_TWICE = "inductor_dedup_differentiates_twice"


def _tensors_in(variables: object) -> list[Any]:
    found: list[Any] = []
    _visit(lambda each: found.append(each.realize()), variables)
    return [each for each in found if isinstance(each, _Tensor)]


def _needs_a_gradient(variable: Any, *, from_level: int = 0) -> bool:
    """Level 0 is that of the innermost transform."""
    return any(each.requires_grad for each in under_transforms(fake_value(variable))[from_level:])


def _is_differentiated(arguments: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(map(_needs_a_gradient, arguments))


def _ignored_rules(function: Any, tensors: list[Any]) -> Iterator[str]:
    """The methods of a Function that eager would call, and Dynamo's graph would not."""
    plain = torch.autograd.Function
    levels = (level for each in tensors for level in under_transforms(fake_value(each)))
    if function.vmap is not plain.vmap and any(map(_is_batched, levels)):
        yield "vmap"
    if _forward_mode._current_level >= 0 and function.jvp is not plain.jvp:
        yield "jvp"
    is_mapped = any(each.key() == _VMAP for each in _active_transforms() or ())
    is_seen = any(each.requires_grad is not False for each in tensors)
    if (is_mapped or not is_seen) and _is_differentiated(tensors):
        yield "backward"


def check_function(function: Any, arguments: list[Any], tx: InstructionTranslator) -> None:
    """Before Dynamo traces a call of this Function. It breaks the graph if that would be wrong."""
    if not _active_transforms() and _forward_mode._current_level < 0:
        return
    tensors = _tensors_in(arguments)
    refusal = "inductor_dedup cannot compile an autograd.Function under this transform, because "
    for rule in _ignored_rules(function, tensors):
        raise _Unsupported(f"{refusal}its own `{rule}` would not be called.")
    if _is_differentiated(tensors):
        if hasattr(tx.speculation_log, _DIFFERENTIATES_TWICE):
            raise _Unsupported(f"{refusal}its second derivative would be lost.")
        setattr(tx.output, _HAS_A_FUNCTION, True)


def _has_lost_its_history(variable: Any) -> bool:
    """Whether a transform made it outside the graph. Such an input has none while it is traced."""
    given = variable.as_proxy().node.meta.get("grapharg")
    return given is not None and len(under_transforms(given.example)) > 1


def _check_derivative(args: Any, kwargs: Any, tx: InstructionTranslator) -> None:
    outputs, upstream = _tensors_in(args[0]), _tensors_in([args[2:3], kwargs.get("grad_outputs")])
    if any(map(_has_lost_its_history, outputs)):
        raise _Unsupported(
            "inductor_dedup cannot compile the function that torch.func.vjp returned outside this "
            "graph, because its result would be zeros."
        )
    again = any(_needs_a_gradient(each, from_level=1) for each in outputs)
    if hasattr(tx.output, _HAS_A_FUNCTION) and (again or any(map(_needs_a_gradient, upstream))):
        # A break here would fall between `vjp` and its function, which torch cannot compile.
        setattr(tx.speculation_log, _DIFFERENTIATES_TWICE, True)
        raise _RestartAnalysis(restart_reason="An autograd.Function is differentiated twice")


def watch_derivatives(context: Context, patches: Patches) -> None:
    """Act where a transform that Dynamo traces runs autograd."""

    def call(original: Stock, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value is _differentiate and context.enabled():
            _check_derivative(args, kwargs, tx)
        return original(function, tx, args, kwargs)

    path = f"{_VARIABLES}:TorchInGraphFunctionVariable.call_function"
    patches.wrap(path, call, "self", "tx", "args", "kwargs")
