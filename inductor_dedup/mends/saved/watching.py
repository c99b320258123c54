"""Watches a graph's exposed tensors from its forward pass to its backward pass.

Nothing is copied until something is about to write one. No tensor is kept alive meanwhile.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.skipping import untraced, wrap_in_every_step
from .marks import exposed_positions

_backward_pass = find("torch:_C._current_graph_task_id")  # -1 outside one
_keeps_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph")
_after_backward_pass = find("torch.autograd:Variable._execution_engine.queue_callback")
_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")


class _Saved:
    """One exposed tensor, of one call of a graph."""

    __slots__ = ("__weakref__", "_address", "_copies", "_layout", "_others", "_stream")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._address = storage.data_ptr()
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size()
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] | None = None
        self._others = watched.setdefault(weakref.ref(storage), weakref.WeakSet())
        self._others.add(self)

    def copy_from(self, storage: UntypedStorage) -> None:
        start, sizes, strides, width = self._layout
        if storage.data_ptr() != self._address or 0 in sizes:
            return
        last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        copy = storage[start * width : (last + 1) * width].clone()
        # Under a checkpoint the storage may die first, and then nothing can ask for the copy.
        self._copies = weakref.WeakKeyDictionary({storage: copy})
        self._stream = torch.cuda.current_stream(copy.device) if copy.is_cuda else None

    def as_it_was(self, tensor: Tensor) -> Tensor:
        """What to read in the place of ``tensor``, which autograd has handed back."""
        if not self._copies or (copy := self._copies.get(tensor.untyped_storage())) is None:
            return tensor
        old = tensor.new_empty(0).set_(copy, 0, tensor.shape, tensor.stride())
        if self._stream and self._stream != (stream := torch.cuda.current_stream(copy.device)):
            stream.wait_stream(self._stream)
            old.record_stream(stream)
        return old.requires_grad_(tensor.requires_grad)  # by which torch refuses a double backward


watched: weakref.WeakValueDictionary[weakref.ref[UntypedStorage], weakref.WeakSet[_Saved]]
watched = weakref.WeakValueDictionary()
"""By storage, the tensors that still have their values, and whose backward pass is yet to run."""


def is_watched(tensor: Tensor) -> bool:
    return weakref.ref(tensor.untyped_storage()) in watched


def before_write(tensor: Tensor) -> None:
    """Copy what is watched in the storage of ``tensor``. A kernel may write any of that storage."""
    storage = tensor.untyped_storage()
    for saved in list(watched.pop(weakref.ref(storage), ())):
        saved.copy_from(storage)


class _Repeats:
    """What a graph has saved when a checkpoint ran it again, during a backward pass.

    The checkpoint throws that call away, and hands its tensors to the first call.
    """

    def __init__(self) -> None:
        self._by_pass: dict[int, dict[object, list[_Saved]]] = {}

    def keep(self, position: int, tensor: Tensor, saved: _Saved) -> None:
        if (number := _backward_pass()) not in self._by_pass:
            self._by_pass[number] = defaultdict(list)
            _after_backward_pass(lambda: self._by_pass.pop(number, None))
        self._by_pass[number][position, weakref.ref(tensor.untyped_storage())].append(saved)

    def take(self, position: int, tensor: Tensor) -> _Saved | None:
        """The latest, because autograd goes through the calls from last to first."""
        if not (kept := self._by_pass.get(_backward_pass())):
            return None
        waiting = kept.get((position, weakref.ref(tensor.untyped_storage())))
        return waiting.pop() if waiting else None


def _watch_calls(context_class: Any, positions: tuple[int, ...]) -> None:
    """Extend the class of the ``ctx`` objects, which autograd has made for this one graph."""
    save, unpack = context_class.save_for_backward, context_class.saved_tensors.__get__
    repeats = _Repeats()

    @untraced
    def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
        save(ctx, *tensors)
        ctx.watched = {i: _Saved(tensors[i]) for i in positions if i < len(tensors)}
        if _backward_pass() >= 0 and _saved_tensor_hooks(True):
            for i, saved in ctx.watched.items():
                repeats.keep(i, tensors[i], saved)

    @untraced
    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        tensors = list(unpack(ctx))
        for i, own in ctx.watched.items():
            tensors[i] = (repeats.take(i, tensors[i]) or own).as_it_was(tensors[i])
        if not _keeps_graph():
            ctx.watched = {}
        return tuple(tensors)

    context_class.save_for_backward = save_for_backward
    context_class.saved_tensors = property(saved_tensors)


def watch_marked_tensors(context: Context, patches: Patches) -> None:
    """Act when AOTAutograd has made a graph's ``autograd.Function``, also from a cache."""

    def make_wrapper(original: Stock, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("trace_joint"):
            with context.faults.catching("saved"):
                function = run.__self__  # type: ignore[attr-defined]
                inner = getattr(function.maybe_subclass_metadata, "fw_metadata", function.metadata)
                if positions := exposed_positions(inner):
                    _watch_calls(function._backward_cls, positions)
        return original(run, *args, **kwargs)

    def resize(original: Stock, storage: UntypedStorage, /, *args: Any) -> Any:
        """FSDP frees a storage, and fills it again. The backward pass is to read that."""
        watched.pop(weakref.ref(storage), None)
        return original(storage, *args)

    module = "torch._functorch._aot_autograd.runtime_wrappers"
    patches.wrap(f"{module}:_create_runtime_wrapper", make_wrapper, "compiled_fn")
    wrap_in_every_step(patches, "torch:UntypedStorage.resize_", resize)
