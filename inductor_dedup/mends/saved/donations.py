"""Empties the list of saved tensors that are *donated* for a backward graph to overwrite.

- If it holds only our copies. A graph with a donation refuses ``retain_graph``; stock's had none.
- If the graph calls a ``nested_compile_region``. Older releases apply the graph's list to the
  inputs of that region, which may be any tensors. Torch 2.16 does not.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.graphs import IS_COPY, region_calls

_COLLECT = "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs"


def spare(context: Context, patches: Patches) -> None:
    def collect(
        original: Stock, forward: GraphModule, backward: GraphModule, metadata: object
    ) -> list[int]:
        if context.enabled() and region_calls(backward.graph, "bw"):
            return []
        inputs = backward.graph.find_nodes(op="placeholder")
        donated: list[int] = original(forward, backward, metadata)
        return [] if all(IS_COPY in inputs[i].meta for i in donated) else donated

    patches.wrap(_COLLECT, collect, "fw_module", "bw_module", "fw_metadata")
