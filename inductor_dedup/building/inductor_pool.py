"""Inductor's pool of compile workers, and Triton's disk cache, through which they deliver."""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton

from ..support import inductor_config
from ..support.patching import exists, find_function
from ..values.kernel_text import KernelText
from . import loading
from .builder import Job, binaries_are_cached

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor.runtime.triton_heuristics import CompileResult


_MODULE = "torch._inductor.async_compile"
_PATHS = "torch._inductor.runtime.runtime_utils"
_TOOLS = (f"{_MODULE}:_set_triton_ptxas_path", f"{_MODULE}:_set_triton_libdevice_path")

_use_process_pool = find_function(f"{_MODULE}:AsyncCompile.use_process_pool")
_maybe_warm_pool = find_function(f"{_MODULE}:maybe_warm_pool")
_remove_future = find_function(f"{_MODULE}:CompiledTritonKernels.remove_future")
_tool_setters = [find_function(path) for path in _TOOLS if exists(path)]
_load_from_source = find_function("torch._inductor.codecache:_load_triton_kernel_from_source")
_triton_cache_dir = find_function(f"{_PATHS}:triton_cache_dir")
_folder_name = find_function(f"{_PATHS}:triton_hash_to_path_key")


def usable() -> bool:
    """Whether there are workers, and it pays to give them jobs."""
    return binaries_are_cached() and inductor_config.compile_threads() > 1


def ready() -> bool:
    """Whether the workers have started. Starts them if need be, and never waits."""
    return bool(_use_process_pool())


def will_compile(tracer: InstructionTranslator | None) -> bool:
    """Whether Dynamo will hand the graph that it is tracing to Inductor."""
    backend = getattr(getattr(tracer, "output", None), "compiler_fn", None)
    return getattr(backend, "__name__", None) == "inductor"


def start() -> None:
    """Start the workers, unless the user has told Inductor not to start them early."""
    _maybe_warm_pool()


def choose_tools() -> None:
    """Point Triton at Inductor's ``ptxas`` and libdevice, as its first kernel does."""
    for set_path in _tool_setters:
        set_path()


def load_uncompiled(kernel: KernelText) -> Any:
    """The autotuner that stock will load ``kernel`` as, before it has built anything."""
    choose_tools()  # which are in the hashes
    return _load_from_source(kernel.entry, kernel.source)


def cache_directory(device: int | None) -> str:
    """Triton's cache directory as it is now: hosts change it while running."""
    if device is None:  # under compile_on_one_rank, a graph runs on the current device
        device = triton.runtime.driver.active.get_current_device()
    return str(_triton_cache_dir(device))


def entry_of(compiled: CompileResult, directory: str) -> Path:
    """The folder that holds one config's compile result, in Triton's cache at ``directory``."""
    return Path(directory, _folder_name(compiled.kernel.hash))


def submit(kernel: KernelText, directory: str, *, keep: bool) -> Job:
    """Have a worker build a one-config kernel.

    With ``keep``, loading the same text later picks up the worker's kernel object.
    """
    task = loading.submit(kernel).future
    if not keep:
        _remove_future(kernel.source)
    job: Job = Future()

    def finished(task: Future[Any]) -> None:
        try:
            entry = entry_of(task.result()[0].compile_results[0], directory)
        except BaseException:  # loading the whole kernel drops the config or shows the error
            entry = None
        job.set_result(entry)

    task.add_done_callback(finished)
    return job
