"""The tuning store: one JSON file for each tuning key. Records are data, never code."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..values.configs import Fields, label
from .files import create_atomically, listing, touch, write_atomically
from .locks import wait_for_lock
from .reading import RecordError, parse_json, parse_literal, read_bytes, shortened
from .tree import Tree

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_WINNER = 1 << 15  # characters in its label
_MOST_PARSED = 1 << 16  # characters in all the labels that a winner is compared with on reading
_WRITE_SECONDS = 2  # a process that takes longer to replace a record has stalled
_SHAPE = {"key": dict, "versions": dict, "winner": dict, "times_ms": dict, "binaries": dict}


class NewerRecordError(RecordError):
    """A later release wrote it, so it is left alone."""


def _from_label(text: str) -> Fields:
    pairs = (item.partition("=") for item in re.split(r",\s*(?=\w+\s*=)", text))
    return tuple(sorted((name.strip(), value.strip()) for name, _, value in pairs))


def _value(text: str) -> Any:
    """What a person means by a value: 64, 64.0 and "64" are one, as are relu and 'relu'."""
    try:
        return parse_literal(text.strip())
    except RecordError:
        return {"true": True, "false": False, "null": None}.get(text.strip(), text.strip())


def config_meant(winner: Fields, configs: Sequence[Fields]) -> Fields:
    """The one config that a winner stands for, which may have been typed or cut down by hand.

    Raises:
        RecordError: it stands for none of them, or for several.
    """
    if winner in configs:
        return winner
    for meaning in (str, _value):  # 1 before 1.0 and True
        wanted = {name: meaning(text) for name, text in winner}
        matches = [config for config in configs if _has(dict(config), wanted, meaning)]
        if len(matches) == 1:
            return matches[0]
    found = f"fits {len(matches)} of the kernel's configs" if matches else "is none of its configs"
    choices = "; ".join(map(label, (matches or configs)[:3]))
    given = shortened(label(winner)) or "{}"
    raise RecordError(f"its winner, {given}, {found}; write one such as {choices}")


def _has(config: dict[str, str], wanted: dict[str, Any], meaning: Callable[[str], Any]) -> bool:
    return all(name in config and meaning(config[name]) == value for name, value in wanted.items())


def _hash(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def name_of(key: dict[str, Any], versions: dict[str, Any]) -> str:
    """The key's hash, then the versions', so that loose matching needs no index."""
    return f"{_hash(key)[:32]}-{_hash(versions)[:8]}"


def _plain(text: str) -> Any:
    """A number, a boolean or None as itself, for a person to edit; all else as its ``repr``."""
    try:
        value = parse_literal(text)
    except RecordError:
        return text
    finite = type(value) is float and math.isfinite(value)
    return value if finite or value is None or type(value) in (bool, int) else text


@dataclass(frozen=True)
class Record:
    """The outcome of one tuning."""

    key: dict[str, Any]  # its "kernel" is the kernel's name
    versions: dict[str, Any]
    winner: Fields
    times_ms: dict[str, float | None]  # by label; None for a config that could not run
    binaries: dict[str, str]  # by label: the folder in Triton's cache
    triton_cache: str  # where that cache was
    created: float

    @property
    def kernel(self) -> str:
        return str(self.key["kernel"])

    def to_dict(self) -> dict[str, Any]:
        winner = {name: _plain(value) for name, value in self.winner}
        return {"format": FORMAT_VERSION, **vars(self), "winner": winner}


def _is_time(value: Any) -> bool:
    return value is None or (
        type(value) in (int, float) and (0 <= value < 2**63 or value == math.inf)
    )


def from_dict(data: Any) -> Record:
    """The record that parsed JSON stands for. Raises ``RecordError`` if it is none."""
    if type(data) is not dict or type(data.get("format")) is not int or data["format"] < 1:
        raise RecordError("it has no format version")
    if data["format"] > FORMAT_VERSION:
        raise NewerRecordError(
            f"its format, {shortened(str(data['format']))}, is newer than this release reads"
        )
    if type(data.get("winner")) is str:  # a label, copied from the times
        data = {**data, "winner": dict(_from_label(data["winner"]))}
    for name, kind in {**_SHAPE, "triton_cache": str}.items():
        if type(data.get(name)) is not kind:
            raise RecordError(f"its {name!r} is missing or of the wrong type")
    valid = (
        type(data["key"].get("kernel")) is str
        and type(data.get("created")) in (int, float)
        and 0 <= data["created"] < 2**37
        and all(map(_is_time, data["times_ms"].values()))
        and set(map(type, data["binaries"].values())) <= {str}
    )
    if not valid:
        raise RecordError("one of its values is of the wrong type")
    winner = tuple(sorted((n, v if type(v) is str else repr(v)) for n, v in data["winner"].items()))
    if len(label(winner)) > MAX_WINNER:
        raise RecordError(f"its winner is longer than {MAX_WINNER:,} characters")
    # This only completes a hand-typed winner for display. `Store.winner` matches it again.
    if label(winner) not in data["times_ms"] and sum(map(len, data["times_ms"])) <= _MOST_PARSED:
        with contextlib.suppress(RecordError):  # the kernel may have configs that were not timed
            winner = config_meant(winner, list(map(_from_label, data["times_ms"])))
    return Record(
        data["key"],
        data["versions"],
        winner,
        data["times_ms"],
        data["binaries"],
        data["triton_cache"],
        data["created"],
    )


def read(path: str | Path) -> Record | None:
    """The record in a file, or None if there is no such file. Raises ``RecordError``."""
    content = read_bytes(path, MAX_BYTES)
    return None if content is None else from_dict(parse_json(content))


class Store:
    """The records of one tree. ``skipped(path, error)`` hears of each file that cannot be used."""

    def __init__(self, tree: Tree, skipped: Callable[[str, RecordError], None]) -> None:
        self.tree = tree
        self._skipped = skipped

    def path(self, key: dict[str, Any], versions: dict[str, Any]) -> Path:
        name = name_of(key, versions)
        return self.tree.tunings / name[:2] / f"{name}.json"

    def _usable(self, paths: Iterable[str]) -> Iterator[tuple[str, Record]]:
        for path in paths:
            try:
                if record := read(path):
                    yield path, record
            except RecordError as error:
                self._skipped(path, error)

    def all(self) -> list[tuple[str, Record]]:
        """Every record with its path, newest first."""
        files = (file for folder in listing(self.tree.tunings) for file in listing(folder.path))
        records = self._usable(file.path for file in files if file.name.endswith(".json"))
        return sorted(records, key=lambda item: (-item[1].created, item[0]))

    def winner(
        self, key: dict[str, Any], versions: dict[str, Any], among: list[Fields], *, loose: bool
    ) -> Fields | None:
        """The stored winner, if it is one of the kernel's present configs.

        With ``loose``, the newest record of other versions stands in for a missing one.
        """
        exact = self.path(key, versions)
        prefix = exact.name.partition("-")[0]
        paths = [str(exact)]
        if loose:
            paths = [file.path for file in listing(exact.parent) if file.name.startswith(prefix)]
        found = sorted(
            self._usable(paths), key=lambda item: (item[0] != str(exact), -item[1].created)
        )
        for path, record in found:
            try:
                if record.key != key:
                    raise RecordError("its key is not the one that its name stands for")
                winner = config_meant(record.winner, among)
            except RecordError as error:
                self._skipped(path, error)
            else:
                touch(path)
                return winner
        return None

    def offer(self, record: Record, keep_existing: Callable[[Record], bool]) -> Record:
        """Write ``record``, unless ``keep_existing(earlier)``. Returns the record to follow.

        A damaged record is replaced. A later release's, or a folder in its place, is left alone.
        """
        path = self.path(record.key, record.versions)
        text = json.dumps(record.to_dict(), indent=1) + "\n"
        self.tree.mend()
        if create_atomically(path, text):
            return record
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a file system without locks
                stack.enter_context(wait_for_lock(self.tree.builds, path.stem, _WRITE_SECONDS))
            try:
                if (first := read(path)) and first.key == record.key and keep_existing(first):
                    return first
            except NewerRecordError as error:
                self._skipped(str(path), error)
                return record
            except RecordError:
                if os.path.isdir(path) and not os.path.islink(path):  # which may hold anything
                    return record
            write_atomically(path, text)
        return record
