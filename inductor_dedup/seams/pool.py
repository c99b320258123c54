"""Inductor's pool of compile workers, and Triton's disk cache, through which they deliver."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import triton

from . import loading
from .declarations import LAUNCH, LAUNCH_PARAMETERS
from .patching import Patches, exists, find

_MODULE = "torch._inductor.async_compile"
_PATHS = "torch._inductor.runtime.runtime_utils"


def usable() -> bool:
    """Whether a binary that a worker builds saves building it again."""
    if triton.knobs.runtime.interpret or triton.knobs.compilation.always_compile:
        return False
    return bool(find(f"{_MODULE}:get_compile_threads")() > 1)


def ready() -> bool:
    """Whether the workers have started. Starts them if need be, and never waits."""
    return bool(find(loading.ASYNC_COMPILE).use_process_pool())


def on_traced_launch(patches: Patches, notify: Callable[[], None]) -> None:
    """Call ``notify`` when Dynamo meets a user kernel that it will hand to Inductor."""

    def launch(original: Any, hopifier: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        backend = getattr(getattr(tx, "output", None), "compiler_fn", None)
        if getattr(backend, "__name__", None) == "inductor":
            notify()
        return original(hopifier, variable, args, kwargs, tx)

    patches.wrap(LAUNCH, launch, *LAUNCH_PARAMETERS)


def start() -> None:
    """Start the workers, unless the user has told Inductor not to start them early."""
    find(f"{_MODULE}:maybe_warm_pool")()


def hash_as_workers_do(patches: Patches, enabled: Callable[[], bool]) -> None:
    """Let this process and the workers find each other's binaries.

    Torch 2.11 and 2.12 switch to their own ``ptxas`` at the first kernel. By then Triton has
    memoised the old one's version here, but not in workers, and the version is in its hashes.
    """
    switch = f"{_MODULE}:_set_triton_ptxas_path"
    version = "triton.backends.nvidia.compiler:get_ptxas_version"
    if not (exists(switch) and exists(f"{version}.cache_clear")):
        return
    forget_once = functools.cache(find(f"{version}.cache_clear"))

    def set_path(original: Callable[[], None]) -> None:
        original()
        if enabled():
            forget_once()

    patches.wrap(switch, set_path)


def build_launcher(signature: dict[str, str]) -> threading.Thread:
    """Start on the C launcher, which Triton before 3.7 builds with gcc for each signature."""
    function = SimpleNamespace(arg_names=list(signature))
    source = SimpleNamespace(fn=function, signature=signature, constants={})
    launcher = triton.runtime.driver.active.launcher_cls

    def run() -> None:
        # It fails on the made-up metadata, once the launcher is in Triton's cache.
        with contextlib.suppress(Exception):
            launcher(source, None)

    thread = threading.Thread(target=run, name="inductor_dedup launcher", daemon=True)
    thread.start()
    return thread


def cache_directory(device: int | None) -> str:
    """Triton's cache directory as it is now: hosts change it while running."""
    return str(find(f"{_PATHS}:triton_cache_dir")(device or 0))


def folder_of(compiled: Any) -> str:
    """The name of the folder in Triton's cache that holds one config's compile result."""
    return str(find(f"{_PATHS}:triton_hash_to_path_key")(compiled.kernel.hash))


def is_cached(directory: str, folder: str) -> bool:
    return os.path.isdir(os.path.join(directory, folder))


def build(kernel: loading.Kernel, *, keep: bool) -> Future[str | None]:
    """Have a worker build a one-config kernel. The result is its folder, or None if it failed.

    With ``keep``, loading the same text later picks up the worker's kernel object.
    """
    task = loading.submit(kernel).future
    if not keep:
        find(f"{_MODULE}:CompiledTritonKernels").remove_future(kernel.source)
    outcome: Future[str | None] = Future()

    def finished(task: Future[Any]) -> None:
        try:
            folder = folder_of(task.result()[0].compile_results[0])
        except BaseException:  # loading the whole kernel drops the config or shows the error
            folder = None
        outcome.set_result(folder)

    task.add_done_callback(finished)
    return outcome
