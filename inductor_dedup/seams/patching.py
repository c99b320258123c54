"""Finds torch's functions, wraps them and puts them back."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..errors import UnsupportedTorchError

Guard = Callable[[], AbstractContextManager[None]]
"""Makes a context that reports and swallows a fault of ours, so that stock can carry on."""


def find(path: str, *parameters: str) -> Any:
    """Look up ``"module:dotted.name"``, and check the names of its leading parameters."""
    module, _, name = path.partition(":")
    try:
        found: Any = functools.reduce(
            getattr, filter(None, name.split(".")), importlib.import_module(module)
        )
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorchError(f"{path} was not found ({error})") from error
    if parameters:
        present = inspect.signature(found).parameters.values()
        leading = tuple(p.name for p in present)[: len(parameters)]
        # Another library's wrapper may take *args and pass them on.
        if leading != parameters and not any(p.kind is p.VAR_POSITIONAL for p in present):
            raise UnsupportedTorchError(f"{path} takes {leading}, not {parameters}")
    return found


def exists(path: str) -> bool:
    """Whether this torch has ``"module:dotted.name"``."""
    try:
        find(path)
    except UnsupportedTorchError:
        return False
    return True


class Patches:
    """A group of changes to torch that are undone together, last first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def wrap(self, path: str, hook: Callable[..., Any], *parameters: str) -> None:
        """Send calls of the function at ``path`` to ``hook(original, *args, **kwargs)``."""
        original = find(path, *parameters)
        module, _, dotted = path.partition(":")
        owner_name, _, name = dotted.rpartition(".")
        owner = find(f"{module}:{owner_name}")
        stored = vars(owner).get(name)
        live = True

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if live else original(*args, **kwargs)

        installed = staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper

        def restore() -> None:
            nonlocal live
            live = False
            if vars(owner).get(name) is not installed:
                return  # another library has wrapped ours, which now only passes calls on
            if stored is None:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)

        setattr(owner, name, installed)
        self.on_undo(restore)
