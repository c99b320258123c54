"""What a winner was compiled with, kept beside its record so that ``warm`` can build it again.

A recipe holds types, constants and options as Python literals. It holds no source and no path.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import create_atomically, listing
from .records import RecordError, name_of
from .tree import Tree

FORMAT_VERSION = 1
SUFFIX = ".recipe"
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
    """Write a recipe, unless it is there or one of its values is not a literal."""
    path = Path(f"{_stem(tree, key)}-{binary_hash[:8]}{SUFFIX}")
    if path.exists():
        return
    recipe = make()
    texts = {name: repr(getattr(recipe, name)) for name in _LITERALS}
    try:
        for text in texts.values():
            ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return
    data = {"format": FORMAT_VERSION, **vars(recipe), **texts}
    create_atomically(path, json.dumps(data, indent=1) + "\n")


def of_key(tree: Tree, key: dict[str, Any]) -> list[Recipe]:
    """The recipes beside a record. Raises ``RecordError`` if one cannot be read."""
    stem, recipes = _stem(tree, key), []
    for file in sorted(listing(stem.parent), key=lambda file: file.name):
        if file.name.startswith(stem.name) and file.name.endswith(SUFFIX):
            try:
                data = json.loads(Path(file.path).read_bytes())
                if data.pop("format") != FORMAT_VERSION:
                    raise ValueError("its format is not one that this release reads")
                recipes.append(Recipe(**data | {n: ast.literal_eval(data[n]) for n in _LITERALS}))
            except (OSError, ValueError, SyntaxError, KeyError, TypeError, AttributeError) as error:
                raise RecordError(f"{file.path} cannot be read: {error}") from error
    return recipes
