"""Inductor's pool of compile workers, and Triton's disk cache, through which they deliver."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton

from ..scoping import scoped
from . import loading
from .declarations import LAUNCH, LAUNCH_PARAMETERS
from .patching import Patches, exists, find

_MODULE = "torch._inductor.async_compile"
_PATHS = "torch._inductor.runtime.runtime_utils"


def binaries_are_cached() -> bool:
    """Whether a binary that another process builds saves building it here."""
    return not (triton.knobs.runtime.interpret or triton.knobs.compilation.always_compile)


def usable() -> bool:
    """Whether there are workers, and it pays to give them jobs."""
    return binaries_are_cached() and find(f"{_MODULE}:get_compile_threads")() > 1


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
    """Let this process and the workers find each other's binaries of user kernels.

    Torch 2.11 and 2.12 switch to their own ``ptxas`` at the first kernel. By then Triton has
    memoised the old one's version here, but not in workers, and the version is in its hashes.

    Why it is safe: the hash then names the ``ptxas`` that really builds the binary. All other
    kernels keep stock's hashes, and so stock's cached binaries.
    """
    version = "triton.backends.nvidia.compiler:get_ptxas_version"
    if not (exists(f"{_MODULE}:_set_triton_ptxas_path") and exists(f"{version}.cache_clear")):
        return
    afresh = functools.cache(find(f"{version}.__wrapped__"))
    users = contextvars.ContextVar("users", default=False)

    def get_version(original: Any, *args: Any, **kwargs: Any) -> Any:
        return (afresh if users.get() else original)(*args, **kwargs)

    def precompile(original: Any, autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        with scoped(users, autotuner.custom_kernel and enabled()):
            return original(autotuner, *args, **kwargs)

    patches.wrap(version, get_version)
    autotuner = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
    patches.wrap(f"{autotuner}._precompile_config", precompile)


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
    if device is None:  # under compile_on_one_rank, a graph runs on the current device
        device = triton.runtime.driver.active.get_current_device()
    return str(find(f"{_PATHS}:triton_cache_dir")(device))


def entry_of(compiled: Any, directory: str) -> Path:
    """The folder that holds one config's compile result, in Triton's cache at ``directory``."""
    return Path(directory, find(f"{_PATHS}:triton_hash_to_path_key")(compiled.kernel.hash))


def build(
    kernel: loading.Kernel, then: Callable[[Path | None], None], *, keep: bool
) -> Future[Path | None]:
    """Have a worker build a one-config kernel. The result is its folder, or None if it failed.

    ``then`` hears of the result first. With ``keep``, loading the same text later picks up the
    worker's kernel object.
    """
    directory = cache_directory(kernel.origin.device if kernel.origin else None)
    task = loading.submit(kernel).future
    if not keep:
        find(f"{_MODULE}:CompiledTritonKernels").remove_future(kernel.source)
    outcome: Future[Path | None] = Future()

    def finished(task: Future[Any]) -> None:
        try:
            entry = entry_of(task.result()[0].compile_results[0], directory)
        except BaseException:  # loading the whole kernel drops the config or shows the error
            entry = None
        try:
            then(entry)
        finally:
            outcome.set_result(entry)

    task.add_done_callback(finished)
    return outcome
