"""Runs AOTAutograd on one piece, from inside the trace of the whole graph, for its ATen graphs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import GraphModule

from ..support.patching import Patches, Stock, find, find_function
from ..support.scoping import scoped
from ..tracing.graphs import IS_PIECE
from . import checks
from .finding import roles
from .finding.descriptions import layout_of
from .folding import Piece
from .reasons import Reason

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

_DEVICES = ("cpu", "cuda", "xpu")
_functorch_settings = find("torch._functorch:config")
_current_fake_mode = find("torch._guards:detect_fake_mode")
_TracingContext = find("torch._guards:TracingContext")
_in_context = find("torch._guards:tracing")
_aot_autograd = find_function("torch._functorch.aot_autograd:aot_module_simplified")
_joint_passes = find_function("torch._inductor.compile_fx:_recursive_joint_graph_passes")
_LEAVING_THE_OUTER_TRACE = (
    find("torch._dispatch.python:suspend_functionalization"),
    find("torch._subclasses.functional_tensor:disable_functional_mode"),
    find("torch.utils._python_dispatch:_disable_current_modes"),
)

# AOTAutograd's frames lie between `trace` and the hooks in `attach`.
_tracing: contextvars.ContextVar[_Forward | None] = contextvars.ContextVar("piece", default=None)

Autocast = tuple[tuple[bool, torch.dtype], ...]
"""For each kind of device, whether autocast is on, and its dtype."""


class Traced(NamedTuple):
    """The forward graph returns the piece's outputs, then what it saves for the backward one."""

    forward: GraphModule
    backward: GraphModule | None
    differentiable: list[bool]  # for each of the piece's outputs
    gradients: Hashable  # the layouts of the gradients that the backward graph takes


class _Done(BaseException):
    """Takes the graphs out of AOTAutograd, past its handlers, before it compiles them."""


def without_aot_cache() -> AbstractContextManager[None]:
    """A ``with`` block in which AOTAutograd neither reads nor writes its cache."""
    off = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    return _functorch_settings.patch(off)  # type: ignore[no-any-return]


def blank_like(value: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def autocast_state() -> Autocast:
    return tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES)


