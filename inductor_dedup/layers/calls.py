"""What the trace of the whole graph sees of a piece: one opaque op, with another as its backward.

A piece is traced at its first call, with the tensors and modes that the call really has, and again
for a call that differs in any of them. One that cannot be shared runs node by node, as in stock.

The layout of a gradient decides what cuDNN, cuBLAS and user kernels are given in the backward pass.
So a piece is also traced again for each layout that its gradients really arrive in.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from ..support.patching import Stock, exists, find
from ..support.tensors import certainly
from . import tracing
from .finding.descriptions import layout_of
from .folding import Piece
from .reasons import Reason, Refusal, UnshareableError
from .routines import MAY_CHANGE, Routines, Symbols, Values, make_routines, replay

ALIGNMENT = 16  # bytes; Inductor assumes it of a subgraph's inputs

# Gives an object that functionalisation replaces whenever the tensor's memory is written.
_contents = find("torch._functorch._aot_autograd.functional_utils:from_fun")
_PROXIES = "torch.fx.experimental.proxy_tensor:_get_proxies"  # it came with `MAY_CHANGE`
_proxies_of: Stock = find(_PROXIES) if exists(_PROXIES) else lambda tensor: []
_current_transform = find("torch._C:_functorch.peek_interpreter_stack")
_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_attention_backends = find("torch.nn.attention:_cur_sdpa_kernel_backends")


@dataclass(frozen=True)
class _Occasion:
    """One call of a piece."""

    routines: Routines
    known: Values
    symbols: Symbols
    retrace: Callable[[Sequence[torch.Tensor]], Routines]  # for gradients laid out as these are


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """Ties a piece's backward routine to its forward one."""

    @staticmethod
    def forward(ctx: FunctionCtx, occasion: _Occasion, *args: Any) -> tuple[Any, ...]:
        routines = occasion.routines
        results = routines.forward.call(occasion.known, occasion.symbols)
        ctx.occasion = occasion
        for node in routines.saved:
            if node.meta.get(MAY_CHANGE):
                for proxy in _proxies_of(occasion.known[node]):
                    proxy.node.meta[MAY_CHANGE] = True
        tensors = [each for each in (*args, *results) if isinstance(each, torch.Tensor)]
        ctx.watched = [(tensor, _contents(tensor)) for tensor in tensors]
        pairs = zip(results, routines.differentiable, strict=True)
        ctx.mark_non_differentiable(*(result for result, has_grad in pairs if not has_grad))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: FunctionCtx, *all_gradients: torch.Tensor | None) -> tuple[Any, ...]:
        occasion: _Occasion = ctx.occasion
        routines = occasion.routines
        saved = [occasion.known[node] for node in routines.saved]
        given = list(itertools.compress(all_gradients, routines.differentiable))
        gradients = [gradient for gradient in given if gradient is not None]
        if len(gradients) < len(given):
            raise Reason.NO_GRADIENT.error()
        if any(_contents(tensor) is not before for tensor, before in ctx.watched):
            raise Reason.WRITTEN_BEFORE_BACKWARD.error()
        _check_alignment(gradients)
        if tracing.layouts_of_gradients(gradients) != routines.gradients:
            routines = occasion.retrace(gradients)
            if not routines.saves_the_same(occasion.routines):
                raise Reason.SAVES_OTHERS.error()

        _check_offsets(routines, (*saved, *gradients))
        assert routines.backward is not None
        known = dict(zip(routines.backward_arguments, (*saved, *gradients), strict=True))
        return None, *routines.backward.call(known, occasion.symbols)


def _check_alignment(values: Sequence[object]) -> None:
    for tensor in (each for each in values if isinstance(each, torch.Tensor)):
        if not certainly(tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0):
            raise Reason.UNALIGNED.error()


