"""Checks the text that stock writes for a kernel, by running it and looking at what it binds."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from typing import TYPE_CHECKING, Any

from triton.runtime.jit import JITCallable

from ...support.patching import find
from ...tracing.kernel_source import common_imports
from .module_text import UnwritableError, token_for
from .scopes import parse, reads_of

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


_ABSENT = object()


@functools.cache
def escapes_backslashes() -> bool:
    """Whether stock protects a kernel's text from the string literal that it is put into."""
    # Torch 2.13 does so in the middle of a method, where no name tells.
    return r'.replace("\\", "\\\\")' in inspect.getsource(find("torch._inductor.codegen.wrapper:"))


@functools.cache
def imported() -> dict[str, Any]:
    """What Inductor's imports at the top of each kernel's module bind."""
    scope: dict[str, Any] = {}
    exec(common_imports(), scope)
    del scope["__builtins__"]
    return scope


def _same(found: object, wanted: object) -> bool:
    if found is wanted:
        return True
    try:
        expected = token_for(wanted)
    except UnwritableError:
        return True  # we could do no better
    with contextlib.suppress(UnwritableError):
        return token_for(found) == expected
    return False


class _Module:
    """Stock's text as a module, in which each function is left as its syntax tree."""

    def __init__(self, text: str) -> None:
        if "\\" in text and not escapes_backslashes():
            text = ast.literal_eval("'''" + text.replace("'''", r"\'\'\'") + "'''")
        self.scope = dict(imported())
        self._checked: set[int] = set()
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.FunctionDef):
                for decorator in statement.decorator_list:
                    eval(ast.unparse(decorator), self.scope)
                statement.decorator_list = []
            # For a function, this evaluates its annotations and defaults.
            code = compile(ast.Module([statement], []), "<kernel>", "exec", dont_inherit=True)
            exec(code, self.scope)
            if isinstance(statement, ast.FunctionDef):
                self.scope[statement.name].tree = statement

    def holds(self, found: Any, function: JITCallable, text: str) -> bool:
        """Whether ``found`` is a copy of the jit function, and reads what that would."""
        definition = parse(text)
        if not hasattr(found, "tree") or ast.dump(found.tree) != ast.dump(definition):
            return False
        if id(function) in self._checked:
            return True
        self._checked.add(id(function))
        if not _same(found.__defaults__, function.fn.__defaults__):
            return False
        for name, value, _ in reads_of(function, definition):
            bound = self.scope.get(name, _ABSENT)
            if isinstance(value, JITCallable) and bound is not value:
                if not self.holds(bound, value, value.src):
                    return False
            elif not _same(bound, value):
                return False
        return True


def is_right(stock: str, kernel: JITFunction, text: str) -> bool:
    """Whether ``stock`` defines the kernel whose source is ``text`` as eager Triton sees it."""
    try:
        module = _Module(stock)
    except Exception:  # as loading it would
        return False
    return module.holds(module.scope.get(kernel.__name__), kernel, text)
