"""Keeps the gradient of an ``autograd.Function`` that returns a view, or a tensor that it wrote.

Torch 2.11 makes every tensor of a Function's forward pass a hidden output, in case a side effect
has kept it. One that shares memory with a real output then takes that output's place in autograd,
and its gradient is thrown away. Liger's RMSNorm returns such a view. Needless on other releases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find
from ...support.tensors import storage_if_any
from ...tracing.launch import TracedLaunch, translator_at_work

if TYPE_CHECKING:
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE = "torch._dynamo.variables.higher_order_ops"
_COLLECT = f"{_MODULE}:collect_intermediate_outputs"
_LAUNCHES = "_inductor_dedup_launches"
_HAS_HIDDEN_ALIASES = "_inductor_dedup_has_hidden_aliases"  # from before the first launch
_TraceAfresh = find("torch._dynamo.exc:UnspecializeRestartAnalysis")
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


def hide_no_aliases(context: Context, patches: Patches) -> Callable[[TracedLaunch], None]:
    """Returns what to tell of each launch. A frame without one is traced as in stock."""

    def note_launch(launch: TracedLaunch) -> None:
        if (tx := launch.tx or translator_at_work()) is None:
            return
        notes = vars(tx.speculation_log)  # which all attempts at one frame share
        notes[_LAUNCHES] = True
        # An op's body cannot start the trace again, so there the next launch does.
        if launch.tx is not None and notes.pop(_HAS_HIDDEN_ALIASES, False):
            raise _TraceAfresh(restart_reason="an earlier autograd.Function would lose a gradient")

    if not exists(_COLLECT):
        return note_launch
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
        if tracer.source_target == function_op:
            with context.faults.catching("launches"):
                notes = vars(tx.speculation_log)
                returned = set(map(_storage, outputs)) - {None}
                aliases = {id(each) for each in hidden if _storage(each) in returned}
                if aliases and _LAUNCHES in notes:
                    aliases -= _kept_by_side_effects(tx)
                    return [each for each in hidden if id(each) not in aliases]
                if aliases:
                    notes[_HAS_HIDDEN_ALIASES] = True
        return hidden

    patches.wrap(_COLLECT, collect, "tx", "subtracer", "graph_output_vts")
    return note_launch
