"""Reads and edits the module text that Inductor emits for one user kernel.

No edit adds or removes a line: Triton hashes the line on which a kernel starts.
"""

from __future__ import annotations

import ast
import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import UnsupportedTorchError
from .configs import Fields, from_texts

_TUNING = "dedup_tuning"  # the entry of inductor_meta that holds the tuning key
_EFFECTS = "dedup_effects"  # the one that says what a tuning writes
_EFFECTS_ENTRY = re.compile(rf"'{_EFFECTS}': (\('\w+', \[[\d, ]*\]\))")
_REMOTE = "autotune_remote_cache"
_WAS_REMOTE = "dedup_remote"
_TUNING_ENTRY = re.compile(rf"'{_TUNING}': '([\w=-]+)'")
_CONFIGS = re.compile(r"^(@triton_heuristics\.user_autotune\(\n +configs=)(.*),$", re.MULTILINE)
_META_END = re.compile(r"^( +inductor_meta=\{.*)\},$", re.MULTILINE)


def _name_entry(name: str) -> str:
    return f"'kernel_name': {name!r}"


def check(text: str, name: str) -> None:
    """Raise unless ``text`` has the places that the edits here rely on."""
    if _name_entry(name) not in text or not _CONFIGS.search(text) or not _META_END.search(text):
        raise UnsupportedTorchError(f"the text emitted for {name} has an unknown layout")


def renamed(text: str, name: str, new: str) -> str:
    """``text`` with ``new`` for the name that Inductor chose, in the places where it put it."""
    for place in (_name_entry(name), f"async_compile.triton({name!r}", f"\ndef {name}("):
        text = text.replace(place, place.replace(name, new), 1)
    return text


def _with_meta(text: str, **entries: object) -> str:
    """Later entries of a dict literal override earlier ones."""
    added = "".join(f", {name!r}: {value!r}" for name, value in entries.items())
    return _META_END.sub(lambda match: f"{match[1]}{added}}},", text, count=1)


def with_tuning(text: str, key: dict[str, Any]) -> str:
    """Write a tuning key into ``text``, encoded to pass through any number of string literals.

    Inductor files a winner under a hash of the text alone, so equal texts would share one
    across problem sizes. And a graph that comes from a cache has nothing else to tell us its key.
    """
    encoded = base64.urlsafe_b64encode(json.dumps(key, separators=(",", ":")).encode())
    return _with_meta(text, **{_TUNING: encoded.decode()})


def tuning_of(origin: str | Mapping[str, Any]) -> dict[str, Any] | None:
    """The tuning key in a kernel's source, or in its ``inductor_meta``."""
    if isinstance(origin, str):
        encoded = (match := _TUNING_ENTRY.search(origin)) and match[1]
    else:
        encoded = origin.get(_TUNING)
    return json.loads(base64.urlsafe_b64decode(encoded)) if encoded else None


def with_effects(text: str, text_digest: str, written: list[int]) -> str:
    """Note in ``text`` which of stock's texts it stands for, and where its written tensors go."""
    return _with_meta(text, **{_EFFECTS: (text_digest, written)})


def effects_of(origin: str | Mapping[str, Any]) -> tuple[str, list[int]]:
    """What ``with_effects`` noted, from a source or its ``inductor_meta``. Empty if nothing."""
    if isinstance(origin, str):
        effects = (match := _EFFECTS_ENTRY.search(origin)) and ast.literal_eval(match[1])
    else:
        effects = origin.get(_EFFECTS)
    return effects or ("", [])


def without_redis(source: str) -> str:
    """``source`` with Inductor's remote record of a winner out of reach."""
    return _with_meta(source, **{_REMOTE: False, _WAS_REMOTE: tunes_remotely(source)})


def without_best_config(source: str) -> str:
    """``source`` with both of Inductor's own records of a winner out of reach."""
    return _with_meta(without_redis(source), autotune_local_cache=False)


def tunes_remotely(origin: str | Mapping[str, Any]) -> bool:
    """Whether a kernel was defined under ``autotune_remote_cache``, by its source or its meta."""
    if isinstance(origin, str):
        return f"'{_REMOTE}': True" in origin
    return bool(origin.get(_REMOTE) or origin.get(_WAS_REMOTE))


def configs_of(source: str) -> dict[Fields, str] | None:
    """The text of each config by its identity, or None if ``source`` is not a user kernel's."""
    if not (match := _CONFIGS.search(source)):
        return None
    configs = {}
    for node in ast.parse(match[2], mode="eval").body.elts:  # type: ignore[attr-defined]
        pairs = zip(map(ast.literal_eval, node.keys), map(ast.unparse, node.values), strict=True)
        configs[from_texts(pairs)] = ast.unparse(node)
    return configs or {(): ""}


def with_config(source: str, config: str) -> str:
    """``source`` with only some of its configs. It builds the same binaries for them as before."""
    source = _CONFIGS.sub(lambda match: f"{match[1]}[{config}],", source, count=1)
    # From torch 2.13, a lone config that is too big would be run without pipelining.
    return _with_meta(source, dynamic_disable_pipelining=False)


def function_text(source: str) -> str:
    """The kernel and its helpers, without what Inductor put above them."""
    return source.partition("\n@triton.jit\n")[2].strip()


def from_call(text: str) -> tuple[str, str]:
    """The entry's name and the source in ``async_compile.triton(name, '''source''')``."""
    call = ast.parse(text.strip(), mode="eval").body
    assert isinstance(call, ast.Call)
    return ast.literal_eval(call.args[0]), ast.literal_eval(call.args[1])


def from_literal(text: str) -> str:
    """The source that ``text`` stands for between triple quotes."""
    return str(ast.literal_eval(f"'''{text}'''")) if "\\" in text else text
