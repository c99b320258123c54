"""Takes saved tensors off the list of those that are *donated* for a backward graph to overwrite.

- Our copies. A graph with a donation refuses ``retain_graph``, and no input or result was donated.
- All, if the graph calls a ``nested_compile_region``. Older releases apply the graph's list to the
  inputs of that region, which may be any tensors. Torch 2.16 does not.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.graphs import region_calls
from .rewriting import is_copy

_COLLECT = "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs"


def spare(context: Context, patches: Patches) -> None:
    def collect(
        original: Stock, forward: GraphModule, backward: GraphModule, metadata: object
    ) -> list[int]:
        if context.enabled() and region_calls(backward.graph, "bw"):
            return []
        inputs = backward.graph.find_nodes(op="placeholder")
        return [i for i in original(forward, backward, metadata) if not is_copy(inputs[i])]

    patches.wrap(_COLLECT, collect, "fw_module", "bw_module", "fw_metadata")
