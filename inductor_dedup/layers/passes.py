"""Keeps passes that were written for a whole graph from changing what a piece computes.

Inductor runs its post-grad passes on each subgraph, and then on the graph that calls them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule

from ..support.patching import Patches, Stock
from ..tracing.graphs import IS_PIECE

_FINAL_NODES = "_inductor_dedup_nodes"


@contextlib.contextmanager
def _no_donated_inputs() -> Iterator[None]:
    """vLLM lists the inputs that it may overwrite by their place in the whole graph."""
    vllm = getattr(sys.modules.get("vllm.compilation.passes.inductor_pass"), "_pass_context", None)
    with contextlib.ExitStack() as undo:
        if vllm and (donated := getattr(vllm, "donated_input_ids", None)):
            undo.callback(setattr, vllm, "donated_input_ids", donated)
            vllm.donated_input_ids = set()
        yield


def _post_grad(original: Stock, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    if IS_PIECE not in gm.meta:
        return original(gm, *args, **kwargs)
    with _no_donated_inputs():
        result = original(gm, *args, **kwargs)
    # A launch now writes its outputs and returns nothing, so it looks dead. Removing dead code
    # from the calling graph, as vLLM and `config.dce` do, would go on to remove it from this one.
    gm.graph.eliminate_dead_code = lambda *args, **kwargs: False
    setattr(gm.graph, _FINAL_NODES, list(gm.graph.nodes))
    return result


def check_unchanged(routine: GraphModule) -> None:
    """Raises if a pass on the calling graph has reached into this subgraph in some other way."""
    if getattr(routine.graph, _FINAL_NODES, nodes := list(routine.graph.nodes)) != nodes:
        raise RuntimeError("a pass on the whole graph has changed a shared layer")


def attach(patches: Patches) -> None:
    patches.wrap("torch._inductor.compile_fx:_recursive_post_grad_passes", _post_grad, "gm")
