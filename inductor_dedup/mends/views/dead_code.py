"""Keeps a launch in a subgraph from being removed as dead code.

Inductor finishes a subgraph, such as a branch of ``torch.cond``, before the graph that calls it.
Each launch there then writes its outputs and returns nothing. A pass that removes dead code from
the calling graph, as vLLM's and ``config.dce`` do, goes on into the subgraph and drops them all.
No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ...context import Context
from ...support.patching import Patches, Stock, find
from . import compiles

_mutation = find("torch._higher_order_ops.triton_kernel_wrap:triton_kernel_wrapper_mutation")


def keep_launches(context: Context, patches: Patches) -> None:
    """Have FX count such a launch as a side effect, during Inductor's compiles only."""

    def is_impure(original: Stock, node: Node, /, *args: Any, **kwargs: Any) -> Any:
        if node.target is _mutation and compiles.graph.get() and context.enabled():
            return True
        return original(node, *args, **kwargs)

    patches.wrap("torch.fx.node:Node.is_impure", is_impure, "self")
