"""Leaves a graph to eager mode where this stage cannot make its compile right.

Dynamo does that for a frame (``frames``). A backward graph is compiled later, when its frame has
long run, so here its ops are run one by one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import memory_of
from ...tracing import graphs
from .compiles import VIEWS, CannotCompileError, OverlapError, StageError

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_functional = find(f"{_HOPS}:triton_kernel_wrapper_functional")
_mutation = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
_LAUNCH = ("kernel_idx", "constant_args_idx", "grid", "tma_descriptor_metadata")


def refusal_behind(context: Context, error: BaseException | None) -> CannotCompileError | None:
    """Our refusal, which Inductor and Dynamo have wrapped in errors of their own.

    None for any other error, and under ``strict`` for a fault of ours, since those must surface.
    """
    while error is not None and not isinstance(error, CannotCompileError):
        error = error.__cause__ or error.__context__
    return None if isinstance(error, StageError) and context.settings.strict else error


def tell(context: Context, refusal: CannotCompileError) -> None:
    """Warn once, and put a line in the report."""
    if isinstance(refusal, OverlapError):
        context.faults.cannot_mend(refusal.kernel, refusal.cause)
    elif isinstance(refusal, StageError):
        context.faults.warn_once("views", f"views left a graph to eager mode ({refusal.why})")


def _copy_with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def _launch_on_copies(call: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A functional launch, which may be one that ``bases`` has rewritten."""
    arguments = dict(call["kwargs"])
    results = {name: _copy_with_gaps(arguments[name]) for name in call["tensors_to_clone"]}
    arguments.update(results)
    for name, view in arguments.pop(VIEWS, {}).items():
        if view:
            base, size, stride, offset, dtype = view
            arguments[name] = results[base].as_strided(size, stride, offset).view(dtype)
    _mutation(**{name: call[name] for name in _LAUNCH}, kwargs=arguments)
    return results


class _Uncompiled(Interpreter):  # type: ignore[misc]
    """Runs an ATen graph, and its subgraphs, in eager mode."""

    def __init__(self, gm: GraphModule, tuned: set[Node]) -> None:
        super().__init__(gm)
        self._tuned = tuned

    def run_node(self, node: Node) -> Any:
        if node.target is not _functional:
            return super().run_node(node)
        _, call = self.fetch_args_kwargs_from_env(node)
        if node not in self._tuned:
            # Tracing may have lost `restore_value`, so a launch that tunes spoils its results.
            _launch_on_copies(call)
            self._tuned.add(node)
        return _launch_on_copies(call)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, GraphModule):
            return lambda *inputs: _Uncompiled(value, self._tuned).run(*inputs)
        return value


def _uncompiled(gm: GraphModule) -> Callable[[list[Any]], Any]:
    """``gm`` as AOTAutograd expects a compiled graph: a function of a list of inputs."""
    tuned: set[Node] = set()

    def run(inputs: list[Any]) -> Any:
        return _Uncompiled(gm, tuned).boxed_run(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def rescue_backward_graphs(context: Context, patches: Patches) -> None:
    """Run a backward graph uncompiled if this stage fails on it."""

    def compile_backward(original: Stock, gm: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if not any(node.target is _functional for node in graphs.nodes_of(gm)):
            return original(gm, *args, **kwargs)
        untouched = copy.deepcopy(gm)  # Inductor's passes edit it
        try:
            return original(gm, *args, **kwargs)
        except Exception as error:
            if (refusal := refusal_behind(context, error)) is None:
                raise
        tell(context, refusal)
        return _uncompiled(untouched)

    patches.wrap("torch._inductor.compile_fx:compile_fx_backward", compile_backward, "gm")
