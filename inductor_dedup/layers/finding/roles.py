"""Says what each node of Dynamo's graph is to Inductor, and which nodes no piece may hold.

These answers decide only where to try cutting. Whether a piece can be shared is decided again on
the ATen graph that it turns into.
"""

from __future__ import annotations

import enum
import operator
import re
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...support.origins import package_of
from ...support.patching import find, find_function
from ...support.tensors import certainly, is_dense, span, storage_of
from ..reasons import Reason


class Role(enum.Enum):
    INPUT = enum.auto()
    DERIVED = enum.auto()  # a view, a size or a subgraph: free to make again wherever it is used
    SIZE = enum.auto()  # a tensor's size, which the graph's symbols give without that tensor
    EMPTY = enum.auto()  # an allocation, which belongs with its first user
    PART = enum.auto()  # one result of the node that it indexes
    FUSIBLE = enum.auto()
    MATMUL = enum.auto()  # needs its operands in memory, but may absorb the addition after it
    BARRIER = enum.auto()  # Inductor fuses nothing into it or out of it
    STATE = enum.auto()  # changes the grad mode, autocast or the like


LAUNCH = "triton_kernel_wrapper_mutation"
WRAPPERS = ("autograd_function_apply", "tag_activation_checkpoint")  # AOTAutograd opens these
_ATTENTION = "scaled_dot_product_attention"
_VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous", "alias"),
    *("t", "transpose", "permute", "movedim", "swapaxes", "squeeze", "unsqueeze", "detach"),
    *("expand", "expand_as", "broadcast_to", "getitem", "getattr", "narrow", "select", "slice"),
    *("chunk", "split", "split_with_sizes", "unbind", "dropout"),
    *("to", "type_as", "float", "half", "bfloat16"),
}
_EMPTIES = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm"}
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "gumbel")
_CONVOLUTION = re.compile(r"_?conv(\dd|olution|_transpose)")
_SCALARS = (int, torch.SymInt, torch.SymBool)
_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins")

_inductor_settings = find("torch._inductor:config")
_mutated_tensors = find_function("torch._higher_order_ops.triton_kernel_wrap:get_mutated_tensors")
_has_effects = find("torch._higher_order_ops.effects:has_effects")
# Before torch 2.10 it also takes the arguments, to look for script objects.
_NO_ARGUMENTS: tuple[object, ...] = () if _has_effects.__code__.co_argcount == 1 else ((), {})


