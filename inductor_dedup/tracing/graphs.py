"""Reads an FX graph: what its nodes gave when they were traced, and the kernels it launches."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Literal

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from ..support.dispatch import DEFINITIONS
from ..support.origins import closure_of, is_users
from ..support.patching import find
from ..support.tensors import storage_if_any, under_transforms

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_LAUNCHES = [find(f"{_HOPS}:triton_kernel_wrapper_{kind}") for kind in ("mutation", "functional")]
SIDE_TABLE = find(f"{_HOPS}:kernel_side_table")
_registered_for = find("torch._library.simple_registry:singleton.find")
_TRITON_OPS = find("torch._library.triton:triton_ops_to_kernels")

REGION = torch.ops.higher_order.invoke_subgraph
"""The op that calls a ``nested_compile_region``."""
CONTROL_FLOW = ("cond", "switch", "while_loop", "scan", "map_impl")
"""By name, the ops that call a branch or the body of a loop."""

IS_PIECE = "inductor_dedup_is_piece"
"""In the meta of a repeated layer's graph, which only another graph calls."""
IS_EXPOSED = "inductor_dedup_is_exposed"
"""In the meta of a backward subgraph's input: eager mode's backward pass would not read it."""
IS_COPY = "inductor_dedup_is_copy"
"""In the meta of a backward graph's input: it stands for an exposed tensor, which stock saves."""
HAS_COPIES = "inductor_dedup_has_copies"
"""In the meta of a joint or backward graph: one of its subgraphs may have such an input."""
EAGER_OPERANDS = "inductor_dedup_eager_operands"
"""In the meta of an op that stands for such a subgraph: its ``eager_operands``."""


def eager_operands(operands: Iterable[Any], inputs: Iterable[Node]) -> list[Node]:
    """What eager mode would read too, of the operands of a backward subgraph with these inputs."""
    pairs = zip(operands, inputs, strict=False)
    return [operand for operand, given in pairs if not given.meta.get(IS_EXPOSED)]


def region_calls(graph: Graph, which: Literal["fw", "bw"]) -> list[Node]:
    """The calls of the forward or the backward graph of each ``nested_compile_region``."""
    calls = graph.find_nodes(op="call_function", target=REGION)
    return [call for call in calls if str(call.args[1]).startswith(f"partitioned_{which}")]


def calls_subgraphs(gm: GraphModule | None) -> bool:
    """Whether a graph has a region, a branch or a loop."""
    calls = (node for node in nodes_of(gm) if node.op == "call_function")
    ops = (each for node in calls for each in (node.target, *node.args[:2]))  # one may wrap another
    names = (str(op) for op in ops if isinstance(op, torch._ops.HigherOrderOperator))
    return any(name.startswith((str(REGION), *CONTROL_FLOW)) for name in names)


def subgraph_at(attribute: Node) -> Graph:
    return getattr(attribute.graph.owning_module, attribute.target).graph


def graphs_of(gm: GraphModule | None) -> list[Graph]:
    """The graph of ``gm``, and its subgraphs."""
    modules = gm.modules() if gm is not None else ()
    return [each.graph for each in modules if isinstance(each, GraphModule)]


def nodes_of(gm: GraphModule | None) -> Iterator[Node]:
    """The nodes of ``gm`` and of its subgraphs."""
    for graph in graphs_of(gm):
        yield from graph.nodes


