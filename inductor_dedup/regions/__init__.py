"""The ``regions`` stage: Dynamo traces each distinct layer of a stack once, from torch 2.12.

The first layer is traced as stock traces it. If it launches a kernel, the next is traced as one of
Dynamo's reusable regions, which Dynamo repeats for each later layer that passes its guards. The
regions are written out again before the backend is given the graph.
"""

from __future__ import annotations

import contextvars
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ..building.inductor_pool import will_compile
from ..context import Context, Wrapper
from ..layers.finding import roles
from ..layers.lowering import write_out
from ..support.patching import Patches, exists, find
from ..support.scoping import scoped
from ..tracing.graphs import triton_op_name
from . import reuse
from .reuse import REGIONS

_SHORTEST_STACK = 4  # layers; one is traced as stock does, and one as a region
_SPARE_MISSES = 2  # regions that may be traced in vain, beyond one for each that is repeated
_in_layer = contextvars.ContextVar("in_layer", default=False)
_refused = contextvars.ContextVar[dict[type, str] | None]("refused", default=None)


def _call_layer(key: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


setattr(_call_layer, "__marked_compile_region_max_reuse_entries__", 2**16)  # noqa: B010


@dataclass
class _Stacks:
    """What one attempt to trace a frame has learnt about each class of layer."""

    worthwhile: dict[type, bool] = field(default_factory=dict)
    misses: Counter[type] = field(default_factory=Counter)
    guards_of_last: list[Any] = field(default_factory=list)
    repeated: int = 0


def _stacks(output: Any) -> _Stacks:
    found: _Stacks = vars(output).setdefault("_inductor_dedup_stacks", _Stacks())
    return found


def _is_in_a_stack(module: Any, tx: Any) -> bool:
    """Whether it is one of several layers of its class in a ``ModuleList`` or the like."""
    if type(module).__name__ != "UnspecializedNNModuleVariable" or not module.source:
        return False
    source = module.source
    while "NNModuleSource" in type(source).__name__:
        source = source.base
    if not str(getattr(source, "index", "")).isdigit() or not hasattr(source, "base"):
        return False
    siblings = tx.output.resolve_source_value(source.base)
    siblings = siblings.values() if isinstance(siblings, dict) else siblings
    return sum(type(each) is type(module.value) for each in siblings) >= _SHORTEST_STACK


def _launches(nodes: list[torch.fx.Node], output: Any) -> bool:
    bodies = (output.nn_modules.get(node.target) for node in nodes if node.op == "get_attr")
    inner = [node for body in bodies if hasattr(body, "graph") for node in body.graph.nodes]
    return any(
        roles.name_of(n) == roles.LAUNCH or triton_op_name(n.target) for n in (*nodes, *inner)
    )


def _nodes_since(output: Any, count: int) -> list[torch.fx.Node]:
    latest = (node for node in reversed(output.graph.nodes) if node.op != "placeholder")
    return list(itertools.islice(latest, len(output.graph.nodes) - count))


def attach(context: Context, patches: Patches) -> Wrapper | bool:
    """Returns what wraps a frame's compile, or False where Dynamo cannot repeat a region."""
    if not exists(f"{REGIONS}:stamp_out_subgraph"):
        return False
    variables, restart = find("torch._dynamo:variables"), find("torch._dynamo.exc:RestartAnalysis")
    region = find(f"{REGIONS}:InvokeSubgraphHigherOrderVariable")
    is_from = find("torch._dynamo.source:is_from_source")

    def as_region(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """None if these arguments, or what the last layer read, rule a region out."""
        stacks, kind = _stacks(tx.output), type(module.value)
        sources = (guard.originating_source for guard in stacks.guards_of_last)
        if any(each != module.source and is_from(each, module.source) for each in sources):
            return None  # a read of this layer by its name would pass for a read of `self`
        if not (key := reuse.key_of(module, tx, args, kwargs)):
            return None
        call = [variables.UserFunctionVariable(_call_layer), variables.ConstantVariable(key)]
        hop = region(torch.ops.higher_order.invoke_subgraph)
        with reuse.tracing(tx) as attempt:
            result = hop.call_function(tx, [*call, module, *args], kwargs)
        stacks.repeated += attempt.repeated
        stacks.misses[kind] += -1 if attempt.repeated else 1
        stacks.worthwhile[kind] = stacks.misses[kind] <= _SPARE_MISSES
        return result

    def call_module(original: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        refused, wanted = _refused.get(), False
        if refused is not None and not _in_layer.get() and type(module.value) not in refused:
            with context.faults.catching("regions"):
                at_top = tx.output.current_tracer.parent is None and not tx.output.export
                wanted = at_top and will_compile(tx) and _is_in_a_stack(module, tx)
        if refused is None or not wanted:
            return original(module, tx, args, kwargs)
        output, kind, result = tx.output, type(module.value), None
        stacks, nodes, guards = _stacks(output), len(output.graph.nodes), len(output.guards)
        changed = len(output.side_effects.mutated_sources)
        with scoped(_in_layer, True):
            if stacks.worthwhile.get(kind):
                try:
                    result = as_region(module, tx, args, kwargs)
                except restart:
                    raise
                except Exception as error:  # stock's own trace meets it again, if it is the user's
                    refused[kind] = str(error).strip().partition("\n")[0]
                    tx.speculation_log.clear()
                    raise restart(restart_reason="a layer cannot be a region") from None
            result = original(module, tx, args, kwargs) if result is None else result
        with context.faults.catching("regions"):
            stacks.guards_of_last = reuse.guards_since(output, guards)
            if kind not in stacks.worthwhile:
                wanted = context.settings.layers == "all" or _launches(
                    _nodes_since(output, nodes), output
                )
                stacks.worthwhile[kind] = wanted and changed == len(
                    output.side_effects.mutated_sources
                )
        return result

    def compile_frame(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        refused: dict[type, str] = {}
        with scoped(_refused, refused if context.enabled() else None), scoped(_in_layer, False):
            compiled = original(*args, **kwargs)
        traced = {f"{kind.__name__}: traced each time ({why})": 1 for kind, why in refused.items()}
        context.ledger.layers(0, 0, traced)
        return compiled

    def call_backend(original: Any, output: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        if calls := [node for node in gm.graph.nodes if node.meta.get(reuse.MARK)]:
            for module in {gm, *(getattr(gm, node.args[0].target) for node in calls)}:
                roles.note_aliases(module)
            write_out(gm, calls)
        if repeated := _stacks(output).repeated:
            context.ledger.avoid("traces", repeated)
        return original(output, gm, *args, **kwargs)

    reuse.attach(patches)
    patches.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", call_backend, "self")
    path = "torch._dynamo.variables.nn_module:UnspecializedNNModuleVariable.call_function"
    patches.wrap(path, call_module, "self", "tx", "args", "kwargs")
    return compile_frame
