"""Which of a compiled kernel's configs to build and load, and stock's own answer to that."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from ..codegen.kernel_text import KernelText, path_of
from ..fingerprint import Fields
from ..support.faults import CatchFaults
from ..support.patching import find
from .first_launch import HEURISTICS, config_identity


@dataclass(frozen=True)
class Choice:
    """What the choose step hands to the build and load steps."""

    text: KernelText  # for stock to load
    configs: tuple[Fields, ...]  # those that loading it will build
    winner: Fields | None = None  # if one of ours was known
    error: Exception | None = None  # to raise instead of loading
    is_narrowed: bool = False  # if so, and it fails to load, the other configs may yet do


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
        self._configs = find(f"{HEURISTICS}:unique_configs")(
            [find(f"{HEURISTICS}:config_from_dict")(config) for config in configs]
        )
        meta = find("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common")()
        left, self._cache, _ = find(f"{HEURISTICS}:check_autotune_cache")(
            self._configs, path_of(kernel.source), {**meta, "autotune_remote_cache": False}
        )
        if len(left) == 1 and config_identity(left[0]) in kernel.configs:
            self.winner = config_identity(left[0])

    def write(self, winner: Fields) -> None:
        """Record ``winner`` as stock would after tuning, so that it also enters cache bundles."""
        if self._cache is not None and winner != self.winner:
            self._cache.save(next(c for c in self._configs if config_identity(c) == winner), 0)


def stocks_choice(kernel: KernelText, catch_faults: CatchFaults) -> Choice:
    """The text as it is, of which stock builds its own winner if it has one, or else everything."""
    with catch_faults():
        if kernel.target and len(kernel.configs) > 1 and (winner := BestConfig(kernel).winner):
            return Choice(kernel, (winner,))
    return Choice(kernel, tuple(kernel.configs))
