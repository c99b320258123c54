"""Keeps the gradient of an ``autograd.Function`` that returns a view, or a tensor that it wrote.

Torch 2.11 makes every tensor of a Function's forward pass a hidden output, in case a side effect
has kept it. One that shares memory with a real output then takes that output's place in autograd,
and its gradient is thrown away. Liger's RMSNorm returns such a view. Needless on other releases.

It acts with or without a launch: the kernel may be inside a custom op, where tracing meets none.
"""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find
from ...support.scoping import scoped
from ...support.tensors import storage_if_any
from ...tracing.launch import fake_value

if TYPE_CHECKING:
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE = "torch._dynamo.variables.higher_order_ops"
_COLLECT = f"{_MODULE}:collect_intermediate_outputs"
_APPLY = f"{_MODULE}:AutogradFunctionApplyVariable"

# While a Function is traced: each of its aliases, with the output that stands for it afterwards.
_replaced: contextvars.ContextVar[list[tuple[Any, Any]]] = contextvars.ContextVar("aliases")


def _without_aliases(
    tx: InstructionTranslator, hidden: Sequence[Any], outputs: Sequence[Any]
) -> list[Any]:
    """A real output stands for itself under another name, and a detached tensor for any alias."""
    returned = {id(fake_value(each)): each for each in outputs}
    storages = {storage_if_any(fake_value(each)) for each in outputs} - {None}
    harmless = []
    for each in hidden:
        if storage_if_any(fake_value(each)) not in storages:
            harmless.append(each)
        elif id(fake_value(each)) in returned:
            _replaced.get().append((each, returned[id(fake_value(each))]))
        else:
            harmless.append(each.call_method(tx, "detach", [], {}))
            _replaced.get().append((each, harmless[-1]))
    return harmless


def hide_no_aliases(context: Context, patches: Patches) -> None:
    """Replace those hidden outputs, in the graph and for whatever has kept them."""
    if not exists(_COLLECT) or not exists(f"{_APPLY}._HOP_NAME"):
        return
    function_op = find(_APPLY)._HOP_NAME

    def collect(
        original: Stock,
        tx: InstructionTranslator,
        tracer: SubgraphTracer,
        outputs: Sequence[Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden = original(tx, tracer, outputs, *args, **kwargs)
        if tracer.source_target == function_op and context.enabled():
            with context.faults.catching("launches"):
                return _without_aliases(tx, hidden, outputs)
        return hidden

    patches.wrap(_COLLECT, collect, "tx", "subtracer", "graph_output_vts")


def trace_function(original: Stock, /, *args: Any) -> Any:
    """Around Dynamo's trace of a Function, after which its aliases can be used again."""
    replaced: list[tuple[Any, Any]] = []
    with scoped(_replaced, replaced):
        result = original(*args)
    for alias, output in replaced:  # which stock has by now moved into the outer graph
        alias.proxy = output.proxy
        alias.requires_grad = output.requires_grad
        alias.has_grad_fn = output.has_grad_fn
    return result
