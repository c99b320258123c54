"""What a winner was compiled with, kept beside its record so that ``warm`` can build it again.

A recipe holds types, constants and options as Python literals. It holds no source and no path.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .files import create_atomically, listing
from .reading import RecordError, parse_json, parse_literal, read_bytes
from .records import name_of
from .tree import Tree

FORMAT_VERSION = 1
SUFFIX = ".recipe"
MAX_BYTES = 1 << 18
MAX_LINE = 100_000
MAX_COUNT = 256  # of warps, stages or blocks. Triton takes -1 for billions, and never finishes
_COUNTS = ("num_warps", "num_stages", "num_ctas")
_LITERALS = ("signature", "constants", "dtypes", "attributes", "options")


@dataclass(frozen=True)
class Recipe:
    """One binary of one winner."""

    winner: str  # its label
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]  # by position among the parameters
    dtypes: dict[tuple[int, ...], str]  # the constants that are Triton dtypes
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]  # those that are not Triton's defaults
    lines: list[int]  # of the decorators in Inductor's text; none for an eager launch
    inductors_tools: bool  # whether Inductor had chosen the libdevice


def _stem(tree: Tree, key: dict[str, Any]) -> Path:
    """Shared by the records of all versions, and of both kinds of search."""
    name = name_of({k: v for k, v in key.items() if k != "search"}, {}).partition("-")[0]
    return tree.tunings / name[:2] / name


def keep(tree: Tree, key: dict[str, Any], binary_hash: str, make: Callable[[], Recipe]) -> None:
    """Write a recipe, unless it is there or could not be read back."""
    path = Path(f"{_stem(tree, key)}-{binary_hash[:8]}{SUFFIX}")
    if os.path.lexists(path):
        return
    recipe = make()
    texts = {name: repr(getattr(recipe, name)) for name in _LITERALS}
    content = json.dumps({"format": FORMAT_VERSION, **vars(recipe), **texts}, indent=1) + "\n"
    if len(content) > MAX_BYTES:
        return
    try:
        _parse(content.encode())
    except RecordError:  # one of its values is not a literal
        return
    create_atomically(path, content)


def _parse(content: bytes) -> Recipe:
    data = parse_json(content)
    if type(data) is not dict or data.pop("format", None) != FORMAT_VERSION:
        raise RecordError("its format is not one that this release reads")
    if set(data) != {field.name for field in fields(Recipe)}:
        raise RecordError("a field is missing or unknown")
    for name in _LITERALS:
        data[name] = parse_literal(data[name]) if type(data[name]) is str else None
        if type(data[name]) is not dict:
            raise RecordError(f"its {name!r} is not the text of a dict")
    recipe = Recipe(**data)
    _check(recipe)
    return recipe


def _check(recipe: Recipe) -> None:
    """Refuse the values that would not fail to build, but take without end."""
    lines = recipe.lines
    if type(lines) is not list or not all(_is_up_to(MAX_LINE, line) for line in lines):
        raise RecordError(f"its 'lines' are not numbers from 0 to {MAX_LINE:,}")
    for name in _COUNTS:
        if (count := recipe.options.get(name)) is not None and not _is_up_to(MAX_COUNT, count):
            raise RecordError(f"its {name} is not a number from 0 to {MAX_COUNT}")


def _is_up_to(most: int, value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= most


def paths_of(tree: Tree, key: dict[str, Any]) -> list[str]:
    """The recipes beside a record."""
    stem = _stem(tree, key)
    beside = (file for file in listing(stem.parent) if file.name.startswith(stem.name))
    return sorted(file.path for file in beside if file.name.endswith(SUFFIX))


def read(path: str) -> Recipe | None:
    """The recipe in a file, or None if there is no such file. Raises ``RecordError``."""
    content = read_bytes(path, MAX_BYTES)
    return None if content is None else _parse(content)
