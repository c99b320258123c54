"""Takes part in each call of a graph that has exposed tensors, as it saves and unpacks them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import span
from ...tracing.skipping import untraced, wrap_in_every_step
from .checkpoints import SecondRuns, backward_pass, is_a_checkpoints
from .copies import copy_of
from .marks import Exposure, exposures
from .watching import Saved, Slot, watched

SMALL_BYTES = 256 << 10  # to copy that takes no longer than to watch it
CHECKED_STEPS = 3  # a checksum reads the whole tensor, which would slow every step down

_Fake = find("torch._subclasses:FakeTensor")
_keeps_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph")
_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_compiled_autograd = find("torch._dynamo:compiled_autograd")
find("torch._dynamo.compiled_autograd:in_compiled_autograd_region")
# That of the installation which is in force. A graph may be older.
_see_writes: list[Callable[[], None]] = []


class _Call(dict[int, Saved]):
    """What one call has watched, by position. It ends with its backward pass, or its results."""


class _FirstSteps:
    """Counts a graph's steps. One may call it many times, as for each of a model's layers."""

    def __init__(self) -> None:
        self._steps = self._ended_calls = 0
        self._moment: object = None

    def include(self, call: _Call) -> bool:
        if self._steps <= CHECKED_STEPS:
            # A checkpoint's calls begin and end in turn, all during one backward pass.
            moment = (backward_pass(), self._ended_calls if backward_pass() < 0 else None)
            self._steps += moment != self._moment
            self._moment = moment
            weakref.finalize(call, self._count_ended_call)
        return self._steps <= CHECKED_STEPS

    def _count_ended_call(self) -> None:
        self._ended_calls += 1


def _has_values(tensor: Tensor) -> bool:
    """Dynamo runs the parts of a graph that it has split for DDP on fake tensors."""
    return (
        not (isinstance(tensor, _Fake) or tensor.is_meta) and tensor.untyped_storage().nbytes() > 0
    )


def _bytes_to_copy(tensor: Tensor, exposure: Exposure) -> int:
    if exposure.reads_beyond:
        return int(tensor.untyped_storage().nbytes())
    return int(tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize)


def _as_packed(tensor: Tensor) -> Tensor:
    return tensor


class _Graph:
    """The exposed tensors of one graph."""

    def __init__(self, context: Context, exposed: dict[int, Exposure]) -> None:
        self._faults = context.faults
        self._slots = {position: Slot(exposure) for position, exposure in exposed.items()}
        self._first_steps = _FirstSteps()
        self._second_runs = SecondRuns()

    def pack(self, ctx: Any, tensors: list[Tensor]) -> None:
        """Put copies in the place of the small ones, and watch the others."""
        hooks = _saved_tensor_hooks(True)
        ctx.watched = _Call()
        ctx.has_hooks = bool(hooks)
        ctx.is_checkpointed = bool(hooks) and is_a_checkpoints(hooks[0])
        if ctx.is_checkpointed and backward_pass() < 0:
            return  # its first run keeps nothing
        for position, slot in self._slots.items():
            if position < len(tensors) and _has_values(tensors[position]):
                tensors[position] = self._to_save(ctx, position, tensors[position], slot)

    def _to_save(self, ctx: Any, position: int, tensor: Tensor, slot: Slot) -> Tensor:
        exposure = slot.exposure
        is_cheap = _bytes_to_copy(tensor, exposure) <= SMALL_BYTES and not exposure.has_cuda_graph
        if is_cheap and exposure.eager_parts == ():
            return copy_of(tensor, slot.read_of(tensor))
        earlier = self._second_runs.find(tensor) if ctx.is_checkpointed else None
        if earlier and (earlier.is_recorded or slot.gets_written):  # perhaps with other values
            return copy_of(tensor, slot.read_of(tensor))
        copied = slot.gets_written or (is_cheap and exposure.eager_parts is not None)
        saved = ctx.watched[position] = earlier or self._watch(ctx.watched, tensor, slot, copied)
        if not ctx.is_checkpointed:
            return tensor
        self._second_runs.add(tensor, saved)
        if saved.is_recorded and _compiled_autograd.in_compiled_autograd_region:
            return saved.for_later(tensor)  # nothing will ask for it
        return tensor

    def _watch(self, call: _Call, tensor: Tensor, slot: Slot, copied: bool) -> Saved:
        for start in _see_writes:
            start()
        saved = Saved(tensor, slot, copied=copied)
        if not copied and self._first_steps.include(call):
            with self._faults.catching("saved"):
                if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                    saved.take_checksum(tensor)
        return saved

    def unpack(self, ctx: Any, tensors: list[Tensor]) -> None:
        """Put the old values in the place of each one that has been written."""
        for position in self._slots if ctx.is_checkpointed else ctx.watched:
            if position < len(tensors):
                again = ctx.is_checkpointed and self._second_runs.find(tensors[position])
                if saved := again or ctx.watched.get(position):
                    tensors[position] = saved.for_backward(tensors[position])


def _extend(context_class: Any, graph: _Graph) -> None:
    """Extend the class of the ``ctx`` objects, which autograd has made for this one graph."""
    save, unpack = context_class.save_for_backward, context_class.saved_tensors.__get__
    clear, key = context_class.maybe_clear_saved_tensors, context_class._compiled_autograd_key

    @untraced
    def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
        graph.pack(ctx, packed := list(tensors))
        save(ctx, *packed)

    @untraced
    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        graph.unpack(ctx, tensors := list(unpack(ctx)))
        return tuple(tensors)

    @untraced
    def maybe_clear_saved_tensors(ctx: Any) -> None:
        clear(ctx)
        if not _keeps_graph():
            ctx.watched = _Call()

    @untraced
    def compiled_autograd_key(ctx: Any) -> Any:
        """Compiled autograd asks for this, and then takes the tensors without ``saved_tensors``."""
        for position, saved in list(ctx.watched.items()):
            if saved.is_recorded and not ctx.has_hooks:  # a tensor takes only one pair
                ctx._raw_saved_tensors[position].register_hooks(saved.for_later, _as_packed)
                del ctx.watched[position]
        return key(ctx)

    context_class.save_for_backward = save_for_backward
    context_class.saved_tensors = property(saved_tensors)
    context_class.maybe_clear_saved_tensors = maybe_clear_saved_tensors
    context_class._compiled_autograd_key = compiled_autograd_key


def protect_marked_tensors(
    context: Context, patches: Patches, see_writes: Callable[[], None]
) -> None:
    """Act when AOTAutograd has made a graph's ``autograd.Function``, also from a cache."""
    _see_writes.append(see_writes)
    patches.callback(_see_writes.remove, see_writes)
    if watched:  # since an earlier installation
        see_writes()

    def make_wrapper(original: Stock, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("trace_joint"):
            with context.faults.catching("saved"):
                function = run.__self__  # type: ignore[attr-defined]
                inner = getattr(function.maybe_subclass_metadata, "fw_metadata", function.metadata)
                if exposed := exposures(inner):
                    _extend(function._backward_cls, _Graph(context, exposed))
        return original(run, *args, **kwargs)

    def resize(original: Stock, storage: UntypedStorage, /, *args: Any) -> Any:
        """FSDP frees a storage, and fills it again. The backward pass is to read that."""
        watched.pop(weakref.ref(storage), None)
        return original(storage, *args)

    module = "torch._functorch._aot_autograd.runtime_wrappers"
    patches.wrap(f"{module}:_create_runtime_wrapper", make_wrapper, "compiled_fn")
    wrap_in_every_step(patches, "torch:UntypedStorage.resize_", resize)
