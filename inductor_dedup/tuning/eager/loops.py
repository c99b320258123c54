"""Reads the loop in which Triton times a launch's configs.

``Autotuner.run`` defines that loop as a closure, and passes its variables to nothing that could be
wrapped. Wrapping ``run`` itself would cost every warm launch. So this file alone reads the
closure, and ``check_names`` fails on a Triton that has renamed any part of it.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from triton.runtime import autotuner
from triton.runtime.autotuner import Autotuner, Config

from ...errors import UnsupportedTorchError

_FUNCTION = "benchmark"
_VARIABLES = ("self", "args", "kwargs", "pruned_configs", "key")  # in the order of `Loop`'s fields
_NOTES = "inductor_dedup notes"  # no variable can have this name


@dataclass(frozen=True)
class Loop:
    """One launch that has no winner in memory."""

    autotuner: Autotuner
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with the grid
    configs: list[Config]  # those left after pruning
    key: Hashable  # under which the autotuner keeps its winner

    @property
    def arguments(self) -> dict[str, Any]:
        """The launch's arguments, by name."""
        return {**dict(zip(self.autotuner.arg_names, self.args, strict=False)), **self.kwargs}

    @property
    def has_tritons_bench(self) -> bool:
        """Whether configs are timed by Triton, and not by a subclass in its own way."""
        return getattr(self.autotuner._bench, "__func__", None) is Autotuner._bench


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_within(constant)


def check_names() -> None:
    """Raise unless Triton has the closure and its variables.

    This reads the module's own code, because a library may have replaced ``Autotuner.run``.
    """
    module = autotuner.__loader__.get_code(autotuner.__name__)
    for code in _code_within(module):
        if code.co_name == _FUNCTION and set(_VARIABLES) <= set(code.co_freevars):
            return
    raise UnsupportedTorchError(
        f"{autotuner.__name__} has no closure named {_FUNCTION} over {', '.join(_VARIABLES)}"
    )


def _is_the_loop(code: CodeType, module_globals: Mapping[str, Any]) -> bool:
    return module_globals is vars(autotuner) and code.co_name == _FUNCTION


def of_function(function: Callable[[], None]) -> Loop | None:
    """The loop that ``function`` would run, or None if it is not Triton's."""
    if not inspect.isfunction(function):
        return None
    if not _is_the_loop(function.__code__, function.__globals__):
        return None
    variables = inspect.getclosurevars(function).nonlocals
    return Loop(*(variables[name] for name in _VARIABLES))


def running(tuner: Autotuner) -> tuple[Loop, dict[str, Any]] | None:
    """The loop over this autotuner's configs that has called us, if one has.

    With it comes a dict for notes, which is kept in the loop's frame and so ends with it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if _is_the_loop(frame.f_code, frame.f_globals):
            variables = frame.f_locals
            loop = Loop(*(variables[name] for name in _VARIABLES))
            return (loop, variables.setdefault(_NOTES, {})) if loop.autotuner is tuner else None
    return None