def _traced_value(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def results_of(node: Node) -> list[Any]:
    """The fake tensors and numbers that a node gave when it was traced."""
    leaves: list[Any] = tree_leaves(_traced_value(node))
    return leaves


def tensor_at(node: Node) -> Any:
    """The fake tensor that a node gave, or None if it gave anything else."""
    return value if isinstance(value := _traced_value(node), torch.Tensor) else None


def storage_at(node: Node) -> int | None:
    return storage_if_any(tensor_at(node))


def viewed(node: Node) -> Node | None:
    """What ``node`` is a view of."""
    op = node.args[0].target if node.target is operator.getitem else node.target
    is_view = getattr(op, "is_view", False) or op is torch.ops.aten._unsafe_view.default
    return node.all_input_nodes[0] if is_view else None


def base_of(node: Node) -> Node:
    """The node that owns the memory of ``node``."""
    while source := viewed(node):
        node = source
    return node


def owner_of(node: Node) -> object:
    """Equal for nodes in one memory. Two may pick one result of a call that stands for two."""
    base = base_of(node)
    return base.args if base.target is operator.getitem else base


def views_of(node: Node, is_last: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """A tensor, its views, and theirs. Each comes after what it is a view of."""
    views = [node]
    for view in views:  # which grows
        yield view
        if not is_last(view):
            views += (each for each in view.users if viewed(each) is view)


def backward_nodes(joint: Graph) -> set[Node]:
    """The calls in AOTAutograd's joint graph that were traced in the backward pass.

    Torch tags those, but not in an ``autograd.Function``. So we take all from the first one on.
    """
    gradients = {node for node in joint.find_nodes(op="placeholder") if "tangents" in node.target}
    found: set[Node] = set()
    for node in joint.nodes:
        tag = node.meta.get("partitioner_tag") or ""
        has_begun = found or "backward" in tag or not gradients.isdisjoint(node.all_input_nodes)
        if has_begun and node.op == "call_function" and "forward" not in tag:
            found.add(node)
    return found


def input_storages(graph: Graph) -> set[int | None]:
    return set(map(storage_at, graph.find_nodes(op="placeholder"))) - {None}


def input_writes(graph: Graph) -> list[Node]:
    """The ``copy_(input, new_value)`` calls with which a functional graph ends."""
    return list(graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default))


def returned_storages(graph: Graph) -> set[int | None]:
    return set(map(storage_at, graph.output_node().all_input_nodes)) - {None}


def described_results(node: Node) -> list[Any]:
    """What a node's fake function has said of its results, for a cache key."""

    def described(result: torch.Tensor) -> tuple[Any, ...]:
        if result.layout != torch.strided:
            return result.dtype, result.device, result.layout
        return result.dtype, result.device, result.shape, result.stride(), result.storage_offset()

    return [described(r) if isinstance(r, torch.Tensor) else r for r in results_of(node)]


def is_under_a_transform(node: Node) -> bool:
    """Whether a ``torch.func`` transform has wrapped one of its results."""
    tensors = (each for each in results_of(node) if isinstance(each, torch.Tensor))
    return any(len(under_transforms(each)) > 1 for each in tensors)


def inputs_first(
    wanted: Node, done: Container[Node], is_leaf: Callable[[Node], bool]
) -> Iterator[Node]:
    """The nodes that ``wanted`` needs and that are not done, each after its inputs; then itself.

    The caller adds each one to ``done``. A leaf needs none of its inputs. There is no recursion,
    because a chain of views may be longer than Python's stack.
    """
    waiting = [wanted]
    while waiting:
        node = waiting[-1]
        inputs = () if node in done or is_leaf(node) else node.all_input_nodes
        if missing := [each for each in inputs if each not in done]:
            waiting += reversed(missing)
        elif waiting.pop() not in done:
            yield node


def kernel_at(launch: Node) -> KernelInterface:
    """The kernel that a node launches."""
    return SIDE_TABLE.get_kernel(launch.kwargs["kernel_idx"])


def launched_kernels(gm: GraphModule | None) -> list[KernelInterface]:
    """The kernel at each launch in ``gm`` and its subgraphs, in order."""
    return [kernel_at(node) for node in nodes_of(gm) if node.target in _LAUNCHES]


def code_names(code: types.CodeType) -> list[str]:
    """The globals and attributes that some code, or a function nested in it, mentions."""
    nested = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in code_names(inner))]


def _named_by(function: types.FunctionType) -> list[Any]:
    """What a function's names could stand for, through any chain of the user's modules."""
    names = list(dict.fromkeys(code_names(function.__code__)))
    found = [*closure_of(function).values()]
    found += map(function.__globals__.get, names)
    opened = set()
    for value in found:  # which grows, by each module once
        if isinstance(value, types.ModuleType) and id(value) not in opened:
            opened.add(id(value))
            found += map(vars(value).get, names if is_users(value.__name__) else ())
    return found


def _kernels_reached_by(body: object) -> Iterator[Any]:
    """The kernels that a function could launch, through the user's functions and modules."""
    values = [body]
    seen = set()
    for value in values:  # which grows, by each function once
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, KernelInterface):
                yield value
            elif isinstance(value, types.FunctionType) and is_users(value.__module__):
                values += _named_by(value)


def _op_name(target: object) -> str | None:
    name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", None)
    return name if isinstance(name, str) else None


def op_definition(target: object) -> Any:
    """The ``CustomOpDef`` of the op that a node calls, or None."""
    return DEFINITIONS.get(_op_name(target) or "")


def fake_function(op: str) -> Any:
    """What ``register_fake`` was given for the op of this qualified name, or None."""
    kernel = _registered_for(op).fake_impl.kernel
    return kernel and kernel.func


def schema_and_tags(op: Any) -> tuple[str, list[str]]:
    """How an overload was declared, for a cache key."""
    return str(op._schema), sorted(map(str, op.tags))


def overloads_of(op: Any) -> list[str]:
    """The qualified name of an op, or of each overload in its packet."""
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    return [each.name() for each in overloads]


def triton_op_name(target: object) -> str | None:
    """The name of the ``triton_op`` that a node calls, if it calls one."""
    name = _op_name(target)
    return name if name in _TRITON_OPS else None


def kernels_inside_ops(gm: GraphModule) -> list[Any]:
    """The kernels inside the ``triton_op`` calls of ``gm``, which AOTAutograd has yet to open.

    Torch keeps a list, but misses a kernel behind ``torch.library.wrap_triton`` spelt in full.
    """
    kernels = []
    for target in dict.fromkeys(node.target for node in nodes_of(gm)):
        if name := triton_op_name(target):
            body = getattr(DEFINITIONS.get(name), "_abstract_fn", None)
            kernels += [*_TRITON_OPS[name], *_kernels_reached_by(body)]
    return kernels
