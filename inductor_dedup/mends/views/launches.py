"""Turns a functional launch back into one that writes memory, where stock would do it wrongly.

That is a launch that ``bases`` has rewritten; one that reads a copy which Inductor has merged with
a tensor that it writes; and one that must copy a tensor with gaps or an offset. Torch 2.15 mends
the last, but not for an input whose offset is dynamic.

Copies and views are made in Inductor's own IR, relative to a tensor's first element. ``as_strided``
counts from the start of a storage, which Inductor does not keep where eager mode has it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx import Node

from ...context import Context
from ...support.patching import Patches, Stock, exists, find, find_function
from ...support.tensors import is_dense
from .compiles import VIEWS, or_eager
from .two_writes import reading_such_inputs_last

if TYPE_CHECKING:
    from torch._inductor.ir import TensorBox
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx import Graph


_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_PASSES = "torch._inductor.fx_passes"
_ABOUT_CLONES = ("tensors_to_clone", "tensor_bases")
_functional = find(f"{_HOPS}:triton_kernel_wrapper_functional")
_mutation = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
_IR = "torch._inductor.ir"
_storage_and_layout = find_function(f"{_IR}:as_storage_and_layout")
_with_strides = find_function(f"{_IR}:ExternKernel.require_exact_strides")
_copy_input = find_function(f"{_IR}:ExternKernel.copy_input")
_FixedLayout = find(f"{_IR}:FixedLayout")
_ReinterpretView = find(f"{_IR}:ReinterpretView")
_TensorBox = find(f"{_IR}:TensorBox")
_V = find("torch._inductor.virtualized:V")


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a node's target as one that Inductor calls on its IR.

    Later releases also run a finished subgraph on fake tensors, to update the layouts around it.
    """
    lowering = or_eager()(function)
    lowering._inductor_lowering_function = True  # type: ignore[attr-defined]
    return lowering


def _expressions(values: Any) -> list[Any]:
    return [v.node.expr if isinstance(v, torch.SymInt) else sympy.sympify(v) for v in values]


@_lowering
def view_of(
    tensor: TensorBox, size: Any, stride: Any, offset: Any, dtype: torch.dtype | None = None
) -> Any:
    """A view that starts ``offset`` elements after the start of a tensor that is in memory."""
    if isinstance(tensor, torch.Tensor):
        return tensor.new_empty_strided(size, stride, dtype=dtype)
    storage, layout = _storage_and_layout(tensor)
    shape = (_expressions(size), _expressions(stride), sympy.expand(layout.offset + offset))
    layout = _FixedLayout(tensor.get_device(), dtype or tensor.get_dtype(), *shape)
    return _TensorBox(_ReinterpretView(data=storage, layout=layout))


@_lowering
def in_memory(tensor: TensorBox) -> Any:
    """``tensor`` in a buffer, with the strides that eager mode gives it."""
    if isinstance(tensor, torch.Tensor):
        return tensor
    eager = _V.graph.current_node.meta["val"]
    tensor.realize()
    placed = _with_strides(tensor, eager.stride())
    return placed if isinstance(placed, _TensorBox) else _TensorBox(placed)


@_lowering
def copy_of(tensor: TensorBox) -> Any:
    """A copy of a tensor that is in memory, with its strides and what lies in its gaps."""
    if isinstance(tensor, torch.Tensor):
        return view_of(tensor, tensor.shape, tensor.stride(), 0)
    size = tensor.get_size()
    stride = tensor.get_stride()
    span = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    flat = view_of(tensor, [0 if 0 in size else span], [1], 0)
    return view_of(_copy_input(flat), size, stride, 0)


def _root(node: Node) -> Node:
    """The node that owns the memory of ``node``. Reinplacing has made the fake tensors stale."""
    while node.args and isinstance(source := node.args[0], Node):
        target = source.target if node.target is operator.getitem else node.target
        if not (getattr(target, "is_view", False) or target in (view_of, in_memory)):
            break
        node = source
    return node


