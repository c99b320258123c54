"""Finds the cuts that would change what cuBLAS, cuDNN or a custom op is given.

Libraries have faults that only another layout exposes, so they must see what stock shows them.
A tensor that crosses a cut has eager mode's strides, and Inductor cannot see its other side.
That is what stock does too, except in these cases:

- Inductor pads the long rows of a tensor that it generates.
- It orders such a tensor's dimensions as suits the kernel that writes it.
- It makes the inputs of ``cat`` inside that op's result.
- It lets a matmul do the addition after it, unless that can be fused into every reader.

So we follow each tensor through the calls of routines, as if they were written out. Where one of
these cases lies across a cut, the calls on both of its sides are written out for real.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..support.patching import find
from ..support.tensors import certainly, same_layout
from ..tracing.graphs import base_of, viewed
from .finding.descriptions import layout_of
from .finding.roles import is_convolution
from .reasons import Reason
from .routines import is_tensor, routine_op
from .subgraphs import routine_calls, routine_of

aten = torch.ops.aten
_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm, aten._scaled_mm}
_LAUNCH = find("torch._higher_order_ops.triton_kernel_wrap:triton_kernel_wrapper_functional")
_settings = find("torch._inductor:config")
_lowerings = find("torch._inductor.lowering:lowerings")
_fallbacks = find("torch._inductor.lowering:fallbacks")
_constraint_of = find("torch._inductor.lowering:maybe_layout_constraints")
_layout_tag_of = find("torch._library.utils:get_layout_constraint_tag")
_padded = find("torch._inductor.ir:Layout._pad_strides", "in_strides", "size", "dtype")


class _Takes(enum.Enum):
    """Which layout of an operand a node is given."""

    NOTHING = enum.auto()  # Inductor generates it, so no library is involved
    ANY = enum.auto()  # whichever Inductor has chosen
    ORDER = enum.auto()  # eager mode's order of dimensions, with or without padding
    EXACT = enum.auto()  # eager mode's strides


def _takes(node: Node) -> _Takes:
    if node.target is operator.getitem:
        return _takes(node.all_input_nodes[0])
    if node.target is _LAUNCH:
        return _Takes.EXACT
    op = node.args[0] if "auto_functionalized" in str(node.target) else node.target
    if not isinstance(op, torch._ops.OpOverload):
        return _Takes.NOTHING
    if op in _lowerings and op not in _fallbacks and op.overloadpacket not in _MATMULS:
        return _Takes.NOTHING
    tag = _layout_tag_of(op, with_default=True)
    if tag == torch.Tag.needs_exact_strides:
        return _Takes.EXACT
    is_free = tag == torch.Tag.flexible_layout and _constraint_of(op) is None
    return _Takes.ANY if is_free else _Takes.ORDER


class _Use(NamedTuple):
    """A node that holds or reads a tensor, and the way there from the node that made it."""

    node: Node
    within: Node | None  # the call whose routine has the node
    crossed: frozenset[Node] = frozenset()  # the calls that the way enters or leaves
    is_viewed: bool = False
    is_saved: bool = False  # the way leads from the forward graph into the backward one


def _is_needless_copy(node: Node) -> bool:
    """Whether this is a clone that keeps its operand's layout, which Inductor drops."""
    if node.target is not aten.clone.default:
        return False
    return same_layout(node.meta["val"], node.all_input_nodes[0].meta["val"])


def _readers(start: _Use, saved: dict[Node, Node]) -> Iterator[_Use]:
    """Each node that computes with the tensor, and the output of a graph that returns it."""
    holders = [start]
    while holders:
        holder = holders.pop()
        for user in holder.node.users:
            use = holder._replace(node=user)
            if user.op == "output" and holder.within:
                holders += _after_the_call(holder, user)
            elif user.target is routine_op():
                holders += _inside_the_call(holder, user)
            elif viewed(user):
                holders.append(use._replace(is_viewed=True))
            elif _is_needless_copy(user):
                holders.append(use)
            else:
                yield use
        if holder.node in saved:
            holders.append(holder._replace(node=saved[holder.node], is_saved=True))


def _after_the_call(holder: _Use, output: Node) -> Iterator[_Use]:
    call = holder.within
    assert call is not None
    for result in call.users:
        if output.args[0][result.args[1]] is holder.node:
            yield holder._replace(node=result, within=None, crossed=holder.crossed | {call})


def _inside_the_call(holder: _Use, call: Node) -> Iterator[_Use]:
    parameters = routine_of(call).module.graph.find_nodes(op="placeholder")
    for given, parameter in zip(call.args[1], parameters, strict=False):
        if given is holder.node:
            yield holder._replace(node=parameter, within=call, crossed=holder.crossed | {call})


