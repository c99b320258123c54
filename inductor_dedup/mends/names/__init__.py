"""The ``names`` stage: a kernel's definition binds every name to what eager Triton would see.

Stock copies a kernel's text into a module of its own, with those globals that it recognises. It
misses closure variables and the user's modules, confuses equal names from different modules, and
writes constants by their ``repr``. No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...fingerprint import source_of
from ...support.memo import Memo
from ...support.patching import Patches, find
from ...support.scoping import scoped
from . import stock_text
from .arguments import replace_hard_constants
from .module_text import Constants, module_text

if TYPE_CHECKING:
    from triton.runtime.jit import JITFunction


# The tokens of the call site that Inductor is defining, for when it asks for the kernel's text.
_constants: contextvars.ContextVar[Constants | None] = contextvars.ContextVar(
    "constants", default=None
)


class CompleteDefinitions:
    """Keeps stock's text for a kernel wherever that is right, and otherwise writes its own.

    Why the memo is safe: its key is the source's fingerprint, which is read afresh at each call and
    covers every value that the text binds. A kernel that has none is not looked up.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._catch_faults = context.fault_catcher("names")
        self._texts: Memo[str] = context.memo()
        self._virtual = find("torch._inductor.virtualized:V")
        self._imported = tuple(stock_text.imported())
        self._stock_escapes = stock_text.escapes_backslashes()

    def defining(self, arguments: dict[str, Any]) -> AbstractContextManager[None]:
        """Around the definition for one call site, whose ``arguments`` this may change."""
        constants: Constants = {}
        with self._catch_faults():
            constants = replace_hard_constants(arguments)
        return scoped(_constants, constants)

    def text(self, kernel: JITFunction, fused: str | None, stock: Callable[[], str]) -> str:
        """The kernel with all that it reaches. ``fused`` is its source with an epilogue."""
        if kernel.is_gluon():  # another language, which Inductor does not define
            return stock()
        constants = _constants.get() or {}
        key = None
        with self._catch_faults():
            if not (source := source_of(kernel)).unique_because:
                key = (source, fused, tuple((name, *each) for name, each in constants.items()))
            if key and (known := self._texts.get(key)) is not None:
                return known
        try:
            text = stock()
        except AttributeError:  # on a global of Triton's that has no name, such as a dtype
            text = ""
        with self._catch_faults():
            if constants or not stock_text.is_right(text, kernel, fused or kernel.src):
                text = module_text(kernel, fused or kernel.src, constants, self._imported)
                if not self._stock_escapes:
                    text = text.replace("\\", "\\\\")
            if key:
                self._texts.put(key, text)
        return text or stock()

    def usable_name(self, name: str) -> str:
        """A name for a definition that the wrapper's code can call it by."""
        # Inside the wrapper's class, Python would mangle a leading double underscore.
        hidden = re.match(r"__|partition_\d+$", name) or name in self._virtual.graph.graph_inputs
        return f"kernel_{name}" if hidden else name
