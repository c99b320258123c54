"""Tells Dynamo that a Function's argument needs a gradient since a write to one of its views.

After ``padded[:n].copy_(x)``, Dynamo's variable for ``padded`` still says that it needs none. The
Function's forward pass is then traced as plain code, and its ``backward`` is ignored.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...support.patching import find
from ...tracing.launch import fake_value

_Tensor = find("torch._dynamo.variables:TensorVariable")
_Unsupported = find("torch._dynamo.exc:Unsupported")


@contextlib.contextmanager
def refreshed(arguments: Iterable[Any]) -> Iterator[None]:
    """Around the Function's call. Autograd has followed the write on the fake tensors."""
    tensors = (each.realize() for each in arguments if isinstance(each, _Tensor))
    stale = [each for each in tensors if not each.requires_grad and fake_value(each).requires_grad]
    for each in stale:
        each.requires_grad = True
        each.has_grad_fn = fake_value(each).grad_fn is not None
    try:
        yield
    except AssertionError as error:
        if not stale:
            raise
        # Stock would have traced only the forward pass, and so would not have failed.
        raise _Unsupported(
            "Dynamo cannot trace this autograd.Function's gradient. "
            "If it needs none, pass its arguments detached."
        ) from error
