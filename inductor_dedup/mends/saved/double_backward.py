"""Keeps torch's error for a double backward, where a graph saves a copy instead of a tensor.

A compiled graph has no second derivative. Torch says so only if the backward graph was given a
tensor with a history, and a copy has none. That derivative would silently be zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.graphs import results_of
from ...tracing.skipping import untraced

_LOST = "inductor_dedup_lost_history"  # in a forward graph's meta, then in AOTAutograd's cache
_MESSAGE = b"torch.compile does not support double backward: it cannot differentiate a gradient"
_TracingContext = find("torch._guards:TracingContext")
_FailsInBackward = find("torch:_C._functions.DelayedError")


def differentiable_inputs(joint: Graph) -> set[object]:
    """The inputs that need a gradient, as AOTAutograd describes them."""
    return {getattr(each, "grad_of", None) for each in joint.output_node().meta["desc"]} - {None}


def _may_carry_a_gradient(node: Node) -> bool:
    tensors = (each for each in results_of(node) if isinstance(each, Tensor))
    return any(each.is_floating_point() or each.is_complex() for each in tensors)


def note_loss(forward: Graph, differentiable: set[object], tensors: list[Node]) -> None:
    """Stock may have saved these with a history. That matters if they have a derivative."""
    have_one: set[Node] = set()
    for node in forward.nodes:
        is_derived = not have_one.isdisjoint(node.all_input_nodes) and _may_carry_a_gradient(node)
        if is_derived or (node.op == "placeholder" and node.meta.get("desc") in differentiable):
            have_one.add(node)
    forward.output_node().meta[_LOST] = not have_one.isdisjoint(tensors)


class _History(torch.autograd.Function):  # type: ignore[misc]
    """Gives an empty tensor that leads to the histories of its arguments, and keeps no values."""

    @staticmethod
    def forward(ctx: object, *args: object) -> Tensor:
        return torch.empty(0, device="cpu")


def _extend(function: Any) -> None:
    """Extend the ``autograd.Function`` that AOTAutograd has made for one graph."""
    stock_forward, stock_backward = function.forward, function.backward

    @untraced
    def forward(ctx: Any, *args: Any) -> Any:
        with torch.enable_grad():
            ctx.history = _History.apply(*args)
        return stock_forward(ctx, *args)

    @untraced
    def backward(ctx: Any, *args: Any) -> Any:
        gradients = stock_backward(ctx, *args)
        if not torch.is_grad_enabled():  # as it is only under `create_graph`
            return gradients
        return _FailsInBackward(_MESSAGE, 1 + len(gradients))(ctx.history, *gradients)[1:]

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def keep_refusing(context: Context, patches: Patches) -> None:
    """Note the loss among the facts that AOTAutograd caches, and act on it also after a hit."""

    def compile_forward(original: Stock, gm: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        with context.faults.catching("saved"):
            if gm.graph.output_node().meta.get(_LOST):
                setattr(_TracingContext.get().fw_metadata, _LOST, True)
        return original(gm, *args, **kwargs)

    def make_wrapper(original: Stock, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("trace_joint"):
            with context.faults.catching("saved"):
                function = run.__self__  # type: ignore[attr-defined]
                facts = getattr(function.maybe_subclass_metadata, "fw_metadata", function.metadata)
                if hasattr(facts, _LOST):
                    _extend(function)
        return original(run, *args, **kwargs)

    patches.wrap("torch._inductor.compile_fx:compile_fx_forward", compile_forward, "gm")
    module = "torch._functorch._aot_autograd.runtime_wrappers"
    patches.wrap(f"{module}:_create_runtime_wrapper", make_wrapper, "compiled_fn")
