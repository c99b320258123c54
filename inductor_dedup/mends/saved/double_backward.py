"""Keeps torch's error for a double backward, where a graph saves a copy instead of a tensor.

A compiled graph has no second derivative. Torch says so only if the backward graph was given a
tensor with a history, and a copy has none. That derivative would silently be zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.graphs import base_of, tensor_at
from ...tracing.skipping import untraced
from .operands import computed_from

_LOST = "inductor_dedup_lost_history"  # in a forward graph's meta, then in AOTAutograd's cache
_MESSAGE = b"torch.compile does not support double backward: it cannot differentiate a gradient"
_TracingContext = find("torch._guards:TracingContext")
_FailsInBackward = find("torch:_C._functions.DelayedError")


class Histories:
    """Knows which inputs and results of a joint graph need a gradient."""

    def __init__(self, joint: Graph) -> None:
        inputs = [each.meta.get("desc") for each in joint.find_nodes(op="placeholder")]
        self._outputs = list(joint.output_node().meta["desc"])
        self._differentiable = {getattr(each, "grad_of", None) for each in self._outputs}
        self._differentiable |= {getattr(each, "output", None) for each in inputs}
        self._differentiable.discard(None)

    def _owners(self, forward: Graph) -> set[Node]:
        named = [(each, each.meta.get("desc")) for each in forward.find_nodes(op="placeholder")]
        named += zip(forward.output_node().args[0], self._outputs, strict=False)
        return {base_of(node) for node, name in named if node and name in self._differentiable}

    def note_loss(self, forward: Graph, no_longer_saved: list[Node]) -> None:
        if not self._owners(forward).isdisjoint(map(base_of, no_longer_saved)):
            forward.output_node().meta[_LOST] = True

    def note_loss_in_subgraphs(self, forward: Graph, saved: Iterable[Node]) -> None:
        """Any float that the graph saves may be a subgraph's copy of what it is computed from."""
        derived = computed_from(forward, self._owners(forward))
        tensors = (each for each in map(tensor_at, derived & set(saved)) if each is not None)
        if any(each.is_floating_point() or each.is_complex() for each in tensors):
            forward.output_node().meta[_LOST] = True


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
