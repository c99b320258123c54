"""Reads stored data that may be damaged, in little time and memory whatever is there."""

from __future__ import annotations

import ast
import errno
import itertools
import json
import os
import stat
from pathlib import Path
from typing import Any

MAX_DEPTH = 32  # of arrays and objects. What we write has 3 or 4 levels
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


class RecordError(Exception):
    """A file in the store cannot be used."""


def read_bytes(path: str | Path, most: int, *, retry: bool = True) -> bytes | None:
    """What a regular file of up to ``most`` bytes holds, or None if nothing is at ``path``."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe or a device may never return
            raise RecordError("it is not a regular file")
        with open(path, "rb", opener=_without_waiting) as file:
            size = os.fstat(file.fileno()).st_size
            check_size(size, most)
            return file.read(size)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise RecordError("it is a link to nothing") from None
        return None
    except OSError as error:
        if retry and error.errno == errno.ESTALE:  # replaced, on another machine
            return read_bytes(path, most, retry=False)
        raise RecordError(f"it cannot be read: {error.strerror}") from error


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def check_size(size: int, most: int) -> None:
    if size > most:
        raise RecordError(f"it is larger than {most:,} bytes")


def parse_json(content: bytes) -> Any:
    """The value in JSON text, which may have a byte-order mark or be UTF-16."""
    try:
        text = content.decode(json.detect_encoding(content))
        # Checked first: under a raised recursion limit, the parser would overflow the C stack.
        if _depth(text) > MAX_DEPTH:
            raise RecordError(f"it is nested more than {MAX_DEPTH} levels deep")
        return json.loads(text)
    except ValueError as error:
        raise RecordError(f"it is not JSON: {error}") from error


def _depth(text: str) -> int:
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(without_escapes.split('"')[::2])
    steps = filter(None, map(_STEPS.get, outside_strings))
    return max(itertools.accumulate(steps), default=0)


def parse_literal(text: str) -> Any:
    """The value of a Python literal. The caller limits its length: a byte takes up to 500 here."""
    try:
        return ast.literal_eval(text)
    # Python's parser gives the last two for deep nesting.
    except (
        ValueError,
        SyntaxError,
        TypeError,
        OverflowError,
        RecursionError,
        MemoryError,
    ) as error:
        raise RecordError(f"{shortened(text)} is not a Python literal") from error


def shortened(text: str, most: int = 200) -> str:
    """Stored text, at a length that suits a message."""
    return text if len(text) <= most else f"{text[:most]}..."
