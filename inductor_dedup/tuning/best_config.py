"""Reads and writes the file in which Inductor keeps a kernel's winner."""

from __future__ import annotations

import ast
import json
from typing import TYPE_CHECKING, Any

from ..reporting.faults import CatchFaults
from ..support.patching import find_function
from ..values.choice import Choice
from ..values.configs import Fields, config_fields
from ..values.inductor_names import HEURISTICS, config_identity, config_to_dict, path_of
from ..values.kernel_text import KernelText
from . import precompile

if TYPE_CHECKING:
    from triton import Config


_config_from_dict = find_function(f"{HEURISTICS}:config_from_dict")
_unique_configs = find_function(f"{HEURISTICS}:unique_configs")
_check_cache = find_function(f"{HEURISTICS}:check_autotune_cache")
_common_meta = find_function("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common")


def _as_stored(config: Config) -> Fields:
    """The identity of a config once it has been through JSON, which turns a tuple into a list."""
    return config_fields(json.loads(json.dumps(config_to_dict(config), default=repr)))


def _holds_a_tuple(kernel: KernelText) -> bool:
    return any(value.startswith("(") for config in kernel.configs for _, value in config)


class BestConfig:
    """Inductor's ``.best_config`` file for one text. With it, only the winner is compiled.

    Its copy in Redis is left alone: Inductor opens a client for each, and our records are there.
    """

    def __init__(self, kernel: KernelText) -> None:
        self.winner: Fields | None = None
        self._cache = None
        try:
            configs = [ast.literal_eval(text) for text in kernel.configs.values()]
        except ValueError:  # such a value does not fit in Inductor's JSON either
            return
        self._configs = _unique_configs([_config_from_dict(config) for config in configs])
        meta = {**_common_meta(), "autotune_remote_cache": False}
        left, self._cache, _ = _check_cache(self._configs, path_of(kernel.source), meta)
        if self._cache is not None and _holds_a_tuple(kernel):
            self.winner = self._winner_with_tuples(meta)
        elif len(left) == 1 and config_identity(left[0]) in kernel.configs:
            self.winner = config_identity(left[0])

    def _winner_with_tuples(self, meta: dict[str, Any]) -> Fields | None:
        """Stock compares the file's lists with the configs' tuples, so we ask it with lists."""
        assert self._cache is not None
        meant = {_as_stored(config): config_identity(config) for config in self._configs}
        listed = [{name: ast.literal_eval(value) for name, value in config} for config in meant]
        best = self._cache.read_best(meta, [_config_from_dict(config) for config in listed])
        return meant.get(_as_stored(best)) if best else None

    def write(self, winner: Fields) -> None:
        """Record ``winner`` as stock would after tuning, so that it also enters cache bundles."""
        if self._cache is not None and winner != self.winner:
            self._cache.save(next(c for c in self._configs if config_identity(c) == winner), 0)


def stocks_choice(kernel: KernelText, catch_faults: CatchFaults) -> Choice:
    """The text as it is, of which stock builds its own winner if it has one, or else everything.

    Stock does not know its own winner if that holds a tuple, so it then gets a text with no other.
    """
    with catch_faults():
        narrow = _holds_a_tuple(kernel) and not precompile.is_capturing()
        wanted = len(kernel.configs) > 1 and (kernel.target or narrow)
        if wanted and (winner := BestConfig(kernel).winner):
            return Choice(kernel.only(winner) if narrow else kernel, (winner,))
    return Choice(kernel, tuple(kernel.configs))
