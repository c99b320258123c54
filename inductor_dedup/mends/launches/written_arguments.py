"""Tells Dynamo that a Function's argument needs a gradient since a write to one of its views.

After ``padded[:n].copy_(x)``, Dynamo's variable for ``padded`` still says that it needs none. The
Function's forward pass is then traced as plain code, and its ``backward`` is ignored.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...support.patching import find
from ...tracing.launch import fake_value

_Tensor = find("torch._dynamo.variables:TensorVariable")


def refresh(arguments: Iterable[Any]) -> None:
    """Autograd has followed the write on the fake tensors, so they know."""
    for each in arguments:
        if isinstance(each, _Tensor) and not each.requires_grad and fake_value(each).requires_grad:
            variable = each.realize()
            variable.requires_grad = True
            variable.has_grad_fn = fake_value(each).grad_fn is not None
