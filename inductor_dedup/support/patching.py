"""Finds torch's functions, wraps them and puts them back.

Every name of torch's that a stage needs is looked up while that stage is attached: in its
``attach``, or at the top of a module that it imports. A torch that lacks the name then costs only
that stage, and ``doctor`` sees it. Nothing is looked up for the first time during a compile, but
for the one module that ``hooks.time_phases`` must not import.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable
from typing import Any

from ..errors import UnsupportedTorchError
from . import imports

Stock = Callable[..., Any]
"""The function of torch's or Triton's that a hook stands in for."""

Wrapper = Callable[..., Any]
"""A hook: it is called with a ``Stock`` function, and then with that function's arguments."""


def find(path: str, *parameters: str) -> Any:
    """Look up ``"module:dotted.name"``, and check the names of its leading parameters."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorchError(f"{path} was not found ({error})") from error
    if parameters:
        present = inspect.signature(found).parameters.values()
        leading = tuple(p.name for p in present)[: len(parameters)]
        # Another library's wrapper may take *args and pass them on.
        if leading != parameters and not any(p.kind is p.VAR_POSITIONAL for p in present):
            raise UnsupportedTorchError(f"{path} takes {leading}, not {parameters}")
    return found


def find_function(path: str) -> Callable[..., Any]:
    """Look up a function now, and return what calls it as it is at the time of each call.

    Use this for a function that a stage, a test or another library may wrap later.
    """
    find(path)
    owner, name = _owner_and_name(path)
    return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _owner_and_name(path: str) -> tuple[Any, str]:
    module, _, dotted = path.partition(":")
    owner, _, name = dotted.rpartition(".")
    return find(f"{module}:{owner}"), name


def exists(path: str) -> bool:
    """Whether this torch has ``"module:dotted.name"``."""
    try:
        find(path)
    except UnsupportedTorchError:
        return False
    return True


class Patches(contextlib.ExitStack):
    """A group of changes to the process, which ``close()`` undoes, last first."""

    def wrap(self, path: str, hook: Wrapper, *parameters: str) -> None:
        """Send calls of the function at ``path`` to ``hook(original, *args, **kwargs)``."""
        original = find(path, *parameters)
        owner, name = _owner_and_name(path)
        stored = vars(owner).get(name)
        live = True

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if live else original(*args, **kwargs)

        installed = staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper

        @self.callback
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

    def wrap_untraced(self, path: str, hook: Wrapper, *parameters: str) -> None:
        """As ``wrap``, for a function that may run after a graph break, while Dynamo watches.

        It does not import Dynamo. The hook is hidden from it once the program has.
        """

        def call(*args: Any, **kwargs: Any) -> Any:
            return hook(*args, **kwargs)

        def hide() -> None:
            nonlocal hook
            hook = find("torch._dynamo:disable")(hook)
            skip_code = find("torch._dynamo.eval_frame:skip_code")
            skip_code(wrapper.__code__)
            skip_code(call.__code__)

        self.wrap(path, call, *parameters)
        wrapper = find(path)
        if imports.is_imported("torch._dynamo"):
            hide()
        else:
            self.callback(imports.after_import("torch._dynamo", hide))

    def set_variable(self, name: str, value: str) -> None:
        """Set an environment variable. It is put back unless the program has changed it since."""
        before = os.environ.get(name)
        os.environ[name] = value

        @self.callback
        def restore() -> None:
            if os.environ.get(name) == value:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})
