"""Makes a start that finds Triton's ``cache_results`` file do what the start that wrote it did.

Triton builds new configs from that file's JSON. It fails on a damaged file and on a tuple, which
comes back as a list. Before 3.9 it takes the file of configs with another ``ir_override``. We
match the file with the kernel's own configs instead, and one that does not match is a miss.

Triton also leaves out the ``reset_to_zero`` that ends a tuning, and fails after a tuning that JSON
cannot hold, such as one with a dtype in its key. No release makes this needless.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.cache import CacheManager

from ...context import Context
from ...support.patching import Patches, Stock
from ...support.scoping import scoped

# The configs of the tuning whose file Triton is looking up, for when it opens its cache.
_configs: ContextVar[Sequence[Config] | None] = ContextVar("configs", default=None)


class _Found(BaseException):
    """Carries a file's timings out of Triton's look-up, before it reads them in its own way."""

    def __init__(self, timings: dict[Config, Any]) -> None:
        self.timings = timings
        self.winner = min(timings, key=timings.__getitem__)


def _timings_in(path: str, configs: Sequence[Config]) -> dict[Config, Any] | None:
    """A file's timings by the kernel's own configs. None if it was written for others."""
    entries = json.loads(Path(path).read_bytes())["configs_timings"]
    stored = {json.dumps(fields, sort_keys=True): timing for fields, timing in entries}
    texts = {config: json.dumps(vars(config), sort_keys=True) for config in configs}
    if set(texts.values()) != set(stored):
        return None
    return {config: stored[text] for config, text in texts.items()}


@dataclass(frozen=True)
class _Reader:
    """Stands between Triton's look-up and its cache, for one tuning."""

    cache: CacheManager
    configs: Sequence[Config]
    skipped: Callable[[str, Exception], None]

    def get_file(self, filename: str) -> None:
        """Raises ``_Found``, or else has Triton tune and write the file anew."""
        if path := self.cache.get_file(filename):
            try:
                if timings := _timings_in(path, self.configs):
                    raise _Found(timings)
            except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
                self.skipped(path, ValueError(f"it is damaged, so Triton tunes again ({error})"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


def check(
    stock: Callable[..., bool],
    tuner: Autotuner,
    key: Hashable,
    configs: Sequence[Config],
    tune: Callable[[], None],
) -> bool:
    """Around ``check_disk_cache``. True if the file has given ``tuner`` a winner for ``key``."""
    if knobs.runtime.interpret:  # which has no cache; Triton knows that from 3.6
        tune()
        return False
    is_tuned = False

    def tune_and_note() -> None:
        nonlocal is_tuned
        with scoped(_configs, None):
            tune()
        is_tuned = True

    try:
        with scoped(_configs, configs):
            return stock(tuner, key, configs, tune_and_note)
    except _Found as found:
        tuner.cache[key] = found.winner
        tuner.configs_timings = found.timings
        return True
    except TypeError:
        if not is_tuned:
            raise
        return False  # JSON cannot hold the result, but the autotuner has it


def reset_as_tuning_would(tuner: Autotuner, arguments: Mapping[str, Any], winner: Config) -> None:
    """Zero ``reset_to_zero``, or have the author's ``pre_hook`` do its reset."""
    if not arguments.get("warmup"):  # which launches nothing, and may have no real tensors
        tuner.pre_hook({**arguments, **winner.all_kwargs()}, reset_only=True)


def attach(context: Context, patches: Patches) -> None:
    def get_cache_manager(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        cache = original(*args, **kwargs)
        configs = _configs.get()
        return cache if configs is None else _Reader(cache, configs, context.faults.skipped_file)

    patches.wrap("triton.runtime.autotuner:get_cache_manager", get_cache_manager)
