"""Watches a graph's exposed tensors from its forward pass to its backward pass.

Nothing is copied until something is about to write one. No tensor is kept alive meanwhile.
"""

from __future__ import annotations

import weakref
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.skipping import untraced, wrap_in_every_step
from .copies import Copy, Place
from .marks import exposed_positions

_Fake = find("torch._subclasses:FakeTensor")
_backward_pass = find("torch:_C._current_graph_task_id")  # -1 outside one
_keeps_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph")
_after_backward_pass = find("torch.autograd:Variable._execution_engine.queue_callback")
_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
# That of the installation which is in force. A graph may be older.
_see_writes: list[Callable[[], None]] = []


class _Saved:
    """One exposed tensor, of one call of a graph."""

    __slots__ = ("__weakref__", "_others", "copy", "place")

    def __init__(self, tensor: Tensor) -> None:
        self.place = Place.of(tensor)
        self.copy: Copy | None = None
        self._others = watched.setdefault(weakref.ref(tensor.untyped_storage()), weakref.WeakSet())
        self._others.add(self)


watched: weakref.WeakValueDictionary[weakref.ref[UntypedStorage], weakref.WeakSet[_Saved]]
watched = weakref.WeakValueDictionary()
"""By storage, the tensors that still have their values, and whose backward pass is yet to run."""


def is_watched(tensor: Tensor) -> bool:
    return weakref.ref(tensor.untyped_storage()) in watched


def before_write(tensor: Tensor) -> None:
    """Copy what is watched in the storage of ``tensor``. A kernel may write any of that storage."""
    storage = tensor.untyped_storage()
    for saved in list(watched.pop(weakref.ref(storage), ())):
        if saved.place.address == storage.data_ptr():  # or a graph has freed that memory
            saved.copy = Copy(storage, saved.place)


def _is_checkpointed() -> bool:
    hooks = _saved_tensor_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


class _Repeats:
    """What a graph has saved when a checkpoint ran it again, during a backward pass.

    The checkpoint throws that call away, and hands its tensors to the first call. So they are
    known only by their memory, and are watched until the pass ends.
    """

    def __init__(self) -> None:
        self._by_pass: weakref.WeakValueDictionary[int, UserDict[object, _Saved]]
        self._by_pass = weakref.WeakValueDictionary()

    def watch(self, tensor: Tensor) -> Tensor:
        """What to save. That is a copy if an earlier call has saved other values in this place."""
        if (kept := self._by_pass.get(_backward_pass())) is None:
            kept = self._by_pass[_backward_pass()] = UserDict()
            _after_backward_pass(kept.clear)  # so the pass owns it, also one that fails
        storage, place = tensor.untyped_storage(), Place.of(tensor)
        earlier = kept.setdefault((weakref.ref(storage), place), _Saved(tensor))
        return Copy(storage, place).instead_of(tensor) if earlier.copy else tensor

    def find(self, tensor: Tensor) -> _Saved | None:
        kept = self._by_pass.get(_backward_pass())
        return kept.get((weakref.ref(tensor.untyped_storage()), Place.of(tensor))) if kept else None


def _watch_calls(context_class: Any, positions: tuple[int, ...]) -> None:
    """Extend the class of the ``ctx`` objects, which autograd has made for this one graph."""
    save, unpack = context_class.save_for_backward, context_class.saved_tensors.__get__
    clear = context_class.maybe_clear_saved_tensors
    repeats = _Repeats()

    @untraced
    def save_for_backward(ctx: Any, *tensors: Tensor) -> None:
        for start in _see_writes:
            start()
        # Dynamo runs the parts of a graph that it has split for DDP on fake tensors.
        real = [i for i in positions if i < len(tensors) and not isinstance(tensors[i], _Fake)]
        ctx.watched = {i: _Saved(tensors[i]) for i in real}
        ctx.is_checkpointed = _is_checkpointed()
        if ctx.is_checkpointed and _backward_pass() >= 0:
            tensors = tuple(repeats.watch(t) if i in real else t for i, t in enumerate(tensors))
        save(ctx, *tensors)

    @untraced
    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        tensors = list(unpack(ctx))
        for i, own in ctx.watched.items():
            if copy := ((ctx.is_checkpointed and repeats.find(tensors[i])) or own).copy:
                tensors[i] = copy.instead_of(tensors[i])
        return tuple(tensors)

    @untraced
    def maybe_clear_saved_tensors(ctx: Any) -> None:
        clear(ctx)
        if not _keeps_graph():
            ctx.watched = {}

    context_class.save_for_backward = save_for_backward
    context_class.saved_tensors = property(saved_tensors)
    context_class.maybe_clear_saved_tensors = maybe_clear_saved_tensors


def watch_marked_tensors(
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
