"""Leaves an ``autograd.Function`` to eager where ``torch.func`` hides that it needs a gradient.

Dynamo asks only its own variables. Under ``vmap``, and on older releases under ``grad``, they say
no. It then traces the forward pass as plain code, whose derivative replaces the Function's own.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.launch import fake_value

_VARIABLES = "torch._dynamo.variables"
_Tensor = find(f"{_VARIABLES}:TensorVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")
_innermost_transform = find("torch:_C._functorch.peek_interpreter_stack")
_is_transformed = find("torch:_C._functorch.is_functorch_wrapped_tensor")
_unwrapped = find("torch:_C._functorch.get_unwrapped")


def _needs_a_gradient(tensor: torch.Tensor) -> bool:
    """At any level of the transforms."""
    while not tensor.requires_grad and _is_transformed(tensor):
        tensor = _unwrapped(tensor)
    return bool(tensor.requires_grad)


def _would_lose_its_backward_pass(given: list[Any]) -> bool:
    if _innermost_transform() is None or not torch.is_grad_enabled():
        return False
    tensors = [each for each in given if isinstance(each, _Tensor)]
    is_seen = any(each.requires_grad is not False for each in tensors)
    return not is_seen and any(_needs_a_gradient(fake_value(each)) for each in tensors)


def refuse_hidden_gradients(context: Context, patches: Patches) -> None:
    """Act on each call of a Function's ``apply`` that Dynamo meets."""

    def apply(original: Stock, function: object, tx: object, args: Any, kwargs: Any) -> Any:
        if context.enabled() and _would_lose_its_backward_pass([*args, *kwargs.values()]):
            raise _Unsupported(
                "inductor_dedup cannot compile an autograd.Function under this torch.func "
                "transform, because its own backward pass would be ignored."
            )
        return original(function, tx, args, kwargs)

    path = f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply"
    patches.wrap(path, apply, "self", "tx", "args", "kwargs")
