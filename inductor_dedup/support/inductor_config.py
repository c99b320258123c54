"""Inductor's config: our flag in it, and the settings that our memos must honour.

Eager launches ask for these too, in programs that never import Inductor. Until its config is
imported, each setting is read from the variable that Inductor would take it from.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from . import imports
from .patching import Patches, Stock, find

FLAG = "dedup_user_triton_kernels"
MODULE = "torch._inductor.config"
_COMPILER_CONFIG = "torch.compiler.config"  # which `import torch` imports
_MOST_COMPILE_THREADS = 32  # unless the user says otherwise


def leaving_cuda_alone() -> Patches:
    """A ``with`` block in which importing Inductor does not start the CUDA driver, but asks NVML.

    Once the driver has started, no forked child can use the GPU, and ``CUDA_VISIBLE_DEVICES``
    can no longer be changed.
    """
    (patches := Patches()).set_variable("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return patches


class Flag:
    """``torch._inductor.config.dedup_user_triton_kernels``. Until it is added, its default."""

    def __init__(self, default: bool) -> None:
        self._default = default
        self._config: object | None = None

    def is_on(self) -> bool:
        return self._default if self._config is None else bool(getattr(self._config, FLAG, False))

    def add(self, patches: Patches) -> None:
        """Put it into Inductor's config, which this imports, unless it is there."""
        if self._config is None:
            self._config = _add_entry(patches, self._default)
        for name in ("compile_threads", "autotune_remote_cache", "cpp_wrapper"):
            find(f"{MODULE}:{name}")  # which are read below


def _add_entry(patches: Patches, default: bool) -> object:
    """Add the flag to Inductor's config. Returns the config.

    Why it is safe to keep the flag out of torch's cache keys: it changes only graphs with user
    kernels, and while it is on, the keys or entries of those name this package.
    """
    config = find(f"{MODULE}:")
    entries = find(f"{MODULE}:_config")
    entry_type = find("torch.utils._config_module:_ConfigEntry")
    declared = find("torch.utils._config_module:Config")(default=default, value_type=bool)
    named = "name" in inspect.signature(entry_type).parameters

    def entries_changed() -> None:
        # The config caches its hash and, in later releases, its contents.
        state = vars(config)
        if "_is_dirty" in state:
            config._is_dirty = True
        for variable, value in (("_hash_dirty_var", True), ("_get_dict_dirty_keys_var", None)):
            if variable in state:
                state[variable].set(value)

    def remove() -> None:
        del entries[FLAG]
        entries_changed()

    def portable(original: Stock, module: object, *args: Any, **kwargs: Any) -> Any:
        # Cache keys are made of this, and must be stock's when the flag is off. Listing the
        # flag in `_cache_config_ignore_prefix` would not do: that list is itself in the keys.
        saved = original(module, *args, **kwargs)
        if module is config:
            saved.pop(FLAG, None)
        return saved

    patches.wrap("torch.utils._config_module:ConfigModule.save_config_portable", portable)
    entries[FLAG] = entry_type(declared, FLAG) if named else entry_type(declared)
    patches.callback(remove)
    entries_changed()
    return config


def on_reset(patches: Patches, clear: Callable[[], None]) -> None:
    """Call ``clear`` on ``torch.compiler.reset()`` and on ``fresh_cache()``."""

    def reset_code_caches(original: Callable[[], None]) -> None:
        clear()
        original()

    # `wrap_untraced` may be about to need these, at a time when it has nobody to tell.
    find("torch._dynamo:disable")
    find("torch._dynamo.eval_frame:skip_code")
    patches.wrap("torch._dynamo:reset_code_caches", reset_code_caches)
    registered = find("torch._inductor.utils:_registered_caches")
    cache = SimpleNamespace(cache_clear=clear)
    registered.append(cache)
    patches.callback(registered.remove, cache)


def check_compiler_config() -> None:
    """Raise unless this torch has the settings that ``cache_scope`` reads."""
    find(f"{_COMPILER_CONFIG}:force_disable_caches")
    find(f"{_COMPILER_CONFIG}:cache_key_tag")


def compile_threads() -> int:
    """How many workers Inductor's own pool has, or would have. With 1 it has none."""
    if imports.is_imported(MODULE) and (threads := sys.modules[MODULE].compile_threads) is not None:
        return int(threads)
    if (given := os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "").strip()).isdecimal():
        return int(given)
    return min(_MOST_COMPILE_THREADS, len(os.sched_getaffinity(0)))


def tunes_remotely() -> bool:
    """Whether the user has Inductor share its winners through Redis."""
    if imports.is_imported(MODULE):
        return bool(sys.modules[MODULE].autotune_remote_cache)
    return os.environ.get("TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE") == "1"


def wraps_in_cpp() -> bool:
    """Whether the graph being compiled gets a C++ wrapper, which may have its winners built in."""
    return bool(sys.modules[MODULE].cpp_wrapper)


def cache_scope() -> str | None:
    """The tag that results are shared under, or None if the user has disabled caches."""
    config = sys.modules[_COMPILER_CONFIG]  # Inductor's `force_disable_caches` is an alias of this
    return None if config.force_disable_caches else str(config.cache_key_tag)
