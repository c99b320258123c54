"""Follows a watched tensor from a checkpoint's second run to the backward pass that reads it.

The checkpoint throws the calls of that run away, and hands their tensors to the calls of its first
run. So they are known only by their memory.
"""

from __future__ import annotations

import weakref
from collections import UserDict
from typing import Any

from torch import Tensor

from ...support.patching import exists, find
from .copied import Copied
from .copies import Place
from .watching import Watched

backward_pass = find("torch:_C._current_graph_task_id")  # -1 outside one
_after_backward_pass = find("torch.autograd:Variable._execution_engine.queue_callback")
_GROUP = "torch.utils.checkpoint:GraphExecGroup._get_current_group"  # from torch 2.10
_group_of_passes = find(_GROUP) if exists(_GROUP) else lambda: None

_Run = UserDict[object, Copied | Watched]


def keep_for_backward_pass(value: object) -> None:
    """Have the running pass own ``value`` until it ends, also if it fails."""
    _after_backward_pass(lambda: value)


def is_a_checkpoints(pack_hook: object) -> bool:
    return getattr(pack_hook, "__module__", None) == "torch.utils.checkpoint"


def _key(tensor: Tensor) -> object:
    return weakref.ref(tensor.untyped_storage()), Place.of(tensor)


class SecondRuns:
    """What one graph has saved in them. A run serves one backward pass, or one group of passes."""

    def __init__(self) -> None:
        self._by_pass: weakref.WeakValueDictionary[int, _Run] = weakref.WeakValueDictionary()
        self._by_group: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()

    def _current(self) -> _Run:
        if (group := _group_of_passes()) is not None:
            return self._by_group.setdefault(group, UserDict())
        if (run := self._by_pass.get(backward_pass())) is None:
            run = self._by_pass[backward_pass()] = UserDict()
            if backward_pass() >= 0:
                keep_for_backward_pass(run)
        return run

    def add(self, tensor: Tensor, saved: Copied | Watched) -> None:
        self._current()[_key(tensor)] = saved

    def find(self, tensor: Tensor) -> Copied | Watched | None:
        return self._current().get(_key(tensor))
