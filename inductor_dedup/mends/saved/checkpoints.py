"""Tells what eager mode's backward pass computes again for a checkpoint, and from what.

It does so only for the checkpoint's own ops. An op after the checkpoint saves its result as usual.
A compiled graph computes that result again too, and so reads tensors that eager mode would not.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Container, Hashable, Iterable, Iterator

from torch.fx import Graph, Node

from ...support.patching import find_function
from ...tracing.graphs import viewed
from .rewriting import IS_KEPT_IN_EAGER, asks_a_size

_must_recompute = find_function("torch._functorch.partitioners:must_recompute")


def _around(node: Node) -> Hashable:
    """Equal for the nodes of one outermost checkpoint, and None for those of none.

    The tag does not tell: some releases give one within another its own, and a Function's ops none.
    """
    for caller in node.meta.get("source_fn_stack") or ():  # Dynamo makes one tuple for each call
        if str(caller[1]) == "tag_activation_checkpoint":
            return id(caller)
    return node.meta.get("ac_graph_id", "a checkpoint") if "recompute" in node.meta else None


class Checkpoints:
    """The checkpoints of a joint graph, whose backward pass has the given nodes."""

    def __init__(self, joint: Graph, backward: Container[Node]) -> None:
        forward = [node for node in joint.nodes if node not in backward]
        self._of = {node: key for node in forward if (key := _around(node)) is not None}
        steps = {node.meta["seq_nr"]: node for node in reversed(forward) if "seq_nr" in node.meta}
        self._steps = sorted(steps.items())  # by autograd's count, each with its first node

    def _of_reader(self, node: Node) -> Hashable:
        if node.meta.get("source_fn_stack"):  # it is from a Function's `backward`
            return _around(node)
        # Tracing a region counts on, so the number of its call is a little higher.
        index = bisect.bisect_left(self._steps, (node.meta.get("seq_nr", math.inf),))
        return self._of.get(self._steps[index][1]) if index < len(self._steps) else None

    def has(self, reader: Node) -> bool:
        """Whether a node of the backward pass is part of the derivative of a checkpoint's op."""
        return self._of_reader(reader) is not None

    def recomputes(self, operand: Node, reader: Node) -> bool:
        """Whether such a node is given this operand from its checkpoint's second run."""
        return operand in self._of and self._of[operand] == self._of_reader(reader)

    def sources(self, recomputed: Iterable[Node]) -> Iterator[Node]:
        """The tensors that are read to compute these again. Marks the ops that need not run."""
        wanted = [(tensor, self._of[tensor]) for tensor in recomputed]
        run = set()
        for tensor, checkpoint in wanted:  # which grows
            maker = tensor
            while self._of.get(maker) == checkpoint and (source := viewed(maker)):
                maker = source
            is_kept_by_a_policy = "recompute" in maker.meta and not _must_recompute(maker)
            if self._of.get(maker) != checkpoint or is_kept_by_a_policy:
                yield tensor
            elif not (maker in run or asks_a_size(maker)):
                run.add(maker)
                wanted += ((operand, checkpoint) for operand in maker.all_input_nodes)
        for node in self._of.keys() - run:
            node.meta[IS_KEPT_IN_EAGER] = True