def _makers(gm: GraphModule) -> Iterator[_Use]:
    """The nodes that make a tensor which might cross a cut."""
    for node in gm.graph.nodes:
        if node.target is routine_op():
            results = routine_of(node).module.graph.output_node().args[0]
            yield from (_Use(base, node) for base in dict.fromkeys(map(base_of, results)))
        elif node.op == "call_function" and is_tensor(node):
            is_result = any(each.target is routine_op() for each in node.all_input_nodes)
            if not (is_result or viewed(node) or _is_needless_copy(node)):
                yield _Use(node, None)


def _would_be_padded(tensor: torch.Tensor) -> bool:
    strides = list(layout_of(tensor.stride()))  # type: ignore[call-overload]
    padded = _padded(strides, layout_of(tensor.shape), tensor.dtype)
    return bool(_settings.comprehensive_padding) and list(padded) != strides


def _is_row_major(tensor: torch.Tensor) -> bool:
    """Whether its strides fall from left to right. Broadcast dimensions have no say."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [s for size, s in steps if not (certainly(size == 1) or certainly(s == 0))]
    return all(certainly(left >= right) for left, right in itertools.pairwise(strides))


def _reads_only_row_major(maker: Node) -> bool:
    """Whether that holds for all the tensors that Inductor may fuse into this node's kernel."""
    found = [maker]
    seen = {maker}
    for node in found:  # which grows
        if is_tensor(node) and not _is_row_major(node.meta["val"]):
            return False
        if _takes(node) is _Takes.NOTHING and node.target is not routine_op():
            found += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)
    return True


def _changes_layout(maker: Node, readers: list[_Use], is_cut: bool) -> bool:
    """Whether a library would get other strides for a tensor than it does from stock.

    ``is_cut`` is False for a tensor that leaves its routine only to be saved, as in stock.
    """
    tensor = maker.meta["val"]
    is_generated = _takes(maker) is _Takes.NOTHING
    libraries = [use for use in readers if _takes(use.node) in (_Takes.ANY, _Takes.ORDER)]
    if is_generated and libraries and _would_be_padded(tensor):
        return True
    if not is_cut:
        return False
    free = [use for use in libraries if _takes(use.node) is _Takes.ANY and not use.is_saved]
    if any(use.node.target is aten.cat.default and not use.is_viewed for use in readers):
        is_matmul = getattr(maker.target, "overloadpacket", None) in _MATMULS
        if is_matmul or (is_generated and free):
            return True
    if not (is_generated and free):
        return False
    if all(use.is_viewed for use in free):  # Inductor lays a tensor out row by row to view it
        return not _is_row_major(tensor)
    return not _reads_only_row_major(maker)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _changes_matmul(maker: Node, readers: list[_Use]) -> bool:
    """Whether stock chooses otherwise between ``addmm`` and an ``mm`` with a fused addition."""
    readers = [use for use in readers if not use.is_saved]
    if maker.target is aten.mm.default:
        is_only_added = [use.node.target for use in readers] == [aten.add.Tensor]
        return is_only_added and not readers[0].is_viewed
    adds_to_product = maker.target in (aten.addmm.default, aten.baddbmm.default) or (
        maker.target is aten.add.Tensor
        and any(each.target is aten.mm.default for each in maker.all_input_nodes)
    )
    return adds_to_product and all(_is_pointwise(use.node) for use in readers)


def _saved_tensors(forward: GraphModule, backward: GraphModule | None) -> dict[Node, Node]:
    """The backward graph's input for each node that is saved. The two have one name."""
    inputs = {node.name: node for node in backward.graph.nodes} if backward else {}
    returned = forward.graph.output_node().all_input_nodes
    pairs = ((node, inputs.get(node.name)) for node in returned)
    return {node: given for node, given in pairs if given and given.op == "placeholder"}


def spoilt_calls(forward: GraphModule, backward: GraphModule | None) -> dict[Node, Reason]:
    """The calls of routines that have to be written out, each with its reason."""
    spoilt: dict[Node, Reason] = {}
    if not routine_calls(forward):
        return spoilt
    graphs = list(filter(None, (forward, backward)))
    if any(is_convolution(node) for gm in graphs for node in gm.graph.nodes):  # hidden until now
        return {call: Reason.CONVOLUTION for gm in graphs for call in routine_calls(gm)}
    saved = _saved_tensors(forward, backward)
    for gm in graphs:
        for maker in _makers(gm):
            readers = list(_readers(maker, saved))
            crossed = [call for use in readers for call in use.crossed]
            if not crossed:
                continue
            is_cut = any(
                use.crossed and not use.is_saved and use.node.op != "output" for use in readers
            )
            if _changes_layout(maker.node, readers, is_cut):
                spoilt |= dict.fromkeys(crossed, Reason.OTHER_LAYOUT)
            elif is_cut and _changes_matmul(maker.node, readers):
                spoilt |= dict.fromkeys(crossed, Reason.OTHER_MATMUL)
    return spoilt
