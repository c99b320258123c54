"""Breaks the graph where an ``autograd.Function`` that is given one tensor twice loses a gradient.

For ``Attention.apply(x, x, x)``, torch 2.11 and 2.12 keep only the last of ``x``'s three gradients.
Earlier releases add them up, and later ones break the graph themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find

_APPLY = "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable"
_REWIRE = f"{_APPLY}.rewire_bwd_graph_outputs"
_PARAMETERS = ("self", "fwd_freevars", "bwd_out", "bwd_graph", "bwd_freevars", "orig_fwd_args")
_Tensor = find("torch._dynamo.variables:TensorVariable")
_Sequence = find("torch._dynamo.variables:BaseListVariable")
_present_translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
_Unsupported = find("torch._dynamo.exc:Unsupported")


def _loses_a_gradient(arguments: Sequence[Any], gradients: Sequence[Any]) -> bool:
    with_one = set()
    for argument, gradient in zip(arguments, gradients, strict=False):
        if isinstance(argument, _Tensor) and argument.requires_grad:
            if argument.as_proxy().node in with_one:
                return True
            if isinstance(gradient, _Tensor):
                with_one.add(argument.as_proxy().node)
    return False


def refuse_lost_gradients(context: Context, patches: Patches) -> None:
    """Act where Dynamo gives each input of the Function's node its gradient."""

    def rewire(
        original: Stock, function: object, inputs: object, gradients: Any, /, *rest: Any
    ) -> None:
        original(function, inputs, gradients, *rest)
        if not context.enabled() or not isinstance(gradients, _Sequence):
            return
        if not _present_translator().export and _loses_a_gradient(rest[2], gradients.items):
            raise _Unsupported(
                "inductor_dedup cannot compile an autograd.Function that is given one tensor "
                "twice, because one of its gradients would be lost. Pass `x.view_as(x)` for one."
            )

    if exists(_REWIRE):
        patches.wrap(_REWIRE, rewire, *_PARAMETERS)
