"""Keeps results apart that a graph would give as one object, as it would ``y, y.detach()``.

Autograd knows a Function's results by their objects. If it returns one twice, both gradients go to
the later place, and a mark on either acts on both. No release up to torch 2.16 makes this needless.

No guard says whether a graph runs inside a Function, so every graph is treated alike.
The correction is in Dynamo's bytecode and uses only torch, so whatever stores that has it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph

from ...context import Context
from ...support.patching import Patches, Stock, find, find_function
from ...support.tensors import storage_if_any
from ...tracing.graphs import results_of
from ...tracing.launch import fake_value

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph

_BYTECODE = "torch._dynamo.bytecode_transformation"
_instruction = find_function(f"{_BYTECODE}:create_instruction")
_swap = find_function(f"{_BYTECODE}:create_swap")
_Fake = find("torch._subclasses:FakeTensor")  # which no subclass or transform has wrapped
_Codegen = find("torch._dynamo.codegen:PyCodegen")


def _twins_among(results: Sequence[Any], graph: Graph) -> Iterator[tuple[Any, list[int]]]:
    """Each fake result that has the elements of an older one, with the places that it is at.

    AOTAutograd makes a new object for an alias of an input, and for one that has a gradient.
    """
    places: dict[int, list[int]] = defaultdict(list)
    for place, result in enumerate(results):
        if isinstance(result, _Fake) and storage_if_any(result) and not result.requires_grad:
            places[id(result)].append(place)
    if len(places) < 2:
        return
    of_inputs = set()
    seen: set[Hashable] = set()
    for node in graph.nodes:
        for value in results_of(node):
            if node.op == "placeholder":
                of_inputs.add(storage_if_any(value))
            if (at := places.pop(id(value), None)) and storage_if_any(value) not in of_inputs:
                elements = storage_if_any(value), str((value.shape, value.storage_offset()))
                if elements in seen:
                    yield value, at
                seen.add(elements)


def _renewing(twins: Sequence[tuple[Any, list[int]]], output: OutputGraph) -> list[Any]:
    """Bytecode that gives each twin an object of its own. The results are on top of the stack."""
    code = _Codegen(output.root_tx)
    results = output.new_var("results")

    def at(place: int) -> list[Any]:
        return [code.create_load(results), code.create_load_const(place)]

    code.extend_output([_instruction("BUILD_LIST", arg=0), *_swap(2)])
    code.extend_output([_instruction("LIST_EXTEND", arg=1), code.create_store(results)])
    for twin, (first, *others) in twins:
        code.extend_output([*at(first), code.create_binary_subscr()])
        if twin._is_view():  # which keeps a tangent of forward mode
            code.extend_output([code.create_load_const(...), code.create_binary_subscr()])
        else:
            code.load_method("detach")
            code.call_method(0)
        code.extend_output([*at(first), _instruction("STORE_SUBSCR")])
        for place in others:
            code.extend_output([*at(first), code.create_binary_subscr()])
            code.extend_output([*at(place), _instruction("STORE_SUBSCR")])
    code.extend_output([code.create_load(results), code.create_delete(results)])
    return list(code.get_instructions())


def keep_apart(context: Context, patches: Patches) -> None:
    """Add to the bytecode with which Dynamo calls each graph."""

    def call_graph(original: Stock, output: OutputGraph, tx: Any, rv: Any, root: Any) -> Any:
        renewing = []
        if context.enabled() and not output.export and not torch.is_inference_mode_enabled():
            with context.faults.catching("launches"):
                if twins := list(_twins_among([fake_value(each) for each in rv], output.graph)):
                    renewing = _renewing(twins, output)
        made = original(output, tx, rv, root)
        (made[0] if isinstance(made, tuple) else made).extend(renewing)  # a tuple from torch 2.13
        return made

    path = "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph"
    patches.wrap(path, call_graph, "self", "tx", "rv", "root")
