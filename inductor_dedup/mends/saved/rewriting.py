"""Changes what a forward graph saves for its backward graph. Neither computes anything else."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...support.patching import find, find_function
from ...support.tensors import certainly, is_dense, span
from ...tracing.graphs import IS_COPY, inputs_first, tensor_at, viewed

_trace = find_function("torch._inductor.pattern_matcher:fwd_only")
_free_symbols = find("torch.fx.experimental.symbolic_shapes:free_symbols")
_Saved = find("torch._functorch._aot_autograd.descriptors:SavedForBackwardsAOTOutput")

IS_KEPT_IN_EAGER = "inductor_dedup_is_kept_in_eager"
"""In the meta of a checkpoint's op: eager mode's backward pass does not run it again."""


def asks_a_size(node: Node) -> bool:
    return str(node.target).startswith("aten.sym_")


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool, int))


def is_a_size(node: Node) -> bool:
    """Whether a node computes a number from sizes alone."""
    is_from_data = "unbacked_bindings" in node.meta or "_local_scalar_dense" in str(node.target)
    return node.op == "call_function" and _is_number(node) and not is_from_data


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, so that a library or a subgraph gets stock's layout."""
    distinct = tensor
    for dim, stride in enumerate(tensor.stride()):
        if certainly(stride == 0):
            distinct = torch.ops.aten.slice(distinct, dim, 0, 1)
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1  # not all can be scattered
    if is_dense(distinct) or is_float8:
        copy = torch.ops.prims.rev(distinct, [])  # Inductor's passes would drop a `clone`
    else:
        layout = distinct.shape, distinct.stride(), 0
        memory = distinct.new_empty([torch.sym_max(span(distinct), 0)])
        copy = memory.as_strided_scatter(distinct, *layout).as_strided(*layout)
    return copy if distinct is tensor else copy.expand(tensor.shape)


class Pair:
    """A forward graph and its backward graph, as a partitioner has made them.

    The first returns its ``results`` and then what it saves. The second takes that by name.
    A pair serves for one ``save_copies``.
    """

    def __init__(self, forward: GraphModule, backward: GraphModule, results: int) -> None:
        self.forward, self.backward, self.results = forward, backward, results
        outputs = forward.graph.output_node().args[0][results:]
        by_name = {each.name: each for each in outputs if isinstance(each, Node)}
        inputs = backward.graph.find_nodes(op="placeholder")
        self.saved = {given: by_name[given.name] for given in inputs if given.name in by_name}
        """For each input of the backward graph but the gradients, its node in the forward one."""

    @functools.cached_property
    def _in_forward(self) -> dict[Node, Node]:
        """The same for what the backward graph computes again, unless a checkpoint asks for it."""
        by_name = {node.name: node for node in self.forward.graph.nodes}
        twins = dict(self.saved)
        for node in self.backward.graph.nodes:
            twin, value = by_name.get(node.name), node.meta.get("val")
            is_twin = twin is not None and value is not None and twin.meta.get("val") is value
            is_asked_for = "recompute" in node.meta and IS_KEPT_IN_EAGER not in node.meta
            if is_twin and not is_asked_for and "unbacked_bindings" not in node.meta:
                twins[node] = twin
        return twins

    @functools.cached_property
    def known_in_forward(self) -> list[Node]:
        """Those nodes of the backward graph, and the views and sizes that follow from them."""
        known: dict[Node, None] = {}
        for node in self.backward.graph.nodes:
            is_free = is_a_size(node) or viewed(node) or node.target is operator.getitem
            if node in self._in_forward or (is_free and known.keys() >= set(node.all_input_nodes)):
                known[node] = None
        return list(known)

    def save_copies(self, copies: dict[Node, list[Node]], instead_of: list[Node]) -> list[Node]:
        """Give the users of each node a copy from the forward pass, and drop the unused inputs.

        Returns the nodes of the forward graph that are then saved no longer.
        """
        # Only this may fail. It leaves unused nodes at worst, which Inductor drops.
        known = dict(self._in_forward)
        made = {node: self._copy_in_forward(node, known) for node in copies}
        graph = self.backward.graph
        first_tensor = next(each for each in graph.nodes if not _is_number(each))
        added = []
        for node, copy in made.items():
            with graph.inserting_before(first_tensor):
                added.append(given := graph.placeholder(copy.name))
            given.meta = {"val": copy.meta["val"], IS_COPY: True}
            self.saved[given] = copy
            for user in copies[node]:
                user.replace_input_with(node, given)
        graph.eliminate_dead_code()
        self._add_outputs([self.saved[given] for given in added])
        self._drop(each for each in added if not each.users)
        dropped = self._drop(each for each in instead_of if self._is_needless(each))
        self.forward.graph.eliminate_dead_code()
        self.forward.recompile()
        self.backward.recompile()
        return dropped

    def _is_needless(self, given: Node) -> bool:
        """An unread tensor may still be what tells the backward graph a dynamic size."""
        told = (each.meta["val"] for each in self.saved if _is_number(each))
        return not given.users and _free_symbols(tensor_at(given)) <= _free_symbols(list(told))

    def _copy_in_forward(self, wanted: Node, known: dict[Node, Node]) -> Node:
        graph = self.forward.graph
        for node in inputs_first(wanted, known, is_leaf=lambda _: False):
            with self._inserting_after(known[each] for each in node.all_input_nodes):
                known[node] = graph.node_copy(node, known.__getitem__)
        source = known[wanted]
        with (value := tensor_at(source)).fake_mode:
            traced = _trace(_copy, [value], run_functional_passes=False).graph
        traced.eliminate_dead_code()
        nodes = dict.fromkeys(traced.find_nodes(op="placeholder"), source)
        with self._inserting_after([source]):
            copy = graph.graph_copy(traced, nodes)
        for node in set(nodes.values()) - {source}:
            node.meta["dislike_padding"] = True
        copy._rename("old_value")
        return copy

    def _inserting_after(self, operands: Iterable[Node]) -> torch.fx.graph._InsertPoint:
        """As early as possible, and so before the graph writes any of its inputs."""
        graph = self.forward.graph
        last = max([*operands, graph.find_nodes(op="placeholder")[-1]])
        return graph.inserting_before(last.next)

    def _add_outputs(self, nodes: list[Node]) -> None:
        self._replace_outputs(slice(self.results, self.results), nodes)

    def _drop(self, inputs: Iterable[Node]) -> list[Node]:
        dropped = []
        for given in list(inputs):
            dropped.append(saved := self.saved.pop(given))
            place = self.forward.graph.output_node().args[0].index(saved, self.results)
            self._replace_outputs(slice(place, place + 1), [])
            self.backward.graph.erase_node(given)
        return dropped

    def _replace_outputs(self, places: slice, nodes: list[Node]) -> None:
        """Also in the lists that torch keeps beside a graph's outputs."""
        output = self.forward.graph.output_node()

        def replaced(old: Iterable[object], new: Iterable[object]) -> list[object]:
            items = list(old)
            items[places] = new
            return items

        output.args = (tuple(replaced(output.args[0], nodes)),)
        notes = {"desc": map(_Saved, range(len(nodes))), "output_stack_traces": [None] * len(nodes)}
        for name in notes.keys() & output.meta.keys():
            output.meta[name] = replaced(output.meta[name], notes[name])
