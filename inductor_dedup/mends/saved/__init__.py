"""The ``saved`` stage: what is written after a graph does not change that graph's gradients.

For ``state.sin() * x``, eager mode saves the sine. A compiled graph saves ``state``, and computes
the sine again in its backward pass. Autograd notices if a torch op overwrites ``state`` in between,
but not if a kernel, a collective or a write through ``.data`` does.
No release up to torch 2.16 makes this needless.

Once torch has partitioned a graph, ``exposure`` finds such saved tensors.
``choice`` picks what to save in their place, and ``rewriting`` has the forward graph copy that.
A copy has no history, so ``double_backward`` keeps the error that torch would raise.
``cpu_scalars`` keeps a copy on the device of its source.
``donations`` keeps Inductor from reusing memory that a saved tensor still has.
``regions`` has a graph save its own tensors for a region, and so shows them to all of the above.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock
from ...tracing.graphs import HAS_COPIES, IS_EXPOSED, IS_PIECE, region_calls
from . import cpu_scalars, double_backward, regions
from .choice import Choice
from .exposure import EagerReads
from .rewriting import Pair

_IS_REGION = "inductor_dedup_is_region"  # in a joint graph's meta


def _replace_exposed(pair: Pair, reads: EagerReads, *, is_subgraph: bool) -> list[Node]:
    """Returns what the forward graph saves no longer.

    Most of a subgraph's inputs and results are out of the program's reach, as only its caller
    knows. So a copy that the caller could take as well is left to it.
    """
    if not (exposures := reads.exposures(pair)):
        return []
    choice = Choice(pair, {view for each in exposures for view in each.eager_views})
    inputs = []
    for each in exposures:
        if is_subgraph and choice.is_whole(each.given) and not each.eager_reads_some:
            each.given.meta[IS_EXPOSED] = True
        else:
            inputs.append(each.given)
    return pair.save_copies(choice.copies_for(inputs), instead_of=inputs) if inputs else []


def attach(context: Context, patches: Patches) -> None:
    def partition(
        original: Stock, joint: GraphModule, /, *args: Any, num_fwd_outputs: int, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        is_subgraph = _IS_REGION in joint.meta or IS_PIECE in joint.meta
        reads = histories = None
        with context.faults.catching("saved"):
            if context.enabled():
                regions.take_views_in_the_caller(joint.graph)
                histories = None if is_subgraph else double_backward.Histories(joint.graph)
                reads = EagerReads(joint, num_fwd_outputs)
                regions.keep_saved_operands(joint.graph)  # `reads` would take it for a policy
        forward, backward = original(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        if reads is not None:
            with context.faults.catching("saved"):
                pair = Pair(forward, backward, num_fwd_outputs)
                no_longer_saved = _replace_exposed(pair, reads, is_subgraph=is_subgraph)
                if histories and no_longer_saved:
                    histories.note_loss(forward.graph, no_longer_saved)
                if histories and (HAS_COPIES in joint.meta or region_calls(forward.graph, "fw")):
                    backward.meta[HAS_COPIES] = True
                    histories.note_loss_in_subgraphs(forward.graph, pair.saved.values())
        return forward, backward

    def prepare_region(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        joint = original(*args, **kwargs)
        joint.meta[_IS_REGION] = True
        return joint

    patches.wrap("torch._inductor.compile_fx:partition_fn", partition, "gm")
    module = "torch._functorch._aot_autograd.graph_compile"
    patches.wrap(f"{module}:prepare_for_partitioner", prepare_region, "mod")
    cpu_scalars.copy_on_the_cpu(patches)
    double_backward.keep_refusing(context, patches)