def _merged_readers(arguments: dict[str, Any], written: list[str]) -> list[str]:
    """Parameters that share memory with one written in place. In eager mode they did not."""
    roots = {_root(arguments[name]) for name in written}
    return [
        name
        for name, value in arguments.items()
        if name not in written and isinstance(value, Node) and _root(value) in roots
    ]


def _is_plain(node: Node) -> bool:
    tensor = node.meta["val"]
    return type(offset := tensor.storage_offset()) is int and offset == 0 and is_dense(tensor)


def _rewrite(node: Node, copied: list[str]) -> None:
    """Replace the functional launch ``node``. The parameters in ``copied`` get a copy."""
    graph = node.graph
    call = {k: v for k, v in node.kwargs.items() if k not in _ABOUT_CLONES}
    arguments: dict[str, Any] = dict(call["kwargs"])
    eager = dict(node.meta["eager_input_vals"][1]["kwargs"])
    views = {name: view for name, view in arguments.pop(VIEWS, {}).items() if view}
    eager.pop(VIEWS, None)
    meta = {k: v for k, v in node.meta.items() if k not in ("val", "eager_input_vals")}
    meta.pop("tensor_meta", None)

    def add(
        target: Any, like: FakeTensor, size: Any, stride: Any, dtype: torch.dtype | None, *args: Any
    ) -> Node:
        made = graph.call_function(target, args)
        with like.fake_mode:
            made.meta.update(meta, val=like.new_empty_strided(size, stride, dtype=dtype))
        return made

    with graph.inserting_before(node):
        for name in dict.fromkeys([*copied, *(view[0] for view in views.values())]):
            given = arguments[name]
            like = eager[name]
            layout = (like, like.shape, like.stride(), like.dtype)
            arguments[name] = placed = add(in_memory, *layout, given)
            if name in copied:
                arguments[name] = add(copy_of, *layout, placed)
            elif given.op not in ("placeholder", "get_attr"):  # which are where they should be
                given.replace_all_uses_with(placed, lambda user: user > node)
        results = dict(arguments)
        bases = dict(eager)
        for name, (base, *where) in views.items():
            size, stride, _, dtype = torch.fx.map_arg(where, lambda number: number.meta["val"])
            arguments[name] = add(view_of, bases[base], size, stride, dtype, results[base], *where)
            eager[name] = arguments[name].meta["val"]
        launch = graph.call_function(_mutation, (), {**call, "kwargs": arguments})
    fakes = {name: node.meta["eager_input_vals"][1][name] for name in call}
    launch.meta.update(meta, val=None, eager_input_vals=((), {**fakes, "kwargs": eager}))
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(node)


def decompose(context: Context, patches: Patches) -> None:
    """Take these launches out of each graph just before stock decomposes the rest."""

    def reinplace(original: Stock, graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
        # Stock strikes the tensors that it will write in place off this list.
        for node in graph.find_nodes(op="call_function", target=_functional):
            with or_eager():
                node.meta["dedup_written"] = list(node.kwargs["tensors_to_clone"])
        with reading_such_inputs_last(graph) if context.enabled() else contextlib.nullcontext():
            return original(graph, *args, **kwargs)

    def mend(node: Node) -> None:
        arguments = node.kwargs["kwargs"]
        cloned = node.kwargs["tensors_to_clone"]
        in_place = [name for name in node.meta.pop("dedup_written", ()) if name not in cloned]
        if VIEWS not in arguments and not context.enabled():
            return
        settled = {*cloned, *arguments.get(VIEWS, ())}
        merged = [name for name in _merged_readers(arguments, in_place) if name not in settled]
        plain = all(_is_plain(arguments[name]) for name in cloned)
        if VIEWS in arguments or merged or not plain:
            _rewrite(node, [*cloned, *merged])

    def decomposing(original: Stock, graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
        for node in graph.find_nodes(op="call_function", target=_functional):
            with or_eager():
                mend(node)
        return original(graph, *args, **kwargs)

    path = f"{_PASSES}.post_grad:decompose_{{}}_kernel_wrapper_functional"
    patches.wrap(path.format("user" if exists(path.format("user")) else "triton"), decomposing)
    patches.wrap(f"{_PASSES}.reinplace:reinplace_inplaceable_ops_core", reinplace, "graph")
