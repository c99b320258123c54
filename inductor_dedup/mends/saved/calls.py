"""Takes part in each call of a graph that has exposed tensors, as it saves and unpacks them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.tensors import span
from ...tracing.skipping import untraced, wrap_in_every_step
from . import compiled_passes
from .checkpoints import SecondRuns, backward_pass, is_a_checkpoints
from .copied import Copied, QuicklyCopied, Record
from .copies import Copy, has_values, with_history_of
from .marks import Exposure, exposures
from .steps import FirstSteps
from .watching import Slot, Watched, watched

SMALL_BYTES = 256 << 10  # to copy that takes no longer than to watch it

_keeps_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph")
_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_compiled_autograd = find("torch._dynamo:compiled_autograd")
find("torch._dynamo.compiled_autograd:in_compiled_autograd_region")
# That of the installation which is in force. A graph may be older.
_see_writes: list[Callable[[], None]] = []


class _Call:
    """One call of a graph. It ends with its backward pass, or when its results are dropped."""

    __slots__ = ("__weakref__", "has_hooks", "is_checkpointed", "records", "replaced")

    def __init__(self) -> None:
        hooks = _saved_tensor_hooks(True)
        self.has_hooks = bool(hooks)
        self.is_checkpointed = self.has_hooks and is_a_checkpoints(hooks[0])
        self.records: dict[int, Record] = {}  # by position
        self.replaced: frozenset[int] = frozenset()  # for compiled autograd, in all its passes


def _bytes_to_copy(tensor: Tensor, exposure: Exposure) -> int:
    if exposure.reads_beyond:
        return int(tensor.untyped_storage().nbytes())
    return int(tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize)


class _Graph:
    """The exposed tensors of one graph."""

    def __init__(self, context: Context, exposed: dict[int, Exposure]) -> None:
        self._faults = context.faults
        self._slots = {position: Slot(exposure) for position, exposure in exposed.items()}
        self.first_steps = FirstSteps()
        self._second_runs = SecondRuns()

    def pack(self, call: _Call, tensors: list[Tensor]) -> None:
        """Copy or watch each one. The program's hooks are still given the tensor itself."""
        if call.is_checkpointed and backward_pass() < 0:
            return  # its first run keeps nothing
        for position, slot in self._slots.items():
            if position >= len(tensors) or not has_values(tensor := tensors[position]):
                continue
            if call.is_checkpointed:
                tensors[position] = self._for_second_run(call, tensor, slot)
            else:
                call.records[position] = self._record(call, tensor, slot)

    def _record(self, call: _Call, tensor: Tensor, slot: Slot) -> Record:
        exposure = slot.exposure
        is_cheap = _bytes_to_copy(tensor, exposure) <= SMALL_BYTES and not exposure.has_cuda_graph
        is_whole = exposure.eager_parts == () and not exposure.reads_beyond
        if is_cheap and is_whole:
            return QuicklyCopied(tensor, has_hooks=call.has_hooks)
        if (is_cheap or slot.gets_written) and exposure.eager_parts is not None:
            return Copied(tensor, slot, has_hooks=call.has_hooks)
        for start in _see_writes:
            start()
        saved = Watched(tensor, slot)
        if self.first_steps.include(call):
            with self._faults.catching("saved"):
                if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                    saved.take_checksum(tensor)
        return saved

    def _for_second_run(self, call: _Call, tensor: Tensor, slot: Slot) -> Tensor:
        """What to save. The checkpoint gives it the history that the first run's tensor had."""
        earlier = self._second_runs.find(tensor)
        was_saved = earlier and (earlier.is_recorded or slot.gets_written)  # maybe other values
        is_compiled = _compiled_autograd.in_compiled_autograd_region  # nothing will ask for it
        if was_saved or (is_compiled and slot.exposure.eager_parts is not None):
            return Copy(tensor.untyped_storage(), slot.read_of(tensor)).instead_of(tensor)
        record = earlier or self._record(call, tensor, slot)
        if isinstance(record, QuicklyCopied):
            return record.for_backward(tensor)
        self._second_runs.add(tensor, record)
        return tensor

    def unpack(self, call: _Call, tensors: list[Tensor]) -> None:
        """Put the old values in the place of each one that may have been written."""
        self.first_steps.note_backward_pass()
        for position in self._slots if call.is_checkpointed else call.records:
            if position < len(tensors):
                tensor = tensors[position]
                if record := call.records.get(position) or self._second_runs.find(tensor):
                    tensors[position] = with_history_of(tensor, record.for_backward(tensor))

    def unpack_by_hooks(
        self, call: _Call, tensors: Sequence[Tensor], variables: Sequence[Any]
    ) -> None:
        """Compiled autograd takes the tensors from their ``SavedVariable``s."""
        for position, record in list(call.records.items()):
            slot = self._slots[position]
            if compiled_passes.replace(slot, record, tensors[position], variables[position]):
                call.replaced |= {position}
                del call.records[position]


def _extend(context_class: Any, graph: _Graph) -> None:
    """Extend the class of the ``ctx`` objects, which autograd has made for this one graph."""
    save, unpack = context_class.save_for_backward, context_class.saved_tensors.__get__
    clear, key = context_class.maybe_clear_saved_tensors, context_class._compiled_autograd_key
    keys = compiled_passes.Keys()

    def end_call(ctx: Any) -> None:
        if not _keeps_graph():
            ctx.exposing_call = _Call()

    @untraced
    def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
        ctx.exposing_call = _Call()
        graph.pack(ctx.exposing_call, packed := list(tensors))
        save(ctx, *packed)

    @untraced
    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        graph.unpack(ctx.exposing_call, tensors := list(unpack(ctx)))
        return tuple(tensors)

    @untraced
    def maybe_clear_saved_tensors(ctx: Any) -> None:
        clear(ctx)
        end_call(ctx)

    @untraced
    def compiled_autograd_key(ctx: Any) -> Any:
        """Compiled autograd asks for this in each pass, and calls neither of the two above."""
        graph.first_steps.note_backward_pass()
        if not ctx.exposing_call.has_hooks:  # `unpack` checks versions, which a hook would skip
            graph.unpack_by_hooks(ctx.exposing_call, unpack(ctx), ctx._raw_saved_tensors)
        replaced = ctx.exposing_call.replaced
        end_call(ctx)
        return keys.with_replaced(replaced, key(ctx))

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
