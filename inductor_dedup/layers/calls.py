"""What the trace of the whole graph sees of a piece: one opaque op, with another as its backward.

A piece is traced at its first call, with the tensors and modes that the call really has, and again
for a call that differs in any of them. One that cannot be shared runs node by node, as in stock.

The layout of a gradient decides what cuDNN, cuBLAS and user kernels are given in the backward pass.
So a piece is also traced again for each layout that its gradients really arrive in.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..support.patching import find
from ..support.tensors import certainly
from . import tracing
from .cores import Core, Cores, make_cores, replay
from .finding.descriptions import UnshareableError, layout_of
from .folding import Piece
from .tracing import blank_like

ALIGNMENT = 16  # bytes; Inductor assumes it of a subgraph's inputs
CORES: weakref.WeakValueDictionary[int, Core] = weakref.WeakValueDictionary()

Retrace = Callable[[Sequence[torch.Tensor]], Cores]
"""Gives the cores of a call's piece for gradients that are laid out as these are."""


@functools.cache
def core_op() -> Any:
    """The op that stands for a core until Inductor is given the graph. It never runs."""
    name, schema = (
        "inductor_dedup::core",
        "(int core, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    )
    torch.library.define(name, schema, tags=(torch._C.Tag.flexible_layout,))
    torch.library.register_fake(
        name, lambda core, *_: [blank_like(node.meta["val"]) for node in CORES[core].outputs]
    )
    return torch.ops.inductor_dedup.core.default


def _contents(tensor: Any) -> Any:
    """An object that functionalisation replaces whenever the tensor's memory is written."""
    return find("torch._functorch._aot_autograd.functional_utils:from_fun")(tensor)


def _run(core: Core, known: dict[Node, Any], sizes: dict[Any, Any]) -> list[Any]:
    CORES[id(core)] = core
    given = [replay(node, known, sizes) for node in core.inputs]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    if core.outputs:
        known.update(
            zip(core.outputs, core_op()(id(core), tensors, given[len(tensors) :]), strict=True)
        )
    return core.collect(known, sizes)


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, cores: Cores, retrace: Retrace, known: dict[Node, Any], sizes: Any, *args: Any
    ) -> Any:
        ctx.retrace = retrace
        outputs = _run(cores.forward, known, sizes)
        ctx.cores, ctx.sizes, ctx.saved = cores, sizes, [known[node] for node in cores.saved]
        tensors = [each for each in (*args, *outputs) if isinstance(each, torch.Tensor)]
        ctx.watched = [(tensor, _contents(tensor)) for tensor in tensors]
        pairs = zip(outputs, cores.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, has_grad in pairs if not has_grad))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        cores = ctx.cores
        wanted = [
            grad for grad, has_grad in zip(grads, cores.differentiable, strict=True) if has_grad
        ]
        if any(grad is None for grad in wanted):
            raise UnshareableError("a result of a layer needs a gradient, and is given none")
        if any(_contents(tensor) is not before for tensor, before in ctx.watched):
            raise UnshareableError("a tensor of a layer is written before its backward pass")
        _check_alignment(wanted)
        if tracing.layouts_of_gradients(wanted) != cores.gradients:
            cores = ctx.retrace(wanted)
            if not cores.saves_the_same(ctx.cores):
                raise UnshareableError("a layer saves other tensors for its gradient's layout")
        known = dict(zip(cores.backward_arguments, (*ctx.saved, *wanted), strict=True))
        return None, None, None, None, *_run(cores.backward, known, ctx.sizes)


def _check_alignment(values: Sequence[Any]) -> None:
    for tensor in (each for each in values if isinstance(each, torch.Tensor)):
        if not certainly(tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0):
            raise UnshareableError("an input is not aligned")


def _key(args: Sequence[Any]) -> Hashable:
    """All that tracing a piece depends on, and that can change within one graph."""
    if (
        torch._C._functorch.peek_interpreter_stack()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        raise UnshareableError("it runs under a torch.func transform")
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise UnshareableError("it runs under hooks for saved tensors")
    layouts = layout_of(args)
    _check_alignment(args)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tracing.autocast_state()
    backends = torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    settings = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return layouts, modes, tuple(backends), settings


class Caller:
    """Makes the functions that stand for the pieces of one graph, and keeps count."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._autocast = options, tracing.autocast_state()
        self._traced: dict[Hashable, Cores | str] = {}
        self._hoisted: dict[Hashable, tuple[list[Any], dict[Node, Any]]] = {}
        self.calls: Counter[Hashable] = Counter()  # in the latest run of the graph
        self.refusals: Counter[str] = Counter()

    def start_run(self) -> None:
        """AOTAutograd runs a graph twice or more, each time with new tensors."""
        for each in (self.calls, self.refusals, self._hoisted):
            each.clear()

    def __call__(self, piece: Piece) -> Callable[..., Any]:
        def layer(*args: Any) -> Sequence[torch.Tensor]:
            try:
                key = id(piece), _key(args)
                cores = self._cores(key, piece, args)
            except UnshareableError as why:
                self.refusals[str(why)] += 1
                return piece.run(*args)
            self.calls[key] += 1
            sizes = {each.node.expr: each for each in args if isinstance(each, torch.SymInt)}
            known = dict(zip(cores.arguments, args, strict=True))
            with torch.no_grad():
                known |= self._hoist(key, cores, [args[i] for i in piece.common], known, sizes)
                if not cores.backward:
                    return _run(cores.forward, known, sizes)
            retrace = functools.partial(self._retrace, key, piece, args, tracing.autocast_state())
            return tuple(_Call.apply(cores, retrace, known, sizes, *args))

        return layer

    def _retrace(
        self,
        key: Hashable,
        piece: Piece,
        args: Sequence[Any],
        autocast: tracing.Autocast,
        gradients: Sequence[torch.Tensor],
    ) -> Cores:
        """Called in the backward pass, so it first brings back the modes of the forward one."""
        with torch.enable_grad(), tracing.autocasting(autocast):
            key = key, tracing.layouts_of_gradients(gradients)
            return self._cores(key, piece, args, gradients)

    def _cores(
        self,
        key: Hashable,
        piece: Piece,
        args: Sequence[Any],
        gradients: Sequence[torch.Tensor] | None = None,
    ) -> Cores:
        if key not in self._traced:
            try:
                traced = tracing.trace(piece, args, gradients, self._options, self._autocast)
                self._traced[key] = make_cores(traced, piece.common)
            except UnshareableError as why:
                self._traced[key] = str(why)
        if isinstance(cores := self._traced[key], str):
            raise UnshareableError(cores)
        return cores

    def _hoist(
        self, key: Hashable, cores: Cores, common: list[Any], known: dict[Node, Any], sizes: Any
    ) -> dict[Node, Any]:
        """The work that calls have in common, done again only if its inputs have been written."""
        contents = list(map(_contents, common)) if cores.hoisted else []
        before, values = self._hoisted.get(key, ([], {}))
        if not values or any(old is not new for old, new in zip(before, contents, strict=True)):
            values = {node: replay(node, known, sizes) for node in cores.hoisted}
            self._hoisted[key] = contents, values
        return values
