"""The arguments of ``install()`` and the environment variables behind them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import SettingsError

TRACE_STAGES = ("cdiv", "grids", "aot_key", "decompose")
STAGES = (*TRACE_STAGES, "analyse", "define", "tune", "compile")
TUNING_RULES = ("size", "key")

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise SettingsError(f"{name} must be one of {', '.join(_TRUE + _FALSE)}; got {value!r}")
    return word in _TRUE


def _tuning_rule(name: str, value: object) -> str:
    word = str(value).strip().lower()
    if word not in TUNING_RULES:
        raise SettingsError(f"{name} must be 'size' or 'key'; got {value!r}")
    return word


def _stage_names(name: str, value: object) -> frozenset[str]:
    given = value.replace(",", " ").split() if isinstance(value, str) else value
    names: set[str] = set()
    for item in given if isinstance(given, Iterable) else [given]:
        word = str(item).strip().lower()
        if word not in (*STAGES, "trace"):
            raise SettingsError(f"{name} takes names from trace, {', '.join(STAGES)}; got {item!r}")
        names.update(TRACE_STAGES if word == "trace" else [word])
    return frozenset(names)


_FIELDS: dict[str, tuple[str, Callable[[str, object], Any]]] = {
    "enabled": ("INDUCTOR_DEDUP", _boolean),
    "tuning": ("INDUCTOR_DEDUP_TUNING", _tuning_rule),
    "disable": ("INDUCTOR_DEDUP_DISABLE", _stage_names),
    "strict": ("INDUCTOR_DEDUP_STRICT", _boolean),
}


@dataclass(frozen=True)
class Settings:
    """How one installation behaves."""

    enabled: bool = True  # the starting value of the config flag
    tuning: str = "size"
    disable: frozenset[str] = frozenset()
    strict: bool = False

    @classmethod
    def resolve(cls, current: Settings | None, **arguments: object) -> Settings:
        """Take each field from its argument, else from ``current``, else from its variable."""
        values = {}
        for field, (variable, parse) in _FIELDS.items():
            if arguments.get(field) is not None:
                values[field] = parse(field, arguments[field])
            elif current is not None:
                values[field] = getattr(current, field)
            elif os.environ.get(variable, "").strip():
                values[field] = parse(variable, os.environ[variable])
        return cls(**values)
