"""Hands each core to Inductor as a subgraph, which it compiles to one function and calls often.

The calls lie inside Inductor's partitions, so a step replays as many CUDA graphs as it did.
"""

from __future__ import annotations

import contextvars
import copy
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..context import Context
from ..support.patching import Patches, exists, find
from ..support.scoping import scoped
from . import passes
from .calls import CORES, core_op
from .tracing import blank_like

_PREFIX = "repeated_layer_"
_WRAPPER = "torch._inductor.codegen.wrapper"
_UPDATER = "torch._inductor.fx_utils:FakeTensorUpdater._node_invokes_subgraph"
_lowering = contextvars.ContextVar("lowering", default=False)  # every tensor is fake meanwhile


def _copy(gm: GraphModule) -> GraphModule:
    """One that Inductor's passes may rewrite, while the original stays as it is."""
    made = GraphModule(gm, copy.deepcopy(gm.graph))
    made.graph.output_node().meta = dict(gm.graph.output_node().meta)
    made.meta = dict(gm.meta)
    for name, child in made.named_children():
        if isinstance(child, GraphModule):
            setattr(made, name, _copy(child))
    return made


def call_subgraphs(gm: GraphModule) -> GraphModule:
    """Replace each op that stands for a core by a call of that core."""
    names: dict[int, str] = {}
    for node in gm.graph.find_nodes(op="call_function", target=core_op()):
        number, tensors, sizes = node.args
        core = CORES[number]
        if number not in names:
            names[number] = f"{_PREFIX}{len(names)}"
            gm.add_module(names[number], subgraph := _copy(core.module))
            subgraph.meta[passes.IS_CORE] = True
            kept = list(range(len(core.outputs)))  # with the strides that the caller was traced for
            subgraph.graph.output_node().meta["user_visible_output_idxs"] = kept
        with gm.graph.inserting_before(node):
            attribute = gm.graph.get_attr(names[number])
            args = (attribute, names[number], *tensors, *sizes)
            call = gm.graph.call_function(torch.ops.higher_order.invoke_subgraph, args)
        expected = (None, None, *(each.meta["val"] for each in core.inputs))
        call.meta = {
            **node.meta,
            "val": tuple(node.meta["val"]),
            "eager_input_vals": (expected, {}),
        }
        node.replace_all_uses_with(call)
        gm.graph.erase_node(node)
    if names:
        gm.recompile()
    return gm


def _is_call(node: Node) -> bool:
    return node.target is torch.ops.higher_order.invoke_subgraph and _is_ours(node.args[1])


def _calls_in(graph: Graph) -> list[Node]:
    return list(filter(_is_call, graph.nodes))


def _is_ours(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_PREFIX)


def write_out(gm: GraphModule, calls: list[Node]) -> GraphModule:
    """Replace these calls of ``invoke_subgraph`` by the nodes of their subgraphs."""
    names = {call.all_input_nodes[0].target for call in calls}
    for call in calls:
        attribute = call.all_input_nodes[0]
        body = getattr(gm, str(attribute.target))
        for name, inner in body.named_children():
            setattr(gm, name, inner)
        given: Any = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True))
        with gm.graph.inserting_before(call):
            outputs: Any = gm.graph.graph_copy(body.graph, given)
        for user in list(call.users):
            user.replace_all_uses_with(outputs[user.args[1]])
            gm.graph.erase_node(user)
        gm.graph.erase_node(call)
        if not attribute.users:
            gm.graph.erase_node(attribute)
    for name in names - {node.target for node in gm.graph.find_nodes(op="get_attr")}:
        delattr(gm, str(name))
    gm.recompile()
    return gm


def _is_aligned(value: Any) -> bool:
    ir = find("torch._inductor:ir")
    if not ir.is_storage_and_layout(value):
        return True
    layout = ir.as_storage_and_layout(value, freeze=False)[0].data.get_layout()
    inside_another = isinstance(layout, ir.NonOwningLayout)
    return not ir.is_unaligned(value) and (not inside_another or layout.maybe_guard_aligned())


def _check_outputs(subgraph: Any) -> None:
    """The caller may write or reuse an output, so it has to own the whole of its memory."""
    ir, taken = find("torch._inductor:ir"), set(subgraph.graph_inputs)
    for output in subgraph.graph_outputs:
        buffer = subgraph.get_buffer(name := output.get_name())
        shares = isinstance(buffer.get_layout(), ir.NonOwningLayout) or name in taken
        if shares or output.get_layout().offset != 0 or name in subgraph.unaligned_buffers:
            raise RuntimeError(f"Inductor gave the output {name} no memory of its own")
        taken.add(name)