def name_of(node: Node) -> str:
    """The function or method that a node calls, without its module or overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def value_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is strided memory and no more: no subclass, ``vmap`` level or lazy conjugate."""
    kind = type(tensor).__name__
    return (
        kind in ("FakeTensor", "FunctionalTensor")
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_complex() or tensor.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their storage."""
    return storage_of(tensor) if is_plain(tensor) else id(tensor)


def fills(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether a view covers the memory of its base, each element once."""
    same = view.dtype == base.dtype and certainly(span(view) == span(base))
    return same and is_dense(view) and certainly(view.storage_offset() == 0)


def aliased_input(node: Node) -> Node | None:
    """The input whose memory a node's results lie in, if they all do."""
    results = set(map(memory_of, tensors_of(node)))
    inputs = node.all_input_nodes if len(results) == 1 else ()
    return next((each for each in inputs if results == set(map(memory_of, tensors_of(each)))), None)


def is_convolution(node: Node) -> bool:
    """Inductor weighs these against the size of the graph, to choose the layouts of all its ops."""
    return node.op.startswith("call") and bool(_CONVOLUTION.match(name_of(node)))


def library_op(target: object) -> OpOverload | None:
    """The overload of an op from outside ATen, or None."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        target = getattr(target, target.overloads()[0])
    if isinstance(target, OpOverload) and target.namespace not in ("aten", "prims"):
        return target
    return None


def _argument(node: Node, index: int, name: str, default: object) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def _is_random(node: Node) -> bool:
    name = name_of(node)
    if name == _ATTENTION:
        return bool(_argument(node, 4, "dropout_p", 0) != 0)
    if "dropout" in name:
        training = _argument(node, 2, "training", node.kwargs.get("train", True))
        return bool(_argument(node, 1, "p", 0.5) != 0 and training)
    return name.startswith(_RANDOM) and not library_op(node.target)


def _is_torchs(node: Node) -> bool:
    """Whether it calls a function that means the same whenever it is called."""
    module = getattr(node.target, "__module__", None) or "torch"  # a builtin method has none
    return node.op != "call_module" and package_of(module) in _PURE_MODULES


def role_of(node: Node) -> Role:
    name = name_of(node)
    value = value_of(node)
    if node.op == "output":
        return Role.STATE
    if node.op == "placeholder":
        return Role.INPUT
    if node.op == "get_attr":
        return Role.INPUT if tensors_of(node) else Role.DERIVED
    if library_op(node.target) or isinstance(node.target, torch._ops.HigherOrderOperator):
        return Role.BARRIER
    source = node.args[0] if node.target is operator.getitem else None
    if isinstance(source, Node) and not isinstance(value_of(source), torch.Tensor):
        return Role.DERIVED if role_of(source) is Role.DERIVED else Role.PART
    if not _is_torchs(node) or node.meta.get("unbacked_bindings") or _is_random(node):
        return Role.BARRIER if name == _ATTENTION else Role.FUSIBLE
    if isinstance(value, (*_SCALARS, torch.Size)) and name in ("size", "stride", "numel"):
        return Role.DERIVED
    if not any(map(tensors_of, (node, *node.all_input_nodes))):
        is_size = isinstance(value, _SCALARS[1:]) or name == "getitem"
        return Role.DERIVED if is_size else Role.STATE
    if name in _VIEWS and aliased_input(node):
        return Role.DERIVED
    if name in _EMPTIES and "out" not in node.kwargs:
        return Role.EMPTY
    if name in _MATMULS:
        return Role.MATMUL
    return Role.BARRIER if name == _ATTENTION else Role.FUSIBLE


def written_by(node: Node) -> list[Node]:
    """The inputs whose memory a node writes."""
    written: Any = []
    if name_of(node) == LAUNCH:
        given = node.kwargs
        values = dict(torch.fx.map_arg(given["kwargs"], value_of))
        indices = given["kernel_idx"], given["constant_args_idx"]
        names = _mutated_tensors(*indices, values, given["tma_descriptor_metadata"])
        written = [given["kwargs"].get(name) for name in names]
    elif op := library_op(node.target):
        for index, each in enumerate(op._schema.arguments):
            if each.alias_info and each.alias_info.is_write:
                written.append(_argument(node, index, each.name, None))
    else:
        written = [node.args[0] if node.target is operator.setitem else aliased_input(node)]
    return [each for each in tree_leaves(written) if isinstance(each, Node)]


def splits_cuda_graphs(op: OpOverload) -> bool:
    """Whether Inductor starts a new partition at this op."""
    listed = getattr(_inductor_settings, "custom_should_partition_ops", ())
    name = op.name()
    return torch.Tag.cudagraph_unsafe in op.tags or bool({name, name.split(".")[0]} & {*listed})


def check_op(op: OpOverload) -> None:
    """Raises ``UnshareableError`` for an op that no piece may hold, whatever it is given."""
    if splits_cuda_graphs(op):
        raise Reason.NO_CUDA_GRAPH.error()
    if "c10d" in op.namespace or op.namespace in ("_dtensor", "fsdp", "symm_mem"):
        raise Reason.COLLECTIVE.error()
    if _has_effects(op, *_NO_ARGUMENTS):
        raise Reason.SIDE_EFFECTS.error()


def check_library_op(op: OpOverload) -> None:
    """Check an op from outside ATen, whose arguments cannot switch its randomness off."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Reason.RANDOM.error()
    check_op(op)


def check_node(node: Node) -> None:
    """Raises ``UnshareableError`` for a node that no piece may hold, apart from its arguments."""
    name = name_of(node)
    if op := library_op(node.target):
        check_library_op(op)
    elif isinstance(node.target, torch._ops.HigherOrderOperator):
        if name not in (LAUNCH, *WRAPPERS):
            raise Reason.CONTROL_FLOW.error()
    elif _is_random(node):
        raise Reason.RANDOM.error()
    elif not _is_torchs(node):
        raise Reason.FOREIGN_FUNCTION.error()
    elif "as_strided" in name or "storage" in name:
        raise Reason.ADDRESSES.error()
    elif value_of(node) is None and node.target is not operator.setitem:
        raise Reason.SIDE_EFFECTS.error()
