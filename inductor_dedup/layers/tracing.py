"""Runs AOTAutograd on one piece, from inside the trace of the whole graph, for its ATen graphs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..support.patching import Patches, find
from ..support.scoping import scoped
from ..tracing.graphs import nodes_of
from .finding import roles
from .finding.descriptions import UnshareableError, layout_of
from .folding import Piece

_DEVICES = ("cpu", "cuda", "xpu")
_OPENED_BY_INDUCTOR = ("triton_kernel_wrapper_functional", "auto_functionalized")
_checked = contextvars.ContextVar("checked", default=False)
_tracing: contextvars.ContextVar[_Forward | None] = contextvars.ContextVar("piece", default=None)

Autocast = tuple[tuple[bool, torch.dtype], ...]


class Traced(NamedTuple):
    """The forward graph returns the piece's outputs, then what it saves for the backward one."""

    forward: GraphModule
    backward: GraphModule | None
    differentiable: list[bool]  # for each of the piece's outputs
    gradients: Hashable  # the layouts of the gradients that the backward graph takes


class _Done(BaseException):
    """Takes the graphs out of AOTAutograd, past its handlers, before it compiles them."""


def without_aot_cache() -> Any:
    """A ``with`` block in which AOTAutograd neither reads nor writes its cache."""
    config = find("torch._functorch:config")
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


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
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            raise UnshareableError("a result is not a tensor")
        given = {roles.memory_of(arg) for arg in args if isinstance(arg, torch.Tensor)}
        if len(set(map(roles.memory_of, outputs)) - given) < len(outputs):
            raise UnshareableError("a result shares memory with an input or with another result")
        self.differentiable = [output.requires_grad for output in outputs]
        if self.gradients is None:  # a gradient is usually laid out as its output is
            self.gradients = [output for output in outputs if output.requires_grad]
        return outputs


