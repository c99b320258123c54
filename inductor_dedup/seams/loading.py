"""A kernel on its way to being loaded, which is when stock compiles it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..fingerprint import Binary, Fields, Source, digest
from ..scoping import scoped
from . import kernel_text
from .patching import Patches, find

ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"

_emitting: contextvars.ContextVar[Any] = contextvars.ContextVar("emitting", default=None)
_direct = contextvars.ContextVar("direct", default=False)


@dataclass(eq=False)
class Origin:
    """What is known about a kernel only if this process defined it."""

    binary: Binary  # with no config yet
    device: int | None
    signature: dict[str, str]  # Triton's type for each argument
    siblings: list[Kernel] = field(repr=False)  # all the kernels of its module, itself included
    load_late: bool = False  # a stage has plans for it, so stock must not start on it early
    started: bool = False


@dataclass(eq=False)
class Kernel:
    """One definition's module text, and which of its configs loading it will build."""

    entry: str
    source: str
    configs: dict[Fields, str]  # the text of each
    wanted: list[Fields]
    tuning: dict[str, Any] | None
    origin: Origin | None = None  # None if its graph came from a cache
    best_config: Any = None  # Inductor's record of this text's winner, once it has been read

    @classmethod
    def parse(cls, entry: str, source: str) -> Kernel | None:
        """None if ``source`` is one of Inductor's own kernels."""
        if (configs := kernel_text.configs_of(source)) is None:
            return None
        return cls(entry, source, configs, list(configs), kernel_text.tuning_of(source))

    def only(self, config: Fields) -> Kernel:
        """A kernel that builds this one config and no other."""
        if len(self.configs) == 1:
            return self
        source = kernel_text.with_config(self.source, self.configs[config])
        configs = {config: self.configs[config]}
        return dataclasses.replace(self, source=source, configs=configs, wanted=[config])

    def untuned(self) -> Kernel:
        """A kernel that builds every config, whatever winner Inductor has on record."""
        source = kernel_text.without_best_config(self.source)
        return dataclasses.replace(self, source=source, wanted=list(self.configs))

    def without_redis(self) -> Kernel:
        """A kernel for which Inductor does not ask Redis for a winner."""
        source = kernel_text.without_redis(self.source)
        return dataclasses.replace(self, source=source, best_config=None)

    def fingerprint(self) -> Source:
        """Which kernel of the report this is. From a cache, its text may be all there is."""
        if self.origin:
            return self.origin.binary.source
        if self.tuning:
            return Source(self.tuning["kernel"], self.tuning["source"], "")
        return Source(self.entry, digest(kernel_text.function_text(self.source)), "")


Loader = Callable[..., Any]
"""``loader(kernel, in_process=False)`` returns the kernel object, or a future of it."""


def path_of(source: str) -> str:
    """The file that Inductor loads ``source`` from."""
    key = find("torch._inductor.codecache:get_hash")(source.strip())
    return str(find("torch._inductor.codecache:get_path")(key, "py")[2])


def emitting(origin: Origin | None) -> contextlib.AbstractContextManager[None]:
    """Marks the emission of a kernel, during which later releases already submit it."""
    return scoped(_emitting, origin)


def submit(kernel: Kernel) -> Any:
    """Hand ``kernel`` to stock, past every stage."""
    with scoped(_direct, True):
        return find(ASYNC_COMPILE)().triton(kernel.entry, kernel.source)


def resolve(loaded: Any) -> Any:
    """The kernel object that a loader's answer stands for."""
    future = find("torch._inductor.codecache:CodeCacheFuture")
    return loaded.result() if isinstance(loaded, future) else loaded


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
        if isinstance(loaded, find("torch._inductor.codecache:CodeCacheFuture")):
            return find("torch._inductor.codecache:LambdaFuture")(lambda: outcome(loaded.result))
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
    identify: Callable[[str, str], Kernel | None],
    load: Callable[[Kernel, Loader], Any],
) -> None:
    """Have ``load(kernel, stock)`` load each text for which ``identify(entry, text)`` has one."""

    class InProcess(find(ASYNC_COMPILE)):  # type: ignore[misc]
        use_process_pool = staticmethod(lambda: False)

    def stock(
        triton: Any, compiler: Any, more: Any, named: Any, kernel: Kernel, in_process: bool = False
    ) -> Any:
        compiler = InProcess() if in_process else compiler
        return triton(compiler, kernel.entry, kernel.source, *more, **named)

    def triton(
        original: Any, compiler: Any, kernel_name: str, source_code: str, *more: Any, **named: Any
    ) -> Any:
        early, direct = _emitting.get(), _direct.get()
        if early and early.load_late and not direct:
            return None  # stock discards this answer, and asks again when the module loads
        if early or direct or not (kernel := identify(kernel_name, source_code)):
            return original(compiler, kernel_name, source_code, *more, **named)
        return load(kernel, functools.partial(stock, original, compiler, more, named))

    patches.wrap(f"{ASYNC_COMPILE}.triton", triton, "self", "kernel_name", "source_code")
