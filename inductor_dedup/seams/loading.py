"""A defined kernel on its way to being loaded, which is when stock compiles it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..fingerprint import Binary, TuningKey
from . import kernel_text
from .patching import Patches, find

ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"

_emitting: contextvars.ContextVar[Kernel | None] = contextvars.ContextVar("emitting", default=None)
_direct = contextvars.ContextVar("direct", default=False)


@dataclass(eq=False)
class Kernel:
    """One definition's module text, and which of its binaries loading it will need."""

    entry: str
    source: str
    device: int | None
    signature: dict[str, str]  # Triton's type for each argument
    configs: dict[Binary, dict[str, Any]]  # as Inductor emits them
    tuning: TuningKey | None
    best_config: Any  # Inductor's record of this text's winner, if it keeps one
    wanted: list[Binary]
    siblings: list[Kernel] = field(repr=False)  # all the kernels of its module, itself included
    load_late: bool = False  # a stage has plans for it, so stock must not start on it early
    started: bool = False

    def only(self, binary: Binary) -> Kernel:
        """A kernel that builds this one binary and no other."""
        config = self.configs[binary]
        source = (
            kernel_text.with_config(self.source, config) if len(self.configs) > 1 else self.source
        )
        return dataclasses.replace(self, source=source, configs={binary: config}, wanted=[binary])


Loader = Callable[..., Any]
"""``loader(kernel, in_process=False)`` returns the kernel object, or a future of it."""


def path_of(source: str) -> str:
    """The file that Inductor loads ``source`` from."""
    key = find("torch._inductor.codecache:get_hash")(source.strip())
    return str(find("torch._inductor.codecache:get_path")(key, "py")[2])


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def emitting(kernel: Kernel | None) -> contextlib.AbstractContextManager[None]:
    """Marks the emission of ``kernel``, during which later releases already submit it."""
    return _setting(_emitting, kernel)


def submit(kernel: Kernel) -> Any:
    """Hand ``kernel`` to stock, past every stage."""
    with _setting(_direct, True):
        return find(ASYNC_COMPILE)().triton(kernel.entry, kernel.source)


def resolve(loaded: Any) -> Any:
    """The kernel object that a loader's answer stands for."""
    future = find("torch._inductor.codecache:CodeCacheFuture")
    return loaded.result() if isinstance(loaded, future) else loaded


def intercept(
    patches: Patches, take: Callable[[str], Kernel | None], load: Callable[[Kernel, Loader], Any]
) -> None:
    """Have ``load(kernel, stock)`` load each source for which ``take`` has a kernel."""

    class InProcess(find(ASYNC_COMPILE)):  # type: ignore[misc]
        use_process_pool = staticmethod(lambda: False)

    def stock(
        triton: Any, compiler: Any, more: Any, named: Any, kernel: Kernel, in_process: bool = False
    ) -> Any:
        return triton(
            InProcess() if in_process else compiler, kernel.entry, kernel.source, *more, **named
        )

    def triton(
        original: Any, compiler: Any, kernel_name: str, source_code: str, *more: Any, **named: Any
    ) -> Any:
        if _direct.get():
            kernel = None
        elif early := _emitting.get():
            if early.load_late:
                return None  # stock discards this answer, and asks again when the module loads
            kernel = None
        else:
            kernel = take(source_code)
        if kernel is None:
            return original(compiler, kernel_name, source_code, *more, **named)
        kernel.source = source_code
        return load(kernel, functools.partial(stock, original, compiler, more, named))

    patches.wrap(f"{ASYNC_COMPILE}.triton", triton, "self", "kernel_name", "source_code")
