"""Makes a repeated region as safe as a trace of its own.

Dynamo repeats a region on its author's word that the calls are alike. Nobody has given that word
here, so a layer must also match in what it shares with others, and it gets guards of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..layers.finding import roles
from ..layers.finding.descriptions import UnshareableError, layout_of
from ..layers.finding.steps import check_node
from ..layers.tracing import autocast_state
from ..mends.views.bases import certainly, is_dense
from ..support.patching import Patches, find
from ..support.scoping import scoped
from ..tracing.graphs import nodes_of

REGIONS = "torch._dynamo.variables.invoke_subgraph"
MARK = "inductor_dedup_region"  # in the `meta` of a call that is to be written out


@dataclasses.dataclass
class Attempt:
    """One call of a layer as a region."""

    guards_before: int
    repeated: bool = False
    reusable: bool = False
    clones: dict[Any, Any] = dataclasses.field(default_factory=dict)


_attempt = contextvars.ContextVar[Attempt | None]("attempt", default=None)


def guards_since(output: Any, count: int) -> list[Any]:
    return list(itertools.islice(output.guards, count, None))


def _modes() -> object:
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    backends = torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    return grad, autocast_state(), backends, torch.are_deterministic_algorithms_enabled()


def _effects(tx: Any) -> object:
    """What a layer may change without Dynamo's counting it as a side effect."""
    output = tx.output
    lists = output.random_calls, output.side_effects.tensor_hooks, output.root_tx.debug_locals
    return _modes(), list(map(len, lists))


def key_of(module: Any, tx: Any, args: Any, kwargs: Any) -> str | None:
    """What two calls must have in common beyond Dynamo's own conditions, or None if no two can."""
    given = find(f"{REGIONS}:build_input_fingerprint")(tx, list(args), kwargs)
    transformed = torch._C._functorch.peek_interpreter_stack()
    if given.has_unknown or transformed or tx.symbolic_torch_function_state.mode_stack:
        return None
    nodes = [each.as_proxy().node for _, each in given.flat_vts if hasattr(each, "proxy")]
    tensors = [tensor for node in nodes for tensor in roles.tensors_of(node)]
    if not all(map(roles.is_plain, tensors)):
        return None
    offsets = [tensor.storage_offset() for tensor in tensors]
    sources = [source and source.name for source in given.arg_sources]
    same = list(map(nodes.index, nodes))
    return repr((id(type(module.value)), _modes(), sources, same, offsets))


def _check_body(body: Any, modules: dict[str, Any]) -> None:
    for node in body.graph.find_nodes(op="get_attr"):  # which the whole graph will have to hold
        inner = getattr(body, node.target, None)
        if not isinstance(inner, torch.fx.GraphModule) or inner is not modules.get(node.target):
            raise UnshareableError("it uses a constant of the graph")
    for node in nodes_of(body):
        check_node(node)
        if node.meta.get("unbacked_bindings") or node.meta.get("custom"):
            raise UnshareableError("it has a size that depends on the data, or an annotation")
    for tensor in (
        t for n in body.graph.output_node().all_input_nodes for t in roles.tensors_of(n)
    ):
        layout_of(tensor)
        if not (is_dense(tensor) and certainly(tensor.storage_offset() == 0)):
            raise UnshareableError("it returns part of a tensor")


@contextlib.contextmanager
def tracing(tx: Any) -> Iterator[Attempt]:
    """Around a call of a region. Raises unless it can be repeated."""
    before = _effects(tx)
    with scoped(_attempt, attempt := Attempt(len(tx.output.guards))):
        yield attempt
    if not (attempt.repeated or attempt.reusable) or _effects(tx) != before:
        raise UnshareableError("it has a side effect, or returns more than tensors")
    calls = tx.output.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    calls[-1].meta[MARK] = True
    if not attempt.repeated:
        _check_body(tx.output.nn_modules[calls[-1].args[0].target], tx.output.nn_modules)


def _mover(entry: Any, fingerprint: Any) -> Callable[[Any], Any]:
    """Turns a source within the layer that was traced into the same within this one."""
    moved = find(f"{REGIONS}:build_source_replacement")(entry.arg_sources, fingerprint.arg_sources)
    return operator.methodcaller("clone", lambda part: moved.get(part, part))


