"""Keeps the gradient of an ``autograd.Function`` that returns a view, or a tensor that it wrote.

Torch 2.11 makes every tensor of a Function's forward pass a hidden output, in case a side effect
has kept it. One that shares memory with a real output then takes that output's place in autograd,
and its gradient is thrown away. Liger's RMSNorm returns such a view. Needless on other releases.

It acts with or without a launch: the kernel may be inside a custom op, where tracing meets none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find
from ...support.tensors import storage_if_any

if TYPE_CHECKING:
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE = "torch._dynamo.variables.higher_order_ops"
_COLLECT = f"{_MODULE}:collect_intermediate_outputs"
_Variable = find("torch._dynamo.variables:VariableTracker")
_MadeInFrame = find("torch._dynamo.variables.base:AttributeMutationNew")
_break_graph = find("torch._dynamo.exc:unimplemented")


def _storage(variable: Any) -> int | None:
    return storage_if_any(variable.as_proxy().node.meta.get("example_value"))


def _still_in_reach(tx: InstructionTranslator) -> set[int]:
    """The ids of the variables that the program can use once the Function has returned."""
    effects = tx.output.side_effects
    written = effects._get_modified_vars()
    left: list[Any] = [each for each in written if not isinstance(each.mutation_type, _MadeInFrame)]
    frame = tx
    while frame is not None:
        left += [frame.stack, frame.symbolic_locals]
        frame = frame.parent
    reached: set[int] = set()
    visited: dict[int, Any] = {}

    def reach(variable: Any) -> None:
        reached.add(id(variable))
        if variable in effects.store_attr_mutations:
            left.append(effects.store_attr_mutations[variable])

    while left:
        _Variable.visit(reach, left.pop(), visited)
    return reached


def hide_no_aliases(context: Context, patches: Patches) -> None:
    """Drop those hidden outputs. A Function that needs one is left to eager."""
    if not exists(_COLLECT):
        return
    function_op = getattr(find(f"{_MODULE}:AutogradFunctionApplyVariable"), "_HOP_NAME", None)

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
        if tracer.source_target != function_op or not context.enabled():
            return hidden
        aliases: set[int] = set()
        is_needed = True  # if we fail to find out, eager is right
        with context.faults.catching("launches"):
            returned = set(map(_storage, outputs)) - {None}
            aliases = {id(each) for each in hidden if _storage(each) in returned}
            is_needed = bool(aliases and aliases & _still_in_reach(tx))
        if is_needed:
            _break_graph(
                gb_type="autograd.Function keeps a tensor that shares memory with its result",
                context="inductor_dedup",
                explanation="A graph of this torch release would lose the Function's gradient.",
                hints=["Keep a clone of that tensor, or keep the result outside the Function."],
            )
        return [each for each in hidden if id(each) not in aliases]

    patches.wrap(_COLLECT, collect, "tx", "subtracer", "graph_output_vts")
