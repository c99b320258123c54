"""The arguments of ``install()`` and the environment variables behind them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import SettingsError
from .stages import STAGES, TRACE_STAGES
from .values.record_modes import RECORD_MODES, RecordMode

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def _boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise SettingsError(f"{name} must be one of {', '.join(_TRUE + _FALSE)}; got {value!r}")
    return word in _TRUE


def _one_of(*choices: str) -> Callable[[str, object], str]:
    def parse(name: str, value: object) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise SettingsError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        return word

    return parse


def _seconds(name: str, value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(str(value))) < math.inf:
            return seconds
    raise SettingsError(f"{name} must be a number of seconds, 0 or more; got {value!r}")


def _workers(name: str, value: object) -> int | str:
    if (word := str(value).strip().lower()) == "auto":
        return word
    with contextlib.suppress(ValueError):
        if (count := float(word)).is_integer() and count >= 0:
            return int(count)
    raise SettingsError(f"{name} must be a whole number, 0 or more, or auto; got {value!r}")


def _folder(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else ""
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise SettingsError(f"{name} must be a path; got {value!r}")
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if any(os.path.isfile(part) for part in (path, *path.parents)):
        raise SettingsError(f"{name} must be a folder, but there is a file in the way of {path}")
    return path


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
    "tuning": ("INDUCTOR_DEDUP_TUNING", _one_of("size", "key")),
    "cache_dir": ("INDUCTOR_DEDUP_CACHE_DIR", _folder),
    "records": ("INDUCTOR_DEDUP_RECORDS", _one_of(*RECORD_MODES)),
    "search": ("INDUCTOR_DEDUP_SEARCH", _one_of("full", "quick", "background", "first")),
    "layers": ("INDUCTOR_DEDUP_LAYERS", _one_of("kernels", "all")),
    "traces": ("INDUCTOR_DEDUP_TRACES", _one_of("fresh", "reuse", "verify")),
    "workers": ("INDUCTOR_DEDUP_WORKERS", _workers),
    "matching": ("INDUCTOR_DEDUP_MATCHING", _one_of("strict", "loose")),
    "stall_seconds": ("INDUCTOR_DEDUP_STALL_SECONDS", _seconds),
    "progress": ("INDUCTOR_DEDUP_PROGRESS", _boolean),
    "disable": ("INDUCTOR_DEDUP_DISABLE", _stage_names),
    "strict": ("INDUCTOR_DEDUP_STRICT", _boolean),
}


def _from_environment(field: str) -> Any:
    variable, parse = _FIELDS[field]
    return parse(variable, os.environ[variable]) if os.environ.get(variable, "").strip() else None


def switched_on() -> bool:
    """Whether the user has left the plug-in on. ``INDUCTOR_DEDUP=0`` turns it off."""
    return _from_environment("enabled") is not False


@dataclass(frozen=True)
class Settings:
    """How one installation behaves."""

    enabled: bool = True  # the starting value of the config flag
    tuning: str = "size"
    disable: frozenset[str] = frozenset()
    strict: bool = False
    cache_dir: Path | None = None
    records: str = "use"
    matching: str = "strict"
    stall_seconds: float = 60.0
    search: str = "full"
    workers: int | str = "auto"
    progress: bool = True
    layers: str = "kernels"
    traces: str = "fresh"

    def __post_init__(self) -> None:
        if self.records != "use" and (off := self.disable & {"define", "tune"}):
            raise SettingsError(f"records={self.records!r} needs the disabled {min(off)} stage")
        if self.search == "first" and self.records == "refresh":
            raise SettingsError("search='first' never tunes, so it cannot refresh records")

    @property
    def record_mode(self) -> RecordMode:
        """What ``records`` means. A search that never tunes has nothing to write."""
        mode = RECORD_MODES[self.records]
        return replace(mode, writes=False, tells_stock=False) if self.search == "first" else mode

    @classmethod
    def resolve(cls, current: Settings | None, **arguments: object) -> Settings:
        """Take each field from its argument, else from ``current``, else from its variable."""
        values = {}
        for field, (_, parse) in _FIELDS.items():
            if arguments.get(field) is not None:
                values[field] = parse(field, arguments[field])
            elif current is not None:
                values[field] = getattr(current, field)
            elif (value := _from_environment(field)) is not None:
                values[field] = value
        return cls(**values)
