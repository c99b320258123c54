"""Ends the compile of each of Dynamo's graphs: with a guard, or by leaving its frame to eager."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, exists, find_function
from ...support.scoping import scoped
from ..eager_launches import hide_from_dynamo
from . import compiles, eager, guards

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph
    from torch.fx import GraphModule


_BREAK = "torch._dynamo.exc:unimplemented"
_break_graph = find_function(f"{_BREAK}_v2" if exists(f"{_BREAK}_v2") else _BREAK)


def guard_or_leave_to_eager(context: Context, patches: Patches) -> None:
    """Wrap Dynamo's call of its backend, which is the last moment for either."""

    def compile_and_guard(
        original: Stock, output: OutputGraph, gm: GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        # Read first, because a backend may take the graph apart.
        arguments = [node.meta.get("grapharg") for node in gm.graph.find_nodes(op="placeholder")]
        frame = compiles.Frame()
        with scoped(compiles.frame, frame):
            compiled = original(output, gm, *args, **kwargs)
        if frame.written or frame.any_may_be_written:
            with compiles.or_eager():
                guards.add_guard(output, arguments, frame)
        return compiled

    def call_backend(original: Stock, output: OutputGraph, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return compile_and_guard(original, output, *args, **kwargs)
        except Exception as error:
            if (refusal := eager.refusal_behind(context, error)) is None:
                raise
        if not (output.root_tx.one_graph or output.root_tx.error_on_graph_break):
            eager.tell(context, refusal)
            hide_from_dynamo()
        # Dynamo then runs the frame uncompiled, or under `fullgraph` raises this.
        _break_graph(
            gb_type="A Triton kernel would be miscompiled",
            context="",
            explanation=str(refusal),
            hints=["Without `fullgraph=True`, this code runs in eager mode."],
        )

    patches.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", call_backend)
