"""Keeps the copy of a scalar tensor on the CPU, where the backward graph expects it.

For CUDA graphs, Inductor moves such an input to the GPU, with all that is computed from it.
A backward graph that was given that copy would crash.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from ...support.patching import Patches, Stock
from ...tracing.graphs import tensor_at


def is_cpu_scalar(node: Node) -> bool:
    tensor = tensor_at(node)
    return tensor is not None and tensor.dim() == 0 and tensor.device.type == "cpu"


def copy_on_the_cpu(patches: Patches) -> None:
    def move(original: Stock, graph: Graph) -> None:
        copies = graph.find_nodes(op="call_function", target=torch.ops.prims.rev.default)
        before = {copy: copy.args for copy in copies if is_cpu_scalar(copy)}
        original(graph)
        for copy, arguments in before.items():
            if list(copy.users) == [graph.output_node()]:
                copy.args = arguments

    patches.wrap("torch._inductor.fx_passes.post_grad:move_constructors_to_gpu", move, "graph")
