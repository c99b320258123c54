"""Keeps the gradient of an ``autograd.Function`` that returns a view, or a tensor that it wrote.

Torch 2.11 makes every tensor of a Function's forward pass a hidden output, in case a side effect
has kept it. One that shares memory with a real output then takes that output's place in autograd,
and its gradient is thrown away. Liger's RMSNorm returns such a view. Needless on other releases.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find
from ...support.tensors import storage_if_any

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE = "torch._dynamo.variables.higher_order_ops"
_COLLECT = f"{_MODULE}:collect_intermediate_outputs"
_Variable = find("torch._dynamo.variables:VariableTracker")
_EXISTING = tuple(
    find(f"torch._dynamo.variables.base:{kind}MutationExisting") for kind in ("Attribute", "Value")
)


def _storage(variable: Any) -> int | None:
    return storage_if_any(variable.as_proxy().node.meta.get("example_value"))


def _kept_by_side_effects(tx: InstructionTranslator) -> set[int]:
    """The ids of the variables that have been stored in an object from outside the graph."""
    effects = tx.output.side_effects
    kept: set[int] = set()
    for holder in effects._get_modified_vars():
        if isinstance(holder.mutation_type, _EXISTING):
            contents = holder, effects.store_attr_mutations.get(holder, {})
            _Variable.visit(lambda variable: kept.add(id(variable)), contents)
    return kept


def hide_no_aliases(context: Context, patches: Patches) -> Callable[[OutputGraph], None]:
    """Returns what to tell of each graph that launches a kernel."""
    launching = weakref.WeakSet[Any]()  # each graph's root tracer

    def note_graph(output: OutputGraph) -> None:
        launching.add(output.root_tracer)

    if not exists(_COLLECT):
        return note_graph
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
        if tx.output.root_tracer in launching and tracer.source_target == function_op:
            with context.faults.catching("launches"):
                returned = set(map(_storage, outputs)) - {None}
                if aliases := {id(each) for each in hidden if _storage(each) in returned}:
                    aliases -= _kept_by_side_effects(tx)
                    return [each for each in hidden if id(each) not in aliases]
        return hidden

    patches.wrap(_COLLECT, collect, "tx", "subtracer", "graph_output_vts")
    return note_graph