@contextlib.contextmanager
def autocasting(state: Autocast) -> Iterator[None]:
    def apply(values: Autocast) -> None:
        for device, (enabled, dtype) in zip(_DEVICES, values, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    before = autocast_state()
    apply(state)
    try:
        yield
    finally:
        apply(before)


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """Makes a blank tensor that is no leaf, since autograd lets nothing write to a leaf."""

    @staticmethod
    def forward(ctx: object, leaf: torch.Tensor) -> torch.Tensor:
        return blank_like(leaf)


class _Forward(torch.nn.Module):  # type: ignore[misc]
    """The piece, under the autocast state of its call. Its backward pass runs under the graph's."""

    def __init__(self, piece: Piece, gradients: Sequence[torch.Tensor] | None) -> None:
        super().__init__()
        self.piece = piece
        self.autocast = autocast_state()
        self.differentiable: list[bool] = []
        self.gradients = gradients  # tensors with the layouts to trace the backward pass for

    def forward(self, *args: Any) -> tuple[torch.Tensor, ...]:
        with autocasting(self.autocast), torch.fx.traceback.preserve_node_meta():
            outputs = self.piece.run(*args)
        given = {roles.memory_of(arg) for arg in args if isinstance(arg, torch.Tensor)}
        if len(set(map(roles.memory_of, outputs)) - given) < len(outputs):
            raise Reason.ALIASED_RESULT.error()
        self.differentiable = [output.requires_grad for output in outputs]
        if self.gradients is None:  # a gradient is usually laid out as its output is
            self.gradients = [output for output in outputs if output.requires_grad]
        return outputs


def layouts_of_gradients(gradients: Sequence[torch.Tensor]) -> Hashable:
    return tuple((each.dtype, layout_of((each.shape, each.stride()))) for each in gradients)


def trace(
    piece: Piece,
    args: Sequence[Any],
    gradients: Sequence[torch.Tensor] | None,
    options: dict[str, Any],
    graphs_autocast: Autocast,
) -> Traced:
    """The graphs of ``piece`` for arguments like these. ``options`` are Inductor's for AOTAutograd.

    The backward graph is traced for ``gradients``, or with None for ones laid out as the outputs.
    Raises ``UnshareableError`` unless they are pure, and their outputs are tensors of their own.
    """
    module = _Forward(piece, gradients)
    fake_mode = _current_fake_mode()

    def inference(gm: GraphModule, _: object) -> None:
        checks.check(gm)
        raise _Done(_joint_passes(gm) or gm, None)  # torch 2.9 returns nothing

    def partition(joint: GraphModule, inputs: object, **more: Any) -> None:
        checks.check(joint)
        joint.meta[IS_PIECE] = True
        more["static_lifetime_input_indices"] = list(piece.static)
        raise _Done(*options["partition_fn"](joint, inputs, **more))

    def blank(arg: object) -> object:
        if not isinstance(arg, torch.Tensor):
            return arg
        with fake_mode:
            made = blank_like(arg).requires_grad_(arg.requires_grad and torch.is_grad_enabled())
            return made if arg.is_leaf else _Computed.apply(made)

    with contextlib.ExitStack() as stack:
        for leave in _LEAVING_THE_OUTER_TRACE:
            stack.enter_context(leave())
        stack.enter_context(_in_context(_TracingContext(fake_mode)))
        stack.enter_context(without_aot_cache())
        stack.enter_context(autocasting(graphs_autocast))
        stack.enter_context(scoped(_tracing, module))
        stack.callback(setattr, fake_mode, "epoch", fake_mode.epoch)
        try:
            _aot_autograd(
                module,
                list(map(blank, args)),
                fw_compiler=inference,
                partition_fn=partition,
                decompositions=options["decompositions"],
                keep_inference_input_mutations=True,
            )
        except _Done as done:
            forward, backward = done.args
        else:
            raise RuntimeError("AOTAutograd made no graph of a layer")
    differentiable = [each and backward is not None for each in module.differentiable]
    return Traced(forward, backward, differentiable, layouts_of_gradients(module.gradients or ()))


def _refuse_written_inputs(
    original: Stock, *args: Any, fw_metadata: ViewAndMutationMeta, **kwargs: Any
) -> Any:
    """AOTAutograd has run the piece once, and so knows which inputs it writes."""
    if _tracing.get() and any(info.mutates_data for info in fw_metadata.input_info):
        raise Reason.WRITES_INPUT.error()
    return original(*args, fw_metadata=fw_metadata, **kwargs)


def _trace_joint(
    original: Stock, *args: Any, fw_metadata: ViewAndMutationMeta, **kwargs: Any
) -> Any:
    """Trace a piece's backward pass for its real gradients. Stock would make them contiguous."""
    if module := _tracing.get():
        with _current_fake_mode():
            fw_metadata.traced_tangents = list(map(blank_like, module.gradients or ()))
    return _refuse_written_inputs(original, *args, fw_metadata=fw_metadata, **kwargs)


def _recomputes_random_ops(original: Stock, *args: Any, **kwargs: Any) -> bool:
    """Say that a piece recomputes no random op, as ``checks`` has seen.

    The partitioner counts attention as random, even without dropout.
    """
    return _tracing.get() is None and bool(original(*args, **kwargs))


def attach(patches: Patches) -> None:
    """Correct two guesses that AOTAutograd makes of a whole graph, and that a piece need not."""
    module = "torch._functorch._aot_autograd.graph_compile"
    patches.wrap(f"{module}:aot_dispatch_base_graph", _refuse_written_inputs)
    patches.wrap(f"{module}:aot_dispatch_autograd_graph", _trace_joint)
    patches.wrap("torch._functorch.partitioners:has_recomputable_rng_ops", _recomputes_random_ops)