def _check_op(op: Any, node: Node) -> None:
    if why := roles.why_op_stays_outside(op):
        raise UnshareableError(f"it holds {op}, and {why}")
    if op is node.target and op._schema.is_mutable:
        raise UnshareableError("it writes one of its inputs")
    if "convolution" in op.name():
        raise UnshareableError("Inductor chooses a convolution's layout for the whole graph")
    names = [each.name for each in op._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    no_dropout = op is node.target and "dropout_p" in names and given.get("dropout_p", 0) == 0
    if torch._C.Tag.nondeterministic_seeded in op.tags and not no_dropout:
        raise UnshareableError("it draws random numbers")


def _check(gm: GraphModule) -> None:
    """Refuse an ATen graph that would not do the same as a subgraph of a CUDA graph."""
    devices = set()
    for node in nodes_of(gm):
        if isinstance(node.target, torch._ops.OpOverload):
            _check_op(node.target, node)
        elif node.op == "get_attr":
            raise UnshareableError("it holds a constant tensor or a subgraph")
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            if not roles.name_of(node).startswith(_OPENED_BY_INDUCTOR):
                raise UnshareableError(f"it holds {roles.name_of(node)}")
            if node.args:
                _check_op(node.args[0], node)
        if node.op != "output":
            layout_of(tree_leaves(node.meta.get("val")))
            # Attention returns its unused random state on the CPU, or on no device.
            tensors = roles.tensors_of(node) if node.users else []
            is_state = "getitem" in node.name and all(not tensor.ndim for tensor in tensors)
            if len(tensors) == 1 and not is_state:
                devices.add(tensors[0].device)
    if len(devices) > 1:
        raise UnshareableError("it works on more than one device")
    ops = [node for node in nodes_of(gm) if isinstance(node.target, torch._ops.OpOverload)]
    only_ops = SimpleNamespace(graph=SimpleNamespace(nodes=ops))  # it cannot read a launch
    if find("torch._inductor.utils:get_first_incompatible_cudagraph_node")(only_ops):
        raise UnshareableError("it cannot be captured in a CUDA graph")


def layouts_of_gradients(gradients: Sequence[torch.Tensor]) -> Hashable:
    return tuple((each.dtype, layout_of((each.shape, each.stride()))) for each in gradients)


def trace(
    piece: Piece,
    args: Sequence[Any],
    gradients: Sequence[torch.Tensor] | None,
    options: dict[str, Any],
    outer: Autocast,
) -> Traced:
    """The graphs of ``piece`` for arguments like these. ``options`` are Inductor's for AOTAutograd.

    The backward graph is traced for ``gradients``, or with None for ones laid out as the outputs.

    Raises ``UnshareableError`` unless they are pure, and their outputs are tensors of their own.
    """
    module = _Forward(piece, gradients)
    guards = find("torch:_guards")
    fake_mode = guards.detect_fake_mode()

    def inference(gm: GraphModule, _: Any) -> None:
        _check(gm)
        if len(gm.graph.output_node().args[0]) != len(module.differentiable):
            raise UnshareableError("it writes one of its inputs")
        passed = find("torch._inductor.compile_fx:_recursive_joint_graph_passes")(gm)
        raise _Done(passed or gm, None)  # torch 2.9 returns nothing

    def partition(joint: GraphModule, inputs: Any, **more: Any) -> None:
        _check(joint)
        if more["num_fwd_outputs"] != len(module.differentiable):
            raise UnshareableError("it writes one of its inputs")
        more["static_lifetime_input_indices"] = list(piece.static)
        with scoped(_checked, True):
            raise _Done(*options["partition_fn"](joint, inputs, **more))

    def blank(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        with fake_mode:
            made = blank_like(arg)
        return made.requires_grad_(arg.requires_grad and torch.is_grad_enabled())

    with contextlib.ExitStack() as stack:
        stack.enter_context(find("torch._dispatch.python:suspend_functionalization")())
        stack.enter_context(find("torch._subclasses.functional_tensor:disable_functional_mode")())
        stack.enter_context(find("torch.utils._python_dispatch:_disable_current_modes")())
        stack.enter_context(guards.tracing(guards.TracingContext(fake_mode)))
        stack.enter_context(without_aot_cache())
        stack.enter_context(autocasting(outer))
        stack.enter_context(scoped(_tracing, module))
        stack.callback(setattr, fake_mode, "epoch", fake_mode.epoch)
        try:
            find("torch._functorch.aot_autograd:aot_module_simplified")(
                module,
                list(map(blank, args)),
                fw_compiler=inference,
                partition_fn=partition,
                decompositions=options["decompositions"],
                keep_inference_input_mutations=True,
            )
        except _Done as done:
            forward, backward = done.args
            grads = [each and backward is not None for each in module.differentiable]
            return Traced(forward, backward, grads, layouts_of_gradients(module.gradients or ()))
    raise UnshareableError("AOTAutograd made no graph of it")


def attach(patches: Patches) -> None:
    """Correct two guesses that AOTAutograd makes of a whole graph, and that a piece need not."""

    def recomputes_random_ops(original: Any, *args: Any, **kwargs: Any) -> bool:
        """Attention counts as random even without dropout. In a piece, it is known not to be."""
        return not _checked.get() and bool(original(*args, **kwargs))

    def trace_joint(original: Any, *args: Any, fw_metadata: Any, **kwargs: Any) -> Any:
        """It would make the gradients contiguous, and the ops behind them would see that."""
        if module := _tracing.get():
            gradients = module.gradients or ()
            if len(gradients) != len(fw_metadata.traced_tangents):
                raise UnshareableError("it writes one of its inputs")
            with torch._guards.detect_fake_mode():
                fw_metadata.traced_tangents = list(map(blank_like, gradients))
        return original(*args, fw_metadata=fw_metadata, **kwargs)

    joint = "torch._functorch._aot_autograd.graph_compile:aot_dispatch_autograd_graph"
    patches.wrap(joint, trace_joint)
    patches.wrap("torch._functorch.partitioners:has_recomputable_rng_ops", recomputes_random_ops)
