"""Decides, for each frame, between a stored trace and Dynamo. It also tells the report."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from ..caches.keys import Keys
from ..context import Context
from ..reporting.frames import frame_of
from ..store import files, overlay, traces
from ..store.reading import RecordError
from ..store.traces import Shelf
from ..support.memo import Memo
from ..support.patching import Patches, Stock, find
from ..support.scoping import scoped
from . import fence, folding, graphs, guards, keeping, recording, reusing
from .calls import Call
from .codes import Codes
from .keeping import Before, Kept
from .reasons import CannotKeepError, ChangedError
from .recording import Recording
from .reusing import Match
from .stored import Learner

_Unsupported = find("torch._dynamo.exc:Unsupported")
_inductor = find("torch._inductor:config")


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """What we make here is soon freed, but would bring on a collection of the whole heap."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass
class _Frame:
    """A frame whose trace may be stored."""

    call: Call
    learner: Learner | None
    shelf: Shelf
    before: Before
    result: Any = None  # if a stored trace has served
    compared_with: tuple[Path, dict[str, str | None]] | None = None  # one that would have served


class Traces:
    """Attached under ``traces="reuse"`` and ``"verify"``."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("traces")
        self._codes = Codes(context, patches)
        # By the id of a frame's code, and a path: Dynamo has that trace, and it did not fit.
        self._in_use: Memo[CodeType] = context.memo()
        recording.watch(patches)
        folding.watch(patches)
        guards.watch(patches)
        graphs.watch(patches, self._catch_faults)
        self._hashing = fence.start_hashing()

    def compile_frame(
        self, keys: Keys, learner: Learner | None, original: Stock, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Around Dynamo's compile of a frame."""
        code = args[0]
        recording.refuse("another frame is compiled while it is traced")
        frame = None
        with scoped(recording.current, None), self._working(code):
            if frame := self._frame(Call.of(*args, **kwargs), keys, learner):
                self._try_the_stored(frame)
        if frame and frame.result is not None:
            return frame.result
        trace = Recording(frame.call.assumptions.from_the_start()) if frame else None
        faults = self._context.faults.count
        result = None
        try:
            with scoped(recording.current, trace):
                result = original(*args, **kwargs)
            return result
        except _Unsupported as error:
            if frame and frame.call.survives_a_failure:
                result = reusing.result_behind(error)
            raise
        finally:
            if frame and trace and result is not None:
                if self._context.faults.count != faults:  # so that the user is told again
                    trace.refusals.append("it drew a warning from the plug-in")
                with scoped(recording.current, None), self._working(code):
                    self._keep(frame, trace, result)

    @contextlib.contextmanager
    def _working(self, code: CodeType) -> Iterator[None]:
        """Around our own work on a frame. Whatever goes wrong in it, Dynamo does the frame."""
        if not self._context.enabled():
            yield
            return
        start = time.perf_counter()
        with self._context.observer.part("traces"), self._catch_faults(), _without_collecting():
            try:
                yield
            except CannotKeepError as reason:
                self._note(code, not_stored_because=str(reason))
            self._note(code, seconds=time.perf_counter() - start)

    def _note(self, code: CodeType, **news: Any) -> None:
        self._context.ledger.frames.add(frame_of(code, **news))

    def _frame(self, call: Call, keys: Keys, learner: Learner | None) -> _Frame | None:
        if not self._context.enabled() or call.is_refused_by_stock:
            return None
        for reason in call.obstacles():
            raise CannotKeepError(reason)
        with _inductor.patch(call.backend.config):
            if (plug_in := keys.ours()) is None:  # `options=` has switched it off
                return None
        self._hashing.join()
        around = fence.surroundings(call, self._codes, self._context)
        tree = overlay.writable_tree(self._context.settings.cache_dir)
        folder = tree.traces / fence.folder_name(call, self._codes, plug_in)
        shelf = Shelf(folder, fence.hint(call, around))
        before = Before(
            around, keeping.history(call, learner), graphs.TableSize(), graphs.attention_order()
        )
        return _Frame(call, learner, shelf, before)

    def _try_the_stored(self, frame: _Frame) -> None:
        reasons = []
        code = frame.call.code
        for path in frame.shelf.paths():
            if self._in_use.get((id(code), path)):
                continue
            try:
                if (content := traces.read(path)) is not None:
                    self._try(frame, path, content)
                    self._in_use.put((id(code), path), code)
                    files.touch(path)
                    return
            except (ChangedError, CannotKeepError) as reason:
                reasons.append(str(reason))
            except RecordError as error:
                self._context.faults.warn_once("traces", f"skipped {path}: {error}")
                traces.remove(path)
        if reasons:
            self._note(code, traced_because=reasons[0])

    def _try(self, frame: _Frame, path: Path, content: bytes) -> None:
        match = Match.of(content, frame.call, self._codes, frame.before)
        if self._context.settings.traces == "verify":
            match.check()
            frame.compared_with = path, match.outcome.summary
            return
        with self._context.observer.publishing_afterwards():
            frame.result = match.use(frame.learner)
            self._note(frame.call.code, reused=1)

    def _keep(self, frame: _Frame, trace: Recording, result: Any) -> None:
        lesson = frame.learner.lesson() if frame.learner else None
        try:
            kept = keeping.keep(frame.call, self._codes, trace, result, frame.before, lesson)
        except CannotKeepError as reason:
            self._compare(frame, None, f"a fresh one cannot be stored: {reason}")
            raise
        self._compare(frame, kept.summary, "")
        code = frame.call.code
        if kept.graph is None or kept.graph.is_cached:
            self._store(code, frame.shelf, kept)
        else:
            self._context.ledger.frames.awaiting_cache(code, +1)
            kept.graph.when_cached = functools.partial(self._store_late, code, frame.shelf, kept)

    def _store_late(self, code: CodeType, shelf: Shelf, kept: Kept) -> None:
        self._context.ledger.frames.awaiting_cache(code, -1)
        self._store(code, shelf, kept)

    def _compare(self, frame: _Frame, fresh: dict[str, str | None] | None, why_not: str) -> None:
        if frame.compared_with is None:
            return
        path, stored = frame.compared_with
        code = frame.call.code
        self._note(code, verified=1)
        if fresh != stored:
            parts = [part for part in stored if fresh and stored[part] != fresh[part]]
            why = f"a fresh one differs in its {' and '.join(parts)}" if fresh else why_not
            self._note(code, stale_because=why)
            traces.remove(path)
            name = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
            self._context.faults.warn_once("traces", f"the trace of {name} was stale: {why}", name)

    def _store(self, code: CodeType, shelf: Shelf, kept: Kept) -> None:
        if kept.graph and (obstacle := kept.graph.obstacle):
            self._note(code, not_stored_because=obstacle)
            return
        try:
            overlay.writable_tree(self._context.settings.cache_dir).mend()  # for `clean`
            shelf.write(kept.name, kept.as_bytes())
        except RecordError as error:
            self._note(code, not_stored_because=str(error))
        except OSError as error:
            self._context.faults.warn_once("traces", f"cannot store traces: {error}")
        else:
            self._in_use.put((id(code), shelf.path_of(kept.name)), code)
            self._note(code, stored=1)
