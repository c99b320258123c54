"""Notes each graph that is compiled, binary that is built and kernel that is tuned.

Under ``run --expect-warm`` it is in every process of the job, compile workers too. It watches torch
and Triton beneath the plug-in, so it also sees Inductor's own kernels, and the work of a stage that
is off. It only wraps functions that a warm start never calls.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from ..support import imports
from ..support.patching import Patches, Stock, Wrapper, find
from . import cold_work

_SUBPROCESS_VARIABLES = "torch._inductor.compile_worker.subproc_pool:python_subprocess_env"

Name = Callable[..., str]
"""Given a call's arguments, names what it works on."""


def _graph(*args: Any, is_backward: bool = False, **kwargs: Any) -> str:
    graph = "a backward graph" if is_backward else "a graph"
    traced = find("torch._guards:TracingContext").get_traced_code()
    if not traced:
        return graph
    return f"{graph} of {traced[0].co_name} ({traced[0].co_filename}:{traced[0].co_firstlineno})"


def _binary(manager: object, filename: str, *args: Any, **kwargs: Any) -> str:
    return filename.removesuffix(".json")


def _launcher(name: str, *args: Any, **kwargs: Any) -> str:
    return f"Triton's C module {name}"


def _cpp_library(builder: Any) -> str:
    return f"Inductor's C++ library {os.path.basename(builder.get_target_file_path())}"


def _compiled_kernel(autotuner: Any, *args: Any, **kwargs: Any) -> str:
    return str(autotuner.fn.__name__)


def _eager_kernel(autotuner: Any, /, *args: Any, **kwargs: Any) -> str:
    return str(autotuner.base_fn.__name__)


_WATCHED: dict[str, tuple[str, Name]] = {
    "torch._inductor.compile_fx:fx_codegen_and_compile": ("compiled", _graph),
    # Triton writes an entry's list of files as the last step of a build.
    "triton.runtime.cache:FileCacheManager.put_group": ("built", _binary),
    "triton.runtime.cache:RemoteCacheManager.put_group": ("built", _binary),
    "triton.runtime.build:_build": ("built", _launcher),
    "torch._inductor.cpp_builder:CppBuilder.build": ("built", _cpp_library),
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.bench": ("tuned", _compiled_kernel),
    "triton.runtime.autotuner:Autotuner._bench": ("tuned", _eager_kernel),
}


def watch(startup_folder: str) -> None:
    """Watch for the rest of the process, each function from the import of its module."""
    note = functools.partial(cold_work.note, os.environ[cold_work.VARIABLE])
    patches = Patches()

    def noting(kind: str, name: Name, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        try:
            note(kind, name(*args, **kwargs))
        except Exception as error:
            note(kind, f"something that could not be named ({error!r})")
        return original(*args, **kwargs)

    def with_startup_folder(original: Stock) -> dict[str, str]:
        """Inductor gives its workers ``sys.path``, from which that folder has removed itself."""
        variables = original()
        return {**variables, "PYTHONPATH": startup_folder + os.pathsep + variables["PYTHONPATH"]}

    def wrap(path: str, hook: Wrapper) -> None:
        try:
            # An eager launch may follow a graph break.
            (patches.wrap_untraced if path.startswith("triton") else patches.wrap)(path, hook)
        except Exception as error:
            note(cold_work.UNKNOWN, f"this torch or Triton cannot be watched: {error}")

    hooks: dict[str, Wrapper] = {_SUBPROCESS_VARIABLES: with_startup_folder}
    hooks.update({path: functools.partial(noting, *what) for path, what in _WATCHED.items()})
    for path, hook in hooks.items():
        imports.after_import(path.partition(":")[0], functools.partial(wrap, path, hook))
