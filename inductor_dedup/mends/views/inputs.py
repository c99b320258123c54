"""Checks the inputs of a graph that launches a kernel, where one that it writes shares memory.

AOTAutograd merges such inputs: it passes their base, and takes the views again inside the graph.
But it misses some overlaps, refuses others, and leaves the offsets that it has built into the graph
out of its cache key and Dynamo's guards. No release up to 2.16 makes this needless.

A graph inside a running ``autograd.Function`` is checked too, since ``twins`` gives it such inputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock
from ...support.tensors import plain_tensors, same_layout
from ...tracing import graphs, naming
from . import compiles, region_writes
from .compiles import OverlapError, or_eager
from .memory import overlapping_pairs, place_of, sharing_groups

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.runtime_wrappers import AOTSyntheticBaseWrapper
    from torch._functorch._aot_autograd.schemas import AOTConfig
    from torch._guards import Source
    from torch.fx import GraphModule


_AOT = "torch._functorch._aot_autograd"
_MERGER = f"{_AOT}.runtime_wrappers:AOTSyntheticBaseWrapper"
_WRITTEN = "inductor_dedup_written"  # of a merger, which a cache entry keeps: a bool for each input
_UNKNOWN_SIZE = 16


def _example(number: int | torch.SymInt) -> int:
    """The value of a size in the call that is being compiled. Asking adds no guard."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    if number.node.hint is not None:
        return int(number.node.hint)
    expression = number.node.expr  # it depends on data, so later calls are all that can be checked
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def overlaps(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> list[tuple[int, int]]:
    """The positions of each two tensors that overlap, and of which one or both are written."""
    written = set(written)
    pairs = []
    for group in sharing_groups(tensors):
        if not written.isdisjoint(group):
            pairs += overlapping_pairs({i: place_of(tensors[i], _example) for i in group})
    return [pair for pair in pairs if not written.isdisjoint(pair)]


def arrangement(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> list[Any]:
    """All that a merge of inputs builds into a graph, as one row of numbers, some symbolic."""
    written = set(written)
    row: list[Any] = []
    for group in sharing_groups(tensors):
        if not written.isdisjoint(group):
            row += [len(group), *group]
            for tensor in (tensors[i] for i in group):
                base = tensor._base
                row.append(tensor.storage_offset())
                if base is None:
                    row += [-1, tensor.untyped_storage().nbytes()]
                else:
                    row += [base.dim(), *base.shape, *base.stride(), base.storage_offset()]
    return row


def _flattened(inputs: Sequence[Any], infos: Sequence[Any]) -> tuple[list[torch.Tensor], list[int]]:
    """The plain tensors among AOTAutograd's inputs, and the positions of those that it writes."""
    tensors: list[torch.Tensor] = []
    written = []
    for value, info in zip(inputs, infos, strict=True):
        for _, tensor in plain_tensors(value):
            if info.mutates_data:
                written.append(len(tensors))
            tensors.append(tensor)
    return tensors, written


def _writes_a_twin(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> bool:
    """Stock may have had one object for both, and its merge of two can fail at run time."""
    return any(same_layout(tensors[a], tensors[b]) for a, b in overlaps(tensors, written))


def _refusal(kernels: list[str], why: str) -> OverlapError:
    cause = f"its graph writes an input that shares memory with another input, and {why}"
    return OverlapError(", ".join(dict.fromkeys(kernels)) or "an autograd.Function", cause)


def _launches_kernels(gm: GraphModule) -> bool:
    ops = (graphs.triton_op_name(node.target) for node in graphs.nodes_of(gm))
    return bool(graphs.launched_kernels(gm)) or any(ops)


def check_inputs(context: Context, patches: Patches) -> None:
    """Refuse inputs that stay apart wrongly, and have the cache key and the frame know the rest."""

    def merge(
        original: Stock,
        merger: AOTSyntheticBaseWrapper,
        function: object,
        inputs: Sequence[Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        graph = compiles.graph.get()  # AOTAutograd has run it once, so its kernels are known
        if graph is None or not (graph.kernels or (graph.is_in_a_function and context.enabled())):
            return original(merger, function, inputs, *args, **kwargs)
        with or_eager():
            region_writes.refuse_in_control_flow(naming.graph.get())
            infos = kwargs["fw_metadata"].input_info
            setattr(merger, _WRITTEN, [info.mutates_data for info in infos])
            tensors, written = _flattened(inputs, infos)
            shares_memory = bool(arrangement(tensors, written))
            if graph.is_in_a_function and _writes_a_twin(tensors, written):
                raise _refusal(graph.kernels, "both have the same elements")
        try:
            result = original(merger, function, inputs, *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            if not shares_memory:
                raise
            why = f"torch cannot merge them ({' '.join(str(error).split())})"
            raise _refusal(graph.kernels, why) from error
        with or_eager():
            _, merged_inputs, _, metadata = result
            if shares_memory and overlaps(*_flattened(merged_inputs, metadata.input_info)):
                raise _refusal(graph.kernels, "torch does not see that they overlap")
        return result

    def compiled(
        original: Stock,
        merger: AOTSyntheticBaseWrapper,
        function: object,
        config: AOTConfig,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs after a compile, and after a hit in AOTAutograd's cache."""
        frame = compiles.frame.get()
        written = getattr(merger, _WRITTEN, ())
        if frame is not None and any(written):
            with or_eager():
                frame.merged |= merger.needs_post_compile
                sources = config.aot_autograd_arg_pos_to_source or []
                if len(sources) == len(written) and None not in sources:
                    pairs = zip(sources, written, strict=True)
                    frame.written.update(name_of(source) for source, writes in pairs if writes)
                else:
                    frame.any_may_be_written = True
        return original(merger, function, config, *args, **kwargs)

    def key(
        original: Stock,
        details: Any,
        gm: GraphModule,
        inputs: Sequence[Any],
        /,
        *args: Any,
        **named: Any,
    ) -> None:
        """Why it is safe: it only adds."""
        original(details, gm, inputs, *args, **named)
        if (graph := compiles.graph.get()) and graph.is_in_a_function and context.enabled():
            details.inductor_dedup_checks_inputs = True  # stock's entry lacks `_WRITTEN`
        elif not (context.enabled() and _launches_kernels(gm)):
            return
        with or_eager():
            tensors = [tensor for value in inputs for _, tensor in plain_tensors(value)]
            every = range(len(tensors))  # which are written is not known yet
            if row := arrangement(tensors, every):
                details.inductor_dedup_sharing = repr((row, overlaps(tensors, every)))

    patches.wrap(f"{_MERGER}.pre_compile", merge, "self", "flat_fn", "flat_args")
    patches.wrap(f"{_MERGER}.post_compile", compiled, "self", "compiled_fn", "aot_config")
    details = f"{_AOT}.autograd_cache:AOTAutogradCacheDetails.__init__"
    patches.wrap(details, key, "self", "gm", "example_inputs")


def name_of(source: Source) -> str:
    """The expression by which Dynamo's guards reach a value, such as ``L['x']``."""
    return str(source.name() if callable(source.name) else source.name)