def _check_offsets(routines: Routines, values: Sequence[object]) -> None:
    """A call may yet be written out, and its offsets would then count from the real storage."""
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    if routines.counts_offsets and not all(certainly(t.storage_offset() == 0) for t in tensors):
        raise Reason.ADDRESSES.error()


def _circumstances(args: Sequence[object]) -> Hashable:
    """All that tracing a piece depends on, and that can change within one graph."""
    if _current_transform() or torch.autograd.forward_ad._current_level >= 0:
        raise Reason.TRANSFORMED.error()
    if _saved_tensor_hooks(True):
        raise Reason.SAVED_TENSOR_HOOKS.error()
    layouts = layout_of(args)
    _check_alignment(args)
    return (
        layouts,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        tracing.autocast_state(),
        tuple(_attention_backends(with_priority=True)),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
    )


class Caller:
    """Makes the functions that stand for the pieces of one graph, and keeps count."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options  # Inductor's, for AOTAutograd
        self._graphs_autocast = tracing.autocast_state()
        self._traced: dict[Hashable, Routines | Refusal] = {}
        self._hoisted: dict[Hashable, tuple[list[object], Values]] = {}
        self.calls: Counter[Hashable] = Counter()  # in the latest run of the graph
        self.refusals: Counter[Refusal] = Counter()

    def start_run(self) -> None:
        """AOTAutograd runs a graph twice or more, each time with new tensors."""
        self.calls.clear()
        self.refusals.clear()
        self._hoisted.clear()

    def __call__(self, piece: Piece) -> Callable[..., Sequence[Any]]:
        def layer(*args: Any) -> Sequence[Any]:
            try:
                key = id(piece), _circumstances(args)
                routines = self._routines(key, piece, args)
                _check_offsets(routines, args)
            except UnshareableError as error:
                self.refusals[error.refusal] += 1
                return piece.run(*args)
            self.calls[key] += 1

            symbols = {each.node.expr: each for each in args if isinstance(each, torch.SymInt)}
            known = dict(zip(routines.arguments, args, strict=True))
            common = [args[index] for index in piece.common]
            with torch.no_grad():
                known |= self._hoist(key, routines, common, known, symbols)
                if not routines.backward:
                    return routines.forward.call(known, symbols)
            retrace = functools.partial(self._retrace, key, piece, args, tracing.autocast_state())
            return tuple(_Call.apply(_Occasion(routines, known, symbols, retrace), *args))

        return layer

    def _retrace(
        self,
        key: Hashable,
        piece: Piece,
        args: Sequence[Any],
        autocast: tracing.Autocast,
        gradients: Sequence[torch.Tensor],
    ) -> Routines:
        """Called in the backward pass, so it first brings back the modes of the forward one."""
        with torch.enable_grad(), tracing.autocasting(autocast):
            key = key, tracing.layouts_of_gradients(gradients)
            return self._routines(key, piece, args, gradients)

    def _routines(
        self,
        key: Hashable,
        piece: Piece,
        args: Sequence[Any],
        gradients: Sequence[torch.Tensor] | None = None,
    ) -> Routines:
        if key not in self._traced:
            try:
                traced = tracing.trace(piece, args, gradients, self._options, self._graphs_autocast)
                self._traced[key] = make_routines(traced, piece.common)
            except UnshareableError as error:
                self._traced[key] = error.refusal
        outcome = self._traced[key]
        if isinstance(outcome, Refusal):
            raise UnshareableError(outcome)
        return outcome

    def _hoist(
        self, key: Hashable, routines: Routines, common: list[Any], known: Values, symbols: Symbols
    ) -> Values:
        """The work that calls have in common, done again only if its inputs have been written."""
        contents = list(map(_contents, common)) if routines.hoisted else []
        before, values = self._hoisted.get(key, ([], {}))
        if not values or any(old is not new for old, new in zip(before, contents, strict=True)):
            values = {node: replay(node, known, symbols) for node in routines.hoisted}
            self._hoisted[key] = contents, values
        return values
