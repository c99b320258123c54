"""Where the tune stage keeps winners: in memory, in the store on disk and in Redis."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any, Literal

from ..fingerprint import Fields
from ..memo import Memo
from ..seams import config, runtime
from ..seams.remote import RemoteCache
from ..store.records import Record, RecordError, Store, config_meant, label, read
from ..store.remote import NAMESPACE, RemoteStore
from ..store.tree import Tree
from .context import Context

Key = dict[str, Any]


def full_key(key: Key | None) -> Key | None:
    """The key in a kernel's text, with what is known only where it runs. None is never shared."""
    tag = config.cache_scope()
    if key is None or tag is None:
        return None
    return {**key, "runtime": runtime.gpu_runtime(), "tag": tag}


class Winners:
    """The first winner recorded for a key is the one that every process adopts.

    Why it is safe: a winner is used only if it is one of the kernel's own configs, any of which
    stock might have picked, and only if it loads.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._guard = context, context.guard("store")
        self._mode, self._since = context.settings.records, time.time()
        self._known: Memo[Fields] = context.memo()
        self._remote: Memo[RemoteStore | Literal[False]] = context.memo()

    @property
    def store(self) -> Store:
        """Looked up at each use, because hosts move Inductor's cache while running."""
        tree = Tree.in_use(self._context.settings.cache_dir)
        return Store(tree, self._context.faults.skipped_file)

    @property
    def redis_has_failed(self) -> bool:
        return self._remote.get(()) is False

    def _ask_remote(self, ask: Callable[[RemoteStore], Record | None]) -> Record | None:
        """After one failure, which may have taken seconds, the remote cache is left alone."""
        with self._context.guard("remote")():
            try:
                if (store := self._remote.get(())) is None:
                    store = RemoteStore(RemoteCache(NAMESPACE), self._context.faults.skipped_file)
                    self._remote.put((), store)
                return ask(store) if store else None
            except Exception:
                self._remote.put((), False)
                raise
        return None

    def recall(self, key: Key, among: list[Fields], *, remote: bool) -> Fields | None:
        """The known winner, if it is one of these configs."""
        winner = self._known.get(json.dumps(key))
        if winner is None and self._mode in ("use", "pin"):
            loose = self._context.settings.matching == "loose"
            winner = self.store.winner(key, runtime.versions(), among, loose=loose)
            if winner is None and remote:
                winner = self._fetch(key, among)
        return winner if winner in among else None

    def _fetch(self, key: Key, among: list[Fields]) -> Fields | None:
        record = self._ask_remote(lambda store: store.read(key, runtime.versions()))
        if record is None or (winner := self._winner_of(record, among)) is None:
            return None
        if self._mode == "pin":  # which writes nothing
            return self.remember(key, winner)
        return self.offer(record, among, remote=False)

    def _winner_of(self, record: Record, among: list[Fields]) -> Fields | None:
        try:
            return config_meant(record.winner, among)
        except RecordError as error:
            path = self.store.path(record.key, record.versions)
            name = str(path) if path.exists() else f"remote record {path.stem}"
            self._context.faults.skipped_file(name, error)
            return None

    def report_misfit(self, key: Key | None, why: str) -> None:
        """Warn of a winner that cannot be loaded, unless it won with other constexprs."""
        if key is None or not (record := read(path := self.store.path(key, runtime.versions()))):
            return
        if key["rule"] == "size" or record.times_ms.get(label(record.winner)) is None:
            self._context.faults.skipped_file(str(path), RecordError(why))

    def remember(self, key: Key, winner: Fields) -> Fields:
        """Keep ``winner`` for this process, unless it has one."""
        if self._known.get(json.dumps(key)) is None:
            self._known.put(json.dumps(key), winner)
        return winner

    def offer(self, record: Record, among: list[Fields], *, remote: bool) -> Fields:
        """Record an outcome. Returns the winner to use: another's, if theirs came first."""

        def stands(first: Record) -> bool:
            # A refresh replaces every record but those that other ranks have just refreshed.
            return self._mode == "use" or (runtime.is_rank() and first.created > self._since)

        kept = record
        if self._mode != "skip":
            if remote:
                kept = self._ask_remote(lambda store: store.offer(record, stands)) or record
            with self._guard():
                kept = self.store.offer(kept, stands)
        return self.remember(record.key, self._winner_of(kept, among) or record.winner)
