"""Has a graph read a tensor before a custom op overwrites it, if the program did.

Inductor puts off a cheap op, such as ``state * 2``, until its result is needed. It computes it
ahead of a launch that writes ``state``, but behind a custom op that does, which may hide a launch.
No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils._pytree import tree_leaves

from ...context import Context
from ...support.dispatch import is_custom_op
from ...support.patching import Patches, Stock, find, find_function
from .compiles import or_eager

_inductor = find("torch._inductor.virtualized:V")
_Tensor = find("torch._inductor.ir:IRNode")
_with_schema = find_function("torch._library.utils:zip_schema")


def _written_buffers(op: Any, args: Any, kwargs: Any) -> Iterator[str]:
    for parameter, value in _with_schema(op._schema, args, kwargs):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            yield from (each.get_name() for each in tree_leaves(value) if isinstance(each, _Tensor))


def compute_first(context: Context, patches: Patches) -> None:
    """Act just before Inductor adds a call of an op that it has no code for to its list."""

    def new_call(
        original: Stock, call: object, layout: object, op: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        if is_custom_op(op) and op._schema.is_mutable and context.enabled():
            with or_eager():
                tensors, others, unflatten = args[:3]
                for name in _written_buffers(op, *unflatten(tensors, others)):
                    _inductor.graph.mark_buffer_mutated(name)
        original(call, layout, op, *args, **kwargs)

    parameters = "self", "layout", "kernel", "tensor_args", "nontensor_args", "unflatten_args"
    patches.wrap("torch._inductor.ir:FallbackKernel.__init__", new_call, *parameters)