def lower(context: Context, original: Any, /, gm: Any, *args: Any, **kwargs: Any) -> Any:
    """Have Inductor compile a graph with its calls or, if that fails, with them written out."""
    if not _calls_in(call_subgraphs(gm).graph):
        return original(gm, *args, **kwargs)
    spare = _copy(gm)
    try:
        with scoped(_lowering, True):
            return original(gm, *args, **kwargs)
    except Exception as error:
        failure = error
    whole = write_out(spare, _calls_in(spare.graph))
    compiled = original(whole, *args, **kwargs)  # raises, if the error is the user's
    context.faults.fall_back(["layers"], failure)
    return compiled


def attach(patches: Patches) -> None:
    """Make Inductor's subgraphs cheap to call, and right within partitions and backward graphs."""
    ir, inductor = find("torch._inductor:ir"), find("torch._inductor.virtualized:V")

    def propagate(original: Any, self: Any, node: Node) -> Any:
        if _is_call(node) and node.args[1] not in self.seen_subgraphs:
            self.seen_subgraphs.add(node.args[1])  # stock would use the strides of this one call
            subgraph = getattr(self.module, str(node.args[1]))
            expected = node.meta["eager_input_vals"][0][2:]
            type(self)(subgraph, self._mode).propagate_dont_convert_inputs(*expected)
        return original(self, node)

    def fake_call(original: Any, op: Any, subgraph: Any, name: Any, *operands: Any) -> Any:
        if not (_is_ours(name) and _lowering.get()):
            return original(op, subgraph, name, *operands)
        return tuple(blank_like(node.meta["val"]) for node in subgraph.graph.output_node().args[0])

    def follows_operands(original: Any, updater: Any, node: Node, *args: Any, **kwargs: Any) -> Any:
        # From torch 2.12, it would give a subgraph the strides of one call's operands.
        return not _is_call(node) and original(updater, node, *args, **kwargs)

    def make_subgraph(original: Any, *args: Any, **kwargs: Any) -> Any:
        subgraph = original(*args, **kwargs)
        if _is_ours(subgraph.name):
            subgraph.bw_donated_idxs = None  # they count the inputs of the whole graph
        return subgraph

    def lower_call(original: Any, subgraph: Any, *operands: Any) -> Any:
        if not _is_ours(subgraph.name):
            return original(subgraph, *operands)
        passes.check_unchanged(subgraph.graph_module)
        realized = map(ir.ExternKernel.realize_input, operands)
        aligned = [x if _is_aligned(x) else ir.ExternKernel.copy_input(x) for x in realized]
        with Patches() as undo:  # or its kernels are named after all that leads up to the call
            undo.callback(setattr, ir.IRNode, "_current_origins", ir.IRNode._current_origins)
            ir.IRNode._current_origins = type(ir.IRNode._current_origins)()
            outputs = original(subgraph, *aligned)
        _check_outputs(subgraph.graph)
        if why := subgraph.graph.disable_cudagraphs_reason:
            raise RuntimeError(f"a layer cannot be captured in a CUDA graph: {why}")
        return outputs

    def define(original: Any, wrapper: Any, subgraph: Any) -> None:
        if _is_ours(subgraph.name):  # each partition has a wrapper, which would define it again
            wrapper.already_codegened_subgraphs = inductor.graph.__dict__.setdefault(
                "_layers_defined", wrapper.already_codegened_subgraphs
            )
        original(wrapper, subgraph)
        if _is_ours(subgraph.name) and subgraph.graph.mutated_inputs:
            raise RuntimeError("a pass has made a shared layer write one of its inputs")

    def assert_sizes(original: Any, wrapper: Any) -> None:
        if not _is_ours(wrapper.subgraph_name):  # its caller has checked them, or made them
            original(wrapper)

    patches.wrap("torch.fx.passes.fake_tensor_prop:FakeTensorProp.run_node", propagate)
    patches.wrap("torch._higher_order_ops.invoke_subgraph:InvokeSubgraphHOP.__call__", fake_call)
    if exists(_UPDATER):
        patches.wrap(_UPDATER, follows_operands)
    patches.wrap("torch._inductor.graph:GraphLowering.make_subgraph", make_subgraph)
    patches.wrap("torch._inductor.ir:InvokeSubgraph.create", lower_call, "subgraph")
    patches.wrap(f"{_WRAPPER}:PythonWrapperCodegen.codegen_subgraph_common", define, "self")
    patches.wrap(
        f"{_WRAPPER}:SubgraphPythonWrapperCodegen.codegen_input_size_asserts", assert_sizes
    )
