"""Intercepts the loading of a kernel's text, which is when stock compiles it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

from ..support.patching import Patches, Stock, find
from ..support.scoping import scoped
from ..values.kernel_text import KernelText

_ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"
AsyncCompile = find(_ASYNC_COMPILE)
_CodeCacheFuture = find("torch._inductor.codecache:CodeCacheFuture")
_LambdaFuture = find("torch._inductor.codecache:LambdaFuture")

# Whether to hold back the kernel that Inductor's wrapper is emitting. None outside an emission.
_holding_back: contextvars.ContextVar[bool | None] = contextvars.ContextVar("holding", default=None)

Loader = Callable[[KernelText, bool], Any]
"""Stock's load, in this process if given True. Returns the kernel object, or a future of it."""


def emitting(*, hold_back: bool) -> contextlib.AbstractContextManager[None]:
    """Around the emission of a kernel, during which stock may already submit it to a worker."""
    return scoped(_holding_back, hold_back)


def submit(kernel: KernelText) -> Any:
    """Hand ``kernel`` to stock, past every stage."""
    with emitting(hold_back=False):
        return AsyncCompile().triton(kernel.entry, kernel.source)


def resolve(loaded: object) -> Any:
    """The kernel object that a loader's answer stands for."""
    return loaded.result() if isinstance(loaded, _CodeCacheFuture) else loaded


def when_loaded(
    load: Callable[[], Any],
    then: Callable[[Any], object],
    otherwise: Callable[[Exception], Any] | None = None,
) -> Any:
    """A loader's answer, without waiting for it. ``then`` is given the kernel object.

    If loading fails, now or in a worker, the answer is that of ``otherwise(error)``.
    """

    def outcome(step: Callable[[], Any]) -> Any:
        try:
            loaded = step()
        except Exception as error:
            if otherwise is None:
                raise
            return resolve(otherwise(error))
        if isinstance(loaded, _CodeCacheFuture):
            return _LambdaFuture(lambda: outcome(loaded.result))
        then(loaded)
        return loaded

    return outcome(load)


def while_waiting(
    loaded: Any, context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> None:
    """If a loader's answer is a future, have the wait for it happen inside ``context()``."""
    if wait := getattr(loaded, "result_fn", None):

        def waiting() -> Any:
            with context():
                return wait()

        loaded.result_fn = waiting


def intercept(
    patches: Patches,
    identify: Callable[[str, str], KernelText | None],
    load: Callable[[KernelText, Loader], Any],
    timing: Callable[[str], contextlib.AbstractContextManager[None]],
) -> None:
    """Have ``load(kernel, stock)`` load each text for which ``identify(entry, text)`` has one."""

    class InProcess(AsyncCompile):  # type: ignore[misc, valid-type]
        use_process_pool = staticmethod(lambda: False)

    def stock(
        triton: Stock,
        compiler: object,
        more: tuple[Any, ...],
        named: dict[str, Any],
        kernel: KernelText,
        in_process: bool,
    ) -> Any:
        compiler = InProcess() if in_process else compiler
        return triton(compiler, kernel.entry, kernel.source, *more, **named)

    def triton(
        original: Stock,
        compiler: object,
        kernel_name: str,
        source_code: str,
        *more: Any,
        **named: Any,
    ) -> Any:
        if holding_back := _holding_back.get():
            return None  # stock discards this answer, and asks again when the module loads
        if holding_back is not None or not (kernel := identify(kernel_name, source_code)):
            with timing("building"):
                return original(compiler, kernel_name, source_code, *more, **named)
        return load(kernel, functools.partial(stock, original, compiler, more, named))

    patches.wrap(f"{_ASYNC_COMPILE}.triton", triton, "self", "kernel_name", "source_code")
