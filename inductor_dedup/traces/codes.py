"""Names for code objects that hold in any process, the *resume functions* included.

Dynamo writes one for what is left of a frame after a graph break. Its bytes may hold counters, and
Dynamo keeps notes on it. So it is named by the arguments that made it, and made again from them.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import string
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ..context import Context
from ..support.memo import Memo
from ..support.origins import is_users
from ..support.patching import Patches, Stock, find, find_function
from .reasons import CannotKeepError

_LOOKUP = "torch._dynamo.resume_execution:ContinueExecutionCache.lookup"
_RESUME_PREFIX = find("torch._dynamo.resume_execution:TORCH_DYNAMO_RESUME_IN_PREFIX")
_rewritten = find("torch._dynamo.convert_frame:output_codes")
COMPREHENSION = "__comprehension"  # Dynamo writes one that has a graph break, from Python 3.12
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
make_resume_function = find_function(_LOOKUP)


def hashed(value: object) -> str:
    """A hash of a value whose repr is the same in every process."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def nested_in(
    code: CodeType, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], CodeType]]:
    """This code, and that of each function defined in it, with the way through ``co_consts``."""
    yield path, code
    for index, constant in enumerate(code.co_consts):
        if isinstance(constant, CodeType):
            yield from nested_in(constant, (*path, index))


class _Known(NamedTuple):
    code: CodeType  # which keeps the id its own
    facts: Any


class File(NamedTuple):
    text: str
    digest: str


class Codes:
    """Code never changes, so its name is kept. A lost resume function is only not stored."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._names: Memo[_Known] = context.memo()
        self._resumes: Memo[_Known] = context.memo()
        self._files: Memo[File] = context.memo()
        patches.wrap(_LOOKUP, self._made, "code", "lineno")

    def _made(self, original: Stock, /, *arguments: Any) -> Any:
        code = original(*arguments)
        if self._resumes.get(id(code)) is None:  # one from a resume function is made in two steps
            self._resumes.put(id(code), _Known(code, arguments))
        return code

    def arguments_of(self, code: CodeType) -> tuple[Any, ...] | None:
        """What made a resume function. The first is the code that it resumes."""
        known = self._resumes.get(id(code))
        is_dynamos_output = code in _rewritten  # which has the name of what it rewrites
        if known is None and code.co_name.startswith(_RESUME_PREFIX) and not is_dynamos_output:
            raise CannotKeepError("it resumes a frame that was traced without the plug-in")
        return known.facts if known else None

    def file_of(self, module: str) -> File:
        """A user's module, as first read. The code that was loaded from it is named besides."""
        path: Any = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        if (file := self._files.get(path)) is None:
            text = ""
            with contextlib.suppress(OSError, TypeError):  # as in a notebook
                text = Path(path).read_text("latin-1").rstrip() if is_users(module) else ""
            self._files.put(path, file := File(text, hashed(text)))
        return file

    def name_of(self, code: CodeType) -> str:
        """It covers what the code does, and not its file or its lines."""
        if (known := self._names.get(id(code))) is None:
            self._names.put(id(code), known := _Known(code, hashed(self._facts(code))))
        return str(known.facts)

    def _facts(self, code: CodeType) -> object:
        if arguments := self.arguments_of(code):
            return self.name_of(arguments[0]), without_addresses(repr(arguments[1:]))
        is_numbered = code.co_name.startswith(COMPREHENSION)
        name = code.co_name.rstrip(string.digits) if is_numbered else code.co_name
        return (
            (name, code.co_flags, code.co_code, getattr(code, "co_exceptiontable", None)),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            [self.name_constant(each) for each in code.co_consts],
        )

    def name_constant(self, constant: object) -> object:
        if isinstance(constant, CodeType):
            return self.name_of(constant)
        if isinstance(constant, (dict, list)):  # a live object, which only Dynamo's bytecode has
            return type(constant).__name__
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
