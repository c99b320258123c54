"""Has our workers do a call of ``triton.compile`` before the program makes it.

This process runs Triton's Python front end, which needs the kernel's module, globals and closure,
and sends on only the IR. So a kernel may come from anywhere, and a worker cannot see other values
than stock would.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import ASTSource, make_backend
from triton.runtime import cache, driver

from ..context import Context
from ..support.memo import Memo
from .builder import Build, Job, binaries_are_cached
from .worker_process import Order
from .workers import Workers, environment

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class WorkerTimes(knobs.CompileTimes):  # type: ignore[misc]
    """The times that Triton's compile listener is given for a binary that a worker built."""


@dataclass(frozen=True, eq=False)
class Compilation:
    """The arguments of one call of ``triton.compile``, and the key that it will look under."""

    source: Any
    backend: Any
    options: Any
    key: str

    @classmethod
    def of(cls, source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> Compilation:
        backend = make_backend(target)
        parsed = backend.parse_options(dict(options))
        key = cache.get_cache_key(source, backend, parsed, get_cache_invalidating_env_vars())
        return cls(source, backend, parsed, key)

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()

    def has_its_key(self) -> bool:
        """Whether Triton would look under the same key now. This thread may be on another GPU."""
        if driver.active.get_current_target() != self.backend.target:
            return False
        variables = get_cache_invalidating_env_vars()
        return bool(
            self.key == cache.get_cache_key(self.source, self.backend, self.options, variables)
        )

    def entry(self) -> Path | None:
        """The binary's folder in Triton's cache, if it has been built."""
        files = cache.get_cache_manager(self.hash).get_group(f"{self.source.name[:150]}.json")
        return Path(next(iter(files.values()))).parent if files else None

    def can_leave_this_process(self) -> bool:
        """Whether a worker would build the same. It lacks a program's changes to the compiler."""
        settings = knobs.compilation
        steps = vars(type(self.backend)).values()
        functions = [getattr(step, "__func__", step) for step in steps]
        homes = {f.__globals__["__name__"] for f in functions if hasattr(f, "__globals__")}
        return (
            type(self.source) is ASTSource
            and homes == {"triton.backends.nvidia.compiler"}
            and binaries_are_cached()
            and knobs.propagate_env  # or some knobs would not be in the environment
            and "manager_class" not in vars(knobs.cache)
            and not (settings.override or settings.dump_ir)
            and not getattr(self.options, "instrumentation_mode", None)
            and not getattr(knobs.runtime, "add_stages_inspection_hook", None)
        )

    def likely_cost(self) -> float:
        """Grows with the tile that each warp handles, which is what a build's time follows."""
        cost = float(self.options.num_stages or 1) ** 0.5 / self.options.num_warps
        for value in self.source.constants.values():
            cost *= value if type(value) is int and 1 < value < 2**16 else 1
        return float(cost)


class _FrontEnd:
    """Runs Triton's front end once for the configs that differ only in options it does not read.

    Why it is safe: an IR is used again only for an equal source, with equal values for every
    option that was read while it was made. ``num_warps`` and ``num_stages`` seldom are.
    """

    def __init__(self, is_current: Callable[[], bool] | None) -> None:
        self._is_current = is_current
        self._made: list[tuple[Any, dict[str, Any], str]] = []

    def ir_of(self, compilation: Compilation) -> str | None:
        """None if a global or a variable has changed, so that the key would not fit the binary."""
        if self._is_current is None:
            return self._ir_of(compilation)
        text = self._ir_of(compilation) if self._is_current() else None
        if self._is_current() and compilation.has_its_key():
            return text
        self._made.clear()
        return None

    def _ir_of(self, compilation: Compilation) -> str:
        source = compilation.source
        options = compilation.options
        backend = compilation.backend
        identity = (source.fn, source.hash(), repr(source.constants))
        for made_for, read, text in self._made:
            if made_for == identity and all(getattr(options, n) == v for n, v in read.items()):
                return text
        read = {}

        class Watched(type(options)):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                return read.setdefault(name, getattr(options, name))

        watched = object.__new__(Watched)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(watched)
        modules = backend.get_module_map()
        text = str(source.make_ir(backend.target, watched, codegen, modules, context))
        self._made.append((identity, read, text))
        return text


class WorkerBuilds:
    """Turns compilations into builds for our workers.

    Why its memo is safe: it only tells Triton's compile listener which hits were really builds.
    """

    def __init__(self, context: Context, *, in_background: bool = False) -> None:
        self.workers = Workers(context, in_background=in_background)
        self._times: Memo[Any] = context.memo()  # by hash

    def builds(
        self, compilations: Iterable[Compilation], is_current: Callable[[], bool] | None = None
    ) -> dict[Build, Compilation]:
        """One for each distinct binary, the likely slowest first.

        If they are submitted later, ``is_current`` says whether the kernel is still the same.
        """
        front_end = _FrontEnd(is_current)

        def build(each: Compilation) -> Build:
            return Build(each.hash[:32], knobs.cache.dir, lambda: self._submit(each, front_end))

        ordered = sorted(compilations, key=Compilation.likely_cost, reverse=True)
        return {build(each): each for each in ordered}

    def _submit(self, compilation: Compilation, front_end: _FrontEnd) -> Job:
        job: Job = Future()
        text = None
        if (entry := compilation.entry()) is None and compilation.can_leave_this_process():
            with contextlib.suppress(Exception):  # stock meets it again, and shows it or drops it
                text = front_end.ir_of(compilation)
        if text is None:
            job.set_result(entry)
            return job

        def finished(done: Future[Any]) -> None:
            entry = None
            with contextlib.suppress(Exception):
                if times := done.result():
                    self._times.put(compilation.hash, WorkerTimes(**dataclasses.asdict(times)))
                entry = compilation.entry()
            job.set_result(entry)

        name = compilation.source.name
        target = compilation.backend.target
        variables = {**environment(), "TRITON_CACHE_DIR": knobs.cache.dir}
        order = Order(name, text, target, vars(compilation.options), compilation.key, variables)
        self.workers.submit(order).add_done_callback(finished)
        return job

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around stock's own compiles: its listener hears of a worker's build as of a build."""
        theirs = knobs.compilation.listener

        def listener(*, metadata: dict[str, Any], **event: Any) -> None:
            if times := self._times.pop(metadata["hash"]):
                event.update(times=times, cache_hit=False)
            theirs(metadata=metadata, **event)

        if theirs:
            knobs.compilation.listener = listener
        try:
            yield
        finally:
            if knobs.compilation.listener is listener:
                knobs.compilation.listener = theirs
        self.workers.report_losses()
