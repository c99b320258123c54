"""Empties the list of saved tensors that are *donated* for a backward graph to overwrite.

- If it holds only our copies. A graph with a donation refuses ``retain_graph``; stock's had none.
- If a repeated layer takes copies, which cannot be told from its other saved tensors.
- If the graph calls a ``nested_compile_region``. Older releases apply the graph's list to the
  inputs of that region, which may be any tensors. Torch 2.16 does not.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ...tracing.graphs import HAS_COPIES, IS_COPY


def safe_for_copies_and_regions(donated: list[int], backward: GraphModule) -> list[int]:
    inputs = backward.graph.find_nodes(op="placeholder")
    has_only_copies = all(IS_COPY in inputs[index].meta for index in donated)
    return [] if has_only_copies or HAS_COPIES in backward.meta else donated
