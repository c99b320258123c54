"""Lets Triton time a config whatever other threads launch, and whichever hooks its author gave.

An autotuner keeps one launch's arguments in ``nargs``, and its copies of ``restore_value`` in
``restore_copies``, for all threads. A second thread then ends a tuning with a ``TypeError``, or
has its own data restored into the first one's tensors. No release makes this needless.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from ...support.forking import Lock

_handing_over = Lock()  # held while an autotuner's `restore_copies` are one thread's


def resume(tuner: Autotuner, args: Sequence[Any]) -> None:
    """Give ``tuner`` this launch's arguments again, as the rest of ``run`` reads them from it."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))


def private_copy(tuner: Autotuner, args: Sequence[Any]) -> Autotuner:
    """An autotuner for Triton's ``_bench`` that no other launch can change."""
    private = copy.copy(tuner)
    resume(private, args)
    if tuner.restore_value:
        hooks = _RestoringHooks(tuner)
        private.pre_hook = hooks.before
        private.post_hook = hooks.after
    return private


def _missing(tuner: Autotuner, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """An empty tensor for each argument to reset or restore that is None, or left to default."""
    names = {*tuner.reset_to_zero, *tuner.restore_value} & {*tuner.arg_names}
    return {name: torch.empty(0, device="cpu") for name in names if arguments.get(name) is None}


@dataclass
class _RestoringHooks:
    """An autotuner's hooks around one trial run, with the copies kept here between the two."""

    tuner: Autotuner
    copies: dict[str, torch.Tensor] = field(default_factory=dict)

    def before(self, arguments: dict[str, Any]) -> None:
        tuner = self.tuner
        with _handing_over:
            tuner.pre_hook(arguments)
            self.copies = getattr(tuner, "restore_copies", {})
            tuner.restore_copies = {}
        # An author's `pre_hook` replaces the one that copies, but not the one that restores. Before
        # Triton 3.9 that raises, and from then on it restores nothing.
        if tuner.user_defined_pre_hook and not tuner.user_defined_post_hook and not self.copies:
            tensors = {**arguments, **_missing(tuner, arguments)}
            self.copies = {name: tensors[name].clone() for name in tuner.restore_value}

    def after(self, arguments: dict[str, Any], exception: Exception | None) -> None:
        tuner = self.tuner
        if not tuner.user_defined_post_hook:
            arguments = {**arguments, **_missing(tuner, arguments)}
        with _handing_over:
            tuner.restore_copies = self.copies
            tuner.post_hook(arguments, exception=exception)
        self.copies = {}


@dataclass(frozen=True)
class _WithEmptyTensors:
    """Triton's own ``pre_hook``, given something to zero or copy for each missing tensor."""

    tuner: Autotuner
    hook: Callable[..., None]

    def __call__(self, arguments: dict[str, Any], reset_only: bool = False) -> None:
        self.hook({**arguments, **_missing(self.tuner, arguments)}, reset_only=reset_only)


def allow_missing_tensors(tuner: Autotuner, arguments: Mapping[str, Any]) -> None:
    """Let ``reset_to_zero`` and ``restore_value`` name an optional tensor that is not there.

    Triton allows one that is passed as None from 3.8, and one that defaults to it in no release.
    """
    is_tritons = not (tuner.user_defined_pre_hook or isinstance(tuner.pre_hook, _WithEmptyTensors))
    if is_tritons and _missing(tuner, arguments):
        tuner.pre_hook = _WithEmptyTensors(tuner, tuner.pre_hook)
