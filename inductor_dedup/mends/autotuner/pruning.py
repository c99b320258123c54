"""Gives older releases what Triton 3.9 knows about an autotuner's declaration.

* A fractional ``top_k`` is a share of the configs that ``early_config_prune`` leaves, and keeps at
  least one.
* An ``early_config_prune`` that leaves nothing gets an error that says so, as it does from 3.6.
* A name in ``key`` that is no argument is pointed out. Triton 3.9 refuses such a kernel, but
  libraries that run on older releases have them, so it is no error here.

Pruning is the first thing that a launch without a winner does, and warm launches never do it.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from typing import Any

from triton.runtime import errors
from triton.runtime.autotuner import Autotuner, Config

from ...context import Context
from ...support.patching import Patches, Stock

log = logging.getLogger(__name__)

_NothingLeftError = getattr(errors, "AutotunerError", ValueError)  # whichever stock raises


def _prune(stock: Callable[[Autotuner], list[Config]], tuner: Autotuner) -> list[Config]:
    """Have stock take its two steps apart, each on a copy that no other thread can change."""
    early = copy.copy(tuner)
    late = copy.copy(early)
    early.perf_model = None
    late.early_config_prune = None
    late.configs = stock(early)
    if not late.configs:
        name = tuner.base_fn.__name__
        raise _NothingLeftError(f"early_config_prune left {name} no config; it must keep one")
    if isinstance(late.configs_top_k, float) and late.configs_top_k <= 1:
        late.configs_top_k = max(int(late.configs_top_k * len(late.configs)), 1)
    configs = stock(late)
    tuner.nargs = getattr(early, "nargs", None)  # another thread may have launched meanwhile
    return configs


def attach(context: Context, patches: Patches) -> None:
    told: set[str] = set()

    def check_key(tuner: Autotuner) -> None:
        kernel = tuner.base_fn.__name__
        unknown = [str(name) for name in tuner.keys if name not in tuner.arg_names]
        if unknown and kernel not in told:
            told.add(kernel)
            message = (
                f"{kernel} has no argument {', '.join(unknown)}, which its autotune key names. "
                "Triton ignores such a name, and from 3.9 refuses the kernel."
            )
            log.warning("inductor_dedup: %s", message)
            context.ledger.advise(f"key {kernel}", message)

    def prune_configs(original: Stock, tuner: Autotuner, kwargs: dict[str, Any]) -> Any:
        if not context.enabled():
            return original(tuner, kwargs)
        if tuner.early_config_prune or tuner.perf_model:
            configs = _prune(lambda each: original(each, kwargs), tuner)
        else:
            configs = original(tuner, kwargs)
        with context.faults.catching("eager"):
            check_key(tuner)
        return configs

    path = "triton.runtime.autotuner:Autotuner.prune_configs"
    patches.wrap_untraced(path, prune_configs, "self", "kwargs")
