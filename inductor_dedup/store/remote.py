"""Tuning records in a remote cache, by which machines share their winners."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Protocol

from .reading import RecordError, check_size, parse_json
from .records import FORMAT_VERSION, MAX_BYTES, Record, from_dict, name_of

# Each format has names of its own, so no release meets, or overwrites, a later one's record.
NAMESPACE = f"inductor-dedup-tunings-{FORMAT_VERSION}"


class Cache(Protocol):
    def get(self, name: str) -> Any:
        """The stored bytes, of which ``MAX_BYTES + 1`` are enough, or the value that they hold."""

    def put(self, name: str, value: object, *, replace: bool) -> None: ...


class RemoteStore:
    """Like the store on disk, but it matches versions strictly and cannot be listed."""

    def __init__(self, cache: Cache, skipped: Callable[[str, RecordError], None]) -> None:
        self._cache = cache
        self._skipped = skipped

    def read(self, key: dict[str, Any], versions: dict[str, Any]) -> Record | None:
        name = name_of(key, versions)
        try:
            if (data := self._cache.get(name)) is None:
                return None
            content = data if isinstance(data, bytes) else json.dumps(data).encode()
            check_size(len(content), MAX_BYTES)
            record = from_dict(parse_json(content))
            if (record.key, record.versions) != (key, versions):
                raise RecordError("its key is not the one that its name stands for")
        except (RecordError, ValueError, RecursionError) as error:
            self._skipped(f"remote record {name}", RecordError(error))
            return None
        return record

    def offer(self, record: Record, keep_existing: Callable[[Record], bool]) -> Record:
        """Store ``record``, unless ``keep_existing(earlier)``. Returns the record that is kept."""
        name = name_of(record.key, record.versions)
        self._cache.put(name, record.to_dict(), replace=False)
        first = self.read(record.key, record.versions)
        if first and (first == record or keep_existing(first)):
            return first
        self._cache.put(name, record.to_dict(), replace=True)
        return record
