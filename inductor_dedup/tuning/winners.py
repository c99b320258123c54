"""Finds and records winners: in memory, in the store on disk and in Redis.

Configs and timings are plain values here, whichever autotuner they come from.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..context import Context
from ..store import recipes
from ..store.overlay import writable_tree
from ..store.reading import RecordError
from ..store.recipes import Recipe
from ..store.records import Record, Store, config_meant, read
from ..store.remote import NAMESPACE, RemoteStore
from ..support import inductor_config, machine
from ..support.memo import Memo
from ..values.configs import Fields, label
from . import search
from .redis_client import RedisClient


@dataclass(frozen=True)
class Contest:
    """One tuning problem, and the configs that compete for it."""

    key: dict[str, Any]  # as it is stored
    configs: list[Fields]
    remote: bool  # whether its winner is shared through Redis

    @property
    def is_quick(self) -> bool:
        """Whether only some of the configs are tried. A full search never adopts such a winner."""
        return "search" in self.key

    def searched(self, *, quickly: bool) -> Contest:
        key = {name: value for name, value in self.key.items() if name != "search"}
        return replace(self, key={**key, "search": "quick"} if quickly else key)


class Timing(NamedTuple):
    """How one config did."""

    milliseconds: float  # infinite if it could not run
    binary: str  # its folder in Triton's cache


class Winners:
    """The first winner recorded for a key is the one that every process adopts.

    Why it is safe: a winner is used only if it is one of the kernel's own configs, any of which
    stock might have picked, and only if it loads.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._skipped = context.faults.skipped_file
        self._mode = context.settings.record_mode
        self._since = time.time()
        self._known: Memo[Fields] = context.memo()
        self._by_kernel: Memo[dict[str, list[Record]]] = context.memo()  # of each store, by name
        self._remote: Memo[RemoteStore | Literal[False]] = context.memo()

    @property
    def _store(self) -> Store:
        """Looked up at each use, because hosts move Inductor's cache while running."""
        return Store(writable_tree(self._context.settings.cache_dir), self._skipped)

    @property
    def redis_has_failed(self) -> bool:
        return self._remote.get(()) is False

    def contest(
        self, key: dict[str, Any] | None, configs: list[Fields], remote: bool | None = None
    ) -> Contest | None:
        """Completes a kernel's tuning key for this machine. None if nothing may be shared."""
        if key is None or (tag := inductor_config.cache_scope()) is None:
            return None
        remote = inductor_config.tunes_remotely() if remote is None else remote
        contest = Contest({**key, "runtime": machine.gpu_runtime(), "tag": tag}, configs, remote)
        is_partial = self._context.settings.search in ("quick", "first")  # so any record will do
        quick = is_partial and search.budget(configs) < len(configs)
        return contest.searched(quickly=quick)

    def find(
        self, contest: Contest, stocks: Callable[[], Fields | None] = lambda: None
    ) -> Fields | None:
        """The known winner: from memory, the store, Redis, or last of all ``stocks()``."""
        if contest.is_quick and (winner := self.find(contest.searched(quickly=False))):
            return winner
        key = contest.key
        versions = machine.versions()
        if (winner := self._known.get(json.dumps(key))) in contest.configs:
            return winner
        if not self._mode.reads:
            return None
        loose = self._context.settings.matching == "loose"
        if winner := self._store.winner(key, versions, contest.configs, loose=loose):
            return winner
        record = self._ask_remote(contest, lambda store: store.read(key, versions))
        if record and (winner := self._winner_of(record, contest)):
            return self._offer(replace(contest, remote=False), record, winner)
        if self._mode.adopts_stocks_winner and (winner := stocks()):
            return self.record_untimed(contest, winner)
        return None

    def has_only_quick(self, contest: Contest) -> bool:
        """Whether a full search is wanted for a problem that a quick one has been recorded for."""
        quick = contest.searched(quickly=True).key
        return not contest.is_quick and self._store.path(quick, machine.versions()).exists()

    def recorded_times(self, contest: Contest) -> dict[Fields, float]:
        """The milliseconds on record for each config that ran."""
        times = {}
        with contextlib.suppress(RecordError):  # `find` has told of it
            if record := read(self._store.path(contest.key, machine.versions())):
                times = {config: record.times_ms.get(label(config)) for config in contest.configs}
        return {config: ms for config, ms in times.items() if ms is not None}

    def nearest(self, contest: Contest) -> list[Fields]:
        """The winners of the two most similar problems on record, for a search to start from."""
        same = ("source", "hardware")
        records = [
            record
            for record in self._records_by_kernel().get(contest.key["kernel"], ())
            if all(record.key.get(name) == contest.key[name] for name in same)
            and isinstance(record.key.get("problem"), dict)
            and record.winner in contest.configs
        ]
        records.sort(
            key=lambda r: search.problem_distance(r.key["problem"], contest.key["problem"])
        )
        return list(dict.fromkeys(record.winner for record in records[:2]))

    def _records_by_kernel(self) -> dict[str, list[Record]]:
        """The store's records by kernel name, read once.

        Safe to memoise: a record that is missed only gives a search a worse start.
        """
        tree = self._store.tree
        if (found := self._by_kernel.get(tree)) is None:
            self._by_kernel.put(tree, found := {})
            stored = Store(tree, lambda *_: None).all() if self._mode.reads else []
            for _, record in stored:
                found.setdefault(record.kernel, []).append(record)
        return found

    def why_none(self, key: dict[str, Any] | None) -> str:
        """Why ``find`` has no winner for a kernel with this tuning key."""
        if key is None:
            return "it has no tuning key: it is unique, or an argument depends on data or is opaque"
        if inductor_config.cache_scope() is None:
            return "force_disable_caches is set"
        return (
            f"{self._store.tree.tunings} has no usable record for {key['problem']}; "
            "run once with records='use' to make it"
        )

    def record(self, contest: Contest, timings: Mapping[Fields, Timing], cache: str) -> Fields:
        """Record a tuning. Returns the winner to use: another process's, if theirs came first."""
        winner = min(timings, key=lambda config: timings[config].milliseconds)
        times = {label(c): ms if math.isfinite(ms) else None for c, (ms, _) in timings.items()}
        binaries = {label(config): timing.binary for config, timing in timings.items()}
        made = Record(contest.key, machine.versions(), winner, times, binaries, cache, time.time())
        return self._offer(contest, made, winner)

    def record_untimed(self, contest: Contest, winner: Fields) -> Fields:
        """As ``record``, for a winner that was had without a benchmark."""
        made = Record(contest.key, machine.versions(), winner, {}, {}, "", time.time())
        return self._offer(contest, made, winner)

    def keep_recipe(self, contest: Contest, binary_hash: str, make: Callable[[], Recipe]) -> None:
        """Keep what a winner's binary was compiled with, for ``inductor-dedup warm``."""
        if self._mode.writes:
            with self._context.faults.catching("recipes"), contextlib.suppress(OSError):
                recipes.keep(self._store.tree, contest.key, binary_hash, make)

    def report_misfit(self, contest: Contest | None, why: str) -> None:
        """Warn of a winner that cannot be loaded, unless it won with other constexprs."""
        path = contest and self._store.path(contest.key, machine.versions())
        if path and (record := read(path)):
            never_ran = record.times_ms.get(label(record.winner)) is None
            if never_ran or record.key["rule"] == "size":
                self._skipped(str(path), RecordError(why))

    def _offer(self, contest: Contest, record: Record, winner: Fields) -> Fields:
        def keep_existing(first: Record) -> bool:
            # A refresh replaces every record but those that other ranks have just refreshed.
            just_refreshed = machine.is_rank() and first.created > self._since
            return just_refreshed or not self._mode.replaces_records

        if self._context.settings.search != "full":  # the others start from the nearest winner
            self._records_by_kernel().setdefault(record.kernel, []).append(record)
        if self._mode.writes:
            kept = self._ask_remote(contest, lambda s: s.offer(record, keep_existing)) or record
            with self._context.faults.catching("store"):
                kept = self._store.offer(kept, keep_existing)
            winner = self._winner_of(kept, contest) or winner
        return self._remember(contest, winner)

    def _remember(self, contest: Contest, winner: Fields) -> Fields:
        if self._known.get(json.dumps(contest.key)) is None:
            self._known.put(json.dumps(contest.key), winner)
        return winner

    def _winner_of(self, record: Record, contest: Contest) -> Fields | None:
        try:
            return config_meant(record.winner, contest.configs)
        except RecordError as error:
            path = self._store.path(record.key, record.versions)
            self._skipped(str(path) if path.exists() else f"remote record {path.stem}", error)
            return None

    def _ask_remote(
        self, contest: Contest, ask: Callable[[RemoteStore], Record | None]
    ) -> Record | None:
        """After one failure, which may have taken seconds, the remote cache is left alone."""
        if not contest.remote:
            return None
        with self._context.faults.catching("remote"):
            try:
                if (store := self._remote.get(())) is None:
                    store = RemoteStore(RedisClient(NAMESPACE), self._skipped)
                    self._remote.put((), store)
                return ask(store) if store else None
            except Exception:
                self._remote.put((), False)
                raise
        return None
