"""Has Inductor compile each of our subgraphs to one function, which the graph calls often.

The calls lie inside Inductor's partitions, so a step replays as many CUDA graphs as it did.
Stock's subgraphs were made for a few calls in inference. The hooks here make ours cheap to call,
and right within partitions and backward graphs.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule, Node

from ..context import Context
from ..support.patching import Patches, Stock, exists, find
from ..support.scoping import scoped
from . import passes, subgraphs
from .subgraphs import is_call, is_ours
from .tracing import blank_like

if TYPE_CHECKING:
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import SubgraphLowering
    from torch._inductor.ir import IRNode, Subgraph
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

_IR = "torch._inductor.ir"
_WRAPPER = "torch._inductor.codegen.wrapper"
_UPDATER = "torch._inductor.fx_utils:FakeTensorUpdater._node_invokes_subgraph"
_IRNode = find(f"{_IR}:IRNode")
_NonOwningLayout = find(f"{_IR}:NonOwningLayout")
_has_storage = find(f"{_IR}:is_storage_and_layout")
_storage_and_layout = find(f"{_IR}:as_storage_and_layout")
_is_unaligned = find(f"{_IR}:is_unaligned")
_realize_input = find(f"{_IR}:ExternKernel.realize_input")
_copy_input = find(f"{_IR}:ExternKernel.copy_input")
_V = find("torch._inductor.virtualized:V")
find(f"{_IR}:IRNode._current_origins")

# True inside Inductor's compile, where every tensor is fake.
_lowering = contextvars.ContextVar("lowering", default=False)


def lower(context: Context, original: Stock, gm: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """Have Inductor compile a graph with its calls or, if that fails, with them written out."""
    subgraphs.write_out_marked(gm)
    if not subgraphs.calls_in(gm.graph):
        return original(gm, *args, **kwargs)
    spare = subgraphs.copy_of(gm)
    try:
        with scoped(_lowering, True):
            return original(gm, *args, **kwargs)
    except Exception as error:
        failure = error
    subgraphs.write_out(spare, subgraphs.calls_in(spare.graph))
    compiled = original(spare, *args, **kwargs)  # raises, if the error is the user's
    context.faults.fall_back(["layers"], failure)
    return compiled


def _propagate(original: Stock, propagator: FakeTensorProp, node: Node) -> Any:
    """Give a subgraph's nodes the layouts that it was traced for.

    Stock would run a subgraph with the strides of its first call, not those it was made for.
    """
    if is_call(node) and node.args[1] not in propagator.seen_subgraphs:
        propagator.seen_subgraphs.add(node.args[1])
        subgraph = getattr(propagator.module, node.args[1])
        expected = node.meta["eager_input_vals"][0][2:]
        type(propagator)(subgraph, propagator._mode).propagate_dont_convert_inputs(*expected)
    return original(propagator, node)


def _follows_operands(
    original: Stock, updater: object, node: Node, *args: Any, **kwargs: Any
) -> Any:
    """Keep the passes of torch 2.12 and later from giving a subgraph one call's strides."""
    return not is_call(node) and original(updater, node, *args, **kwargs)


def call_subgraph(
    original: Stock, op: object, subgraph: GraphModule, name: str, *operands: Any
) -> Any:
    """Answer a call on fake tensors from the subgraph's recorded outputs.

    Stock would run the whole subgraph at each call, only to learn its outputs' layouts.
    """
    if not (is_ours(name) and _lowering.get()):
        return original(op, subgraph, name, *operands)
    return tuple(blank_like(node.meta["val"]) for node in subgraph.graph.output_node().args[0])


def make_subgraph(original: Stock, *args: Any, **kwargs: Any) -> SubgraphLowering:
    subgraph = original(*args, **kwargs)
    if is_ours(subgraph.name):
        subgraph.bw_donated_idxs = None  # they count the inputs of the whole graph
    return subgraph


def _aligned(operand: IRNode) -> IRNode:
    """An operand, copied if Inductor has placed it where a subgraph would misread it.

    A subgraph assumes aligned inputs, but Inductor may have placed one inside a ``cat``.
    """
    if not _has_storage(operand):
        return operand
    layout = _storage_and_layout(operand, freeze=False)[0].data.get_layout()
    is_adrift = isinstance(layout, _NonOwningLayout) and not layout.maybe_guard_aligned()
    return _copy_input(operand) if is_adrift or _is_unaligned(operand) else operand


@contextlib.contextmanager
def _without_origins() -> Iterator[None]:
    """Keep a subgraph's kernels from being named after all that leads up to its first call."""
    origins = _IRNode._current_origins
    _IRNode._current_origins = type(origins)()
    try:
        yield
    finally:
        _IRNode._current_origins = origins


def _check_outputs(subgraph: SubgraphLowering) -> None:
    """The caller may write or reuse an output, so it has to own the whole of its memory."""
    taken = set(subgraph.graph_inputs)
    for output in subgraph.graph_outputs:
        name = output.get_name()
        is_inside_another = isinstance(subgraph.get_buffer(name).get_layout(), _NonOwningLayout)
        is_offset = output.get_layout().offset != 0 or name in subgraph.unaligned_buffers
        if is_inside_another or is_offset or name in taken:
            raise RuntimeError(f"Inductor gave the output {name} no memory of its own")
        taken.add(name)


def _lower_call(original: Stock, subgraph: Subgraph, *operands: IRNode) -> Any:
    if not is_ours(subgraph.name):
        return original(subgraph, *operands)
    passes.check_unchanged(subgraph.graph_module)
    aligned = [_aligned(_realize_input(operand)) for operand in operands]
    with _without_origins():
        outputs = original(subgraph, *aligned)
    _check_outputs(subgraph.graph)
    if why := subgraph.graph.disable_cudagraphs_reason:
        raise RuntimeError(f"a layer cannot be captured in a CUDA graph: {why}")
    return outputs


def _define(original: Stock, wrapper: PythonWrapperCodegen, subgraph: Subgraph) -> None:
    """Define a subgraph's function once for the module, and not once for each partition."""
    if not is_ours(subgraph.name):
        original(wrapper, subgraph)
        return
    defined = vars(_V.graph).setdefault("_layers_defined", wrapper.already_codegened_subgraphs)
    wrapper.already_codegened_subgraphs = defined
    original(wrapper, subgraph)
    if subgraph.graph.mutated_inputs:
        raise RuntimeError("a pass has made a shared layer write one of its inputs")


def _assert_sizes(original: Stock, wrapper: PythonWrapperCodegen) -> None:
    """Leave out a routine's size checks, since its caller has checked or made its inputs."""
    if not is_ours(wrapper.subgraph_name):
        original(wrapper)


def attach(patches: Patches) -> None:
    patches.wrap("torch.fx.passes.fake_tensor_prop:FakeTensorProp.run_node", _propagate)
    if exists(_UPDATER):
        patches.wrap(_UPDATER, _follows_operands)
    patches.wrap(f"{_IR}:InvokeSubgraph.create", _lower_call, "subgraph")
    patches.wrap(f"{_WRAPPER}:PythonWrapperCodegen.codegen_subgraph_common", _define, "self")
    asserts = f"{_WRAPPER}:SubgraphPythonWrapperCodegen.codegen_input_size_asserts"
    patches.wrap(asserts, _assert_sizes)
