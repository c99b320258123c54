"""Inductor's config: our flag in it, and the settings that our memos must honour."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .patching import Patches, find

FLAG = "dedup_user_triton_kernels"


def leaving_cuda_alone() -> Patches:
    """A ``with`` block in which importing Inductor does not start the CUDA driver, but asks NVML.

    Once the driver has started, no forked child can use the GPU, and ``CUDA_VISIBLE_DEVICES``
    can no longer be changed.
    """
    (patches := Patches()).set_variable("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return patches


def add_flag(patches: Patches, default: bool) -> Callable[[], bool]:
    """Add ``torch._inductor.config.dedup_user_triton_kernels``. Returns its reader.

    Why it is safe to keep the flag out of torch's cache keys: it changes only graphs with user
    kernels, and while it is on, the keys or entries of those name this package.
    """
    config = find("torch._inductor.config:")
    entries = find("torch._inductor.config:_config")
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

    def portable(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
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
    return lambda: bool(getattr(config, FLAG, False))


def on_reset(patches: Patches, clear: Callable[[], None]) -> None:
    """Call ``clear`` on ``torch.compiler.reset()`` and on ``fresh_cache()``."""

    def reset_code_caches(original: Callable[[], None]) -> None:
        clear()
        original()

    patches.wrap("torch._dynamo:reset_code_caches", reset_code_caches)
    registered = find("torch._inductor.utils:_registered_caches")
    cache = SimpleNamespace(cache_clear=clear)
    registered.append(cache)
    patches.callback(registered.remove, cache)


def compile_threads() -> int:
    """How many workers Inductor's own pool has. With 1 it has none."""
    return int(find("torch._inductor.async_compile:get_compile_threads")())


def tunes_remotely() -> bool:
    """Whether the user has Inductor share its winners through Redis."""
    return bool(find("torch._inductor.config:autotune_remote_cache"))


def wraps_in_cpp() -> bool:
    """Whether the graph being compiled gets a C++ wrapper, which may have its winners built in."""
    return bool(find("torch._inductor.config:cpp_wrapper"))


def cache_scope() -> str | None:
    """The tag that results are shared under, or None if the user has disabled caches."""
    import torch

    if torch._inductor.config.force_disable_caches:
        return None
    return str(torch.compiler.config.cache_key_tag)
