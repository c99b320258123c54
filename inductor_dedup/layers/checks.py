"""Refuses a piece's ATen graph if it would not do the same as a subgraph of a CUDA graph.

``finding`` has looked at Dynamo's nodes. Only now is it known what those turn into.
"""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..support.patching import find_function
from .finding import roles
from .finding.descriptions import layout_of
from .reasons import Reason

_OPENED_BY_INDUCTOR = ("triton_kernel_wrapper_functional", "auto_functionalized")
_first_uncapturable = find_function("torch._inductor.utils:get_first_incompatible_cudagraph_node")


def _draws_random_numbers(node: Node) -> bool:
    """Attention is tagged as random, also where it has no dropout."""
    names = [each.name for each in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    has_no_dropout = "dropout_p" in names and given.get("dropout_p", 0) == 0
    return torch.Tag.nondeterministic_seeded in node.target.tags and not has_no_dropout


def _check_op(node: Node) -> None:
    roles.check_op(node.target)
    if node.target._schema.is_mutable:  # all that is left of a write is the copy into an input
        raise Reason.WRITES_INPUT.error()
    if roles.is_convolution(node):
        raise Reason.CONVOLUTION.error()
    if _draws_random_numbers(node):
        raise Reason.RANDOM.error()


def _check_higher_order_op(node: Node) -> None:
    if not roles.name_of(node).startswith(_OPENED_BY_INDUCTOR):
        raise Reason.CONTROL_FLOW.error()
    if node.args:  # the custom op, which writes one of its arguments
        roles.check_library_op(node.args[0])


def _device_of(node: Node) -> torch.device | None:
    """The device that a node works on, or None if it does no work on one."""
    tensors = roles.tensors_of(node)
    if len(tensors) != 1 or not node.users:
        return None
    # Attention returns its unused random state on the CPU, or on no device.
    is_random_state = roles.name_of(node) == "getitem" and tensors[0].ndim == 0
    return None if is_random_state else tensors[0].device


def check(gm: GraphModule) -> None:
    """Raise ``UnshareableError`` unless this ATen graph can be a shared subgraph."""
    ops = []
    for node in gm.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            _check_op(node)
            ops.append(node)
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            _check_higher_order_op(node)
        elif node.op == "get_attr" and not isinstance(getattr(gm, node.target), GraphModule):
            raise Reason.CONSTANT.error()
        if node.op == "call_function":
            layout_of(tree_leaves(node.meta.get("val")))  # which refuses what it cannot describe
    if len(set(map(_device_of, gm.graph.nodes)) - {None}) > 1:
        raise Reason.TWO_DEVICES.error()
    only_ops = SimpleNamespace(graph=SimpleNamespace(nodes=ops))  # stock cannot read a launch
    if _first_uncapturable(only_ops):
        raise Reason.NO_CUDA_GRAPH.error()
