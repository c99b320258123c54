"""Reads and edits the module text that Inductor emits for one user kernel.

No edit adds or removes a line: Triton hashes the line on which a kernel starts.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from ..errors import UnsupportedTorchError

TUNING_FIELD = "dedup_tuning"
"""The entry of ``inductor_meta`` that holds the digest of a kernel's tuning key."""

_CONFIGS = re.compile(r"^(@triton_heuristics\.user_autotune\(\n +configs=).*,$", re.MULTILINE)


def _name_entry(name: str) -> str:
    return f"'kernel_name': {name!r}"


def check(text: str, name: str) -> None:
    """Raise unless ``text`` has the places that the edits here rely on."""
    if _name_entry(name) not in text or not _CONFIGS.search(text):
        raise UnsupportedTorchError(f"the text emitted for {name} has an unknown layout")


def without_name(text: str, name: str) -> str:
    """``text`` with the name that Inductor chose blanked, in the places where it put it."""
    for place in (_name_entry(name), f"async_compile.triton({name!r}", f"\ndef {name}("):
        text = text.replace(place, place.replace(name, ""), 1)
    return text


def with_tuning(text: str, name: str, tuning: str) -> str:
    """Write a tuning key's digest into ``text``.

    Inductor files a winner under a hash of the text alone, so equal texts would share one
    across problem sizes. The digest also tells the running kernel which key is its own.
    """
    return text.replace(_name_entry(name), f"{_name_entry(name)}, {TUNING_FIELD!r}: {tuning!r}", 1)


def with_config(source: str, config: dict[str, Any]) -> str:
    """``source`` with a single config. It builds the same binary as the whole would for it."""
    return _CONFIGS.sub(lambda match: f"{match[1]}{[config]!r},", source, count=1)


def from_call(text: str) -> tuple[str, str]:
    """The entry's name and the source in ``async_compile.triton(name, '''source''')``."""
    call = ast.parse(text.strip(), mode="eval").body
    assert isinstance(call, ast.Call)
    return ast.literal_eval(call.args[0]), ast.literal_eval(call.args[1])


def from_literal(text: str) -> str:
    """The source that ``text`` stands for between triple quotes."""
    return str(ast.literal_eval(f"'''{text}'''")) if "\\" in text else text