def _reader(tx: Any) -> Callable[[Any], Any]:
    scope, known = {"G": tx.output.root_tx.f_globals, "L": tx.output.root_tx.f_locals}, {}  # type: ignore[var-annotated]
    return lambda source: source.get_value(scope, {}, known)


def _clone_once(original: Any, source: Any, transform_fn: Any = None) -> Any:
    """Safe because sources are frozen, and a region's transform only looks them up in a table."""
    if not (attempt := _attempt.get()):
        return original(source, transform_fn)
    if (key := (id(source), transform_fn)) not in attempt.clones:
        attempt.clones[key] = source, original(source, transform_fn)  # which keeps its id taken
    return attempt.clones[key][1]


def attach(patches: Patches) -> None:
    conditions: dict[int, Any] = {}  # the latest match, from its lookup until it is repeated

    def build_condition(original: Any, tx: Any, fingerprint: Any, sources: Any) -> Any:
        if attempt := _attempt.get():  # stock misses guards on what it never wrapped as a value
            guards = guards_since(tx.output, attempt.guards_before)
            sources.update(guard.originating_source for guard in guards if guard.name)
        condition = original(tx, fingerprint, sources)
        if attempt:
            attempt.reusable = condition is not None
        return condition

    def is_reusable(original: Any, tx: Any, condition: Any, fingerprint: Any, entry: Any) -> bool:
        if not (found := original(tx, condition, fingerprint, entry)) or not _attempt.get():
            return bool(found)
        move, read, effects = _mover(entry, fingerprint), _reader(tx), tx.output.side_effects
        for source in condition.traced_sources:
            # An object that is reached in two ways was traced under the first one only.
            first = getattr(effects.id_to_variable.get(id(read(source))), "source", None)
            if first and read(move(first)) is not read(move(source)):
                return False
            known = effects.id_to_variable.get(id(read(move(source))))
            if known is not None and effects.is_modified(known):
                return False
        conditions[id(entry)] = condition, move
        return True

    def repeat(original: Any, tx: Any, fingerprint: Any, entry: Any) -> Any:
        if attempt := _attempt.get():
            attempt.repeated = True
            _guard_again(tx, *conditions.pop(id(entry)))
        return original(tx, fingerprint, entry)

    def add_call(
        original: Any, tx: Any, op: Any, args: Any, kwargs: Any, values: Any, *more: Any
    ) -> Any:
        if (attempt := _attempt.get()) and attempt.repeated:
            with tx.fake_mode:  # stock's are leaves, which nothing may change in place
                values = tuple(each.clone() if each.requires_grad else each for each in values)
        return original(tx, op, args, kwargs, values, *more)

    patches.wrap("torch._guards:ChainedSource.clone", _clone_once, "self", "transform_fn")
    patches.wrap(f"{REGIONS}:build_reuse_condition", build_condition, "tx", "fingerprint")
    patches.wrap(f"{REGIONS}:is_reusable", is_reusable, "tx", "condition", "fingerprint")
    patches.wrap(f"{REGIONS}:stamp_out_subgraph", repeat, "tx", "fingerprint")
    patches.wrap("torch._dynamo.variables.higher_order_ops:add_call_function", add_call, "tx")


def _guard_again(tx: Any, condition: Any, move: Callable[[Any], Any]) -> None:
    """Stock checks this layer against the traced one once. A later change must recompile too."""
    output, read = tx.output, _reader(tx)
    for source in condition.traced_sources:
        here = move(source)
        for guard in output.guards.get_guards_for_source(source):
            make = guard.create_fn
            if guard.create_fn_name() == "DUPLICATE_INPUT":
                make = functools.partial(make.func, source_b=move(make.keywords["source_b"]))
            elif here == source:
                continue
            elif guard.create_fn_name() == "TENSOR_MATCH":
                find("torch._dynamo.variables.builder:VariableBuilder")(tx, here)(read(here))
                continue
            output.guards.add(here.make_guard(make), collect_debug_stack=False)
        if source in output.guard_on_key_order:
            output.guard_on_key_order.add(here)
