"""The ``loops`` stage: code that only launches kernels is not compiled again for each length.

Dynamo unrolls a loop, so a loop over chunks costs a long compile for each number of chunks. There
is seldom anything to fuse between its matmuls and kernels. Two rules leave such code to eager mode:

1. An ``autograd.Function`` that Dynamo cannot trace whole runs as its author wrote it. That is
   decided at its first fragment that launches a kernel. If it has much to fuse it stays compiled,
   unless the number of trips in one of its loops then changes.
2. Any other frame without a graph break gets no more graphs, once a loop that is most of it has
   forced one recompile.

Neither applies under CUDA graphs, which replay such a loop faster than Python can run it.

Why it is safe: uncompiled code is the program as it was written. But a checkpoint around a compiled
function runs it twice, and needs it to save the same tensors both times. So a call that has had a
graph must keep it, and one that had none must get none. Rule 2 leaves each graph in use and
compiles nothing beneath the frame. Rule 1 drops only graphs that save nothing.
"""

from __future__ import annotations

import contextvars
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ..context import Context
from ..reporting import advice
from ..support.memo import Memo
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from ..tracing.launch import translator_at_work
from ..tracing.skipping import never_compile
from . import dynamo
from .dynamo import OutputGraph, Translator
from .functions import Function, Functions
from .fusion import Traffic, traffic_of
from .trips import Run, Site, Trips

COMPILED_TRIP_COUNTS = 2  # of a loop outside a Function, as for training and for evaluation
MOST_OF_A_FRAME = 0.5  # of its graph's nodes


@dataclass
class _Loop:
    """What is known of one site in the traces of one frame."""

    trip_counts: set[frozenset[int]] = field(default_factory=set)  # those of each trace
    rereads_inputs: bool = False


@dataclass
class Lesson:
    """What one trace has added to this stage's knowledge. A stored trace teaches it again."""

    loops: dict[str, _Loop] = field(default_factory=dict)  # by the name of the site
    is_broken: bool = False
    traffic: Traffic = field(default_factory=Traffic)  # of a Function, before its first launch
    is_judged: bool = False  # the Function has launched a kernel
    saves_tensors: bool = False
    as_written_because: str | None = None
    closed_because: str | None = None


@dataclass
class _Frame:
    """The frame that Dynamo is compiling."""

    code: CodeType
    function: Function | None
    trips: Trips | None = None  # None until it launches a kernel
    has_enough_graphs: bool = False
    lesson: Lesson = field(default_factory=Lesson)

    @property
    def is_forward(self) -> bool:
        """If so, it may yet trace whole. Any other frame of a Function is a fragment."""
        return self.function is not None and self.function.forward is self.code

    @property
    def runs_as_written(self) -> bool:
        return self.function is not None and self.function.runs_as_written


# Dynamo's frames lie between the start of a compile and the hooks that take part in it.
_frame: contextvars.ContextVar[_Frame | None] = contextvars.ContextVar("frame", default=None)


class Loops:
    """Losing an entry of its memos costs a compile, and changes no result."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("loops")
        self._functions = Functions(context.memo())
        self._loops: Memo[dict[str, _Loop]] = context.memo()  # by the root frame's code
        self._closed: Memo[CodeType] = context.memo()  # the frames that get no more graphs
        self._broken: Memo[bool] = context.memo()  # by code: a graph of it calls a compiled rest
        patches.wrap_untraced("torch._dynamo.eval_frame:optimize_assert", self._wants_fullgraph)

    def _wants_fullgraph(self, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """The program asks for a whole graph, which a closed frame would never reach Dynamo for.

        Any other call of that frame closes it again.
        """
        for _, code in self._closed.items():
            dynamo.compile_as_usual(code)
        return original(*args, **kwargs)

    def compile_frame(self, original: Stock, code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
        """Around Dynamo's compile of a frame."""
        frame = None
        if self._context.enabled():
            with self._catch_faults():
                _, arguments, _, _, _, is_fullgraph, *_ = args
                frame = _Frame(code, self._functions.around(code, arguments))
                frame.has_enough_graphs = not is_fullgraph and bool(self._closed.get(id(code)))
        if frame and frame.has_enough_graphs:
            dynamo.uncount_this_compile()
            return dynamo.no_more_graphs()
        if frame and frame.runs_as_written:  # in the rest of the call that decided so
            dynamo.uncount_this_compile()
            return dynamo.not_compiled(ever=frame.is_forward)
        with scoped(_frame, frame):
            result = original(code, *args, **kwargs)
        if frame and frame.runs_as_written:
            return dynamo.not_compiled(ever=frame.is_forward)
        if frame and frame.has_enough_graphs:
            self._closed.put(id(code), code)
            return dynamo.no_more_graphs()
        return result

    def knowledge(self) -> object:
        """What a decision to leave this frame uncompiled rests on, besides the frame's trace."""
        if (frame := _frame.get()) is None:
            return None
        function = frame.function and (frame.function.is_compiled, frame.function.saves_tensors)
        loops = (self._loops.get(frame.code) or {}).items()
        counts = sorted((site, len(loop.trip_counts)) for site, loop in loops)
        return function, self._broken.get(frame.code), counts

    def lesson(self) -> Lesson | None:
        """What the trace of this frame has taught."""
        return frame.lesson if (frame := _frame.get()) else None

    def learn(self, lesson: Lesson) -> None:
        """A stored trace stands in for this frame's."""
        if (frame := _frame.get()) is None:
            return
        if lesson.is_broken:
            self._broken.put(frame.code, True)
        for site, loop in lesson.loops.items():
            self._count_of_lengths(frame.code, site, loop)
        if lesson.closed_because:
            self._close(frame, lesson.closed_because)
        if function := frame.function:
            function.traffic += lesson.traffic
            function.is_compiled = True if lesson.is_judged else function.is_compiled
            if lesson.as_written_because:
                self._run_as_written(frame, function, lesson.as_written_because)
            function.saves_tensors |= lesson.saves_tensors

    def launch(self, tx: Translator | None) -> None:
        """A launch is being traced: by that translator, or in the body of a ``triton_op``."""
        frame = _frame.get()
        if frame is None or (at := tx or translator_at_work()) is None:
            return
        with self._catch_faults():
            if frame.trips is None or frame.trips.output is not at.output:
                frame.trips = Trips(at.output)
            is_looping = frame.trips.note_launch(at)
            is_a_fragment = tx is not None and not frame.is_forward and dynamo.may_break(tx)
            if is_looping and is_a_fragment and frame.function:
                self._judge(frame, frame.function, at.output)  # before the loop is unrolled
        if frame.runs_as_written and tx is not None:
            raise dynamo.SkipFrame("inductor_dedup runs this autograd.Function as written")

    def end_of_graph(self, output: OutputGraph, *, at_break: bool) -> None:
        """Dynamo has traced all that it can of a frame, and is about to compile it."""
        frame = _frame.get()
        if frame is None or not dynamo.may_break(output.root_tx):
            return
        function = None if frame.is_forward and not at_break else frame.function
        trips = frame.trips if frame.trips and frame.trips.output is output else None
        with self._catch_faults():
            if at_break:
                frame.lesson.is_broken = True
                self._broken.put(frame.code, True)
            if function and trips:
                self._judge(frame, function, output)
            elif function and function.is_compiled is None:
                frame.lesson.traffic = traffic_of(output.graph.nodes)
                function.traffic += frame.lesson.traffic
            if trips and not dynamo.has_only_static_shapes() and not frame.runs_as_written:
                for site, runs in trips.by_site().items():
                    allowed = 1 if function else COMPILED_TRIP_COUNTS
                    counts = frozenset(run.trips for run in runs)
                    loop = _Loop({counts}, any(run.rereads_inputs for run in runs))
                    frame.lesson.loops[site.name] = loop
                    if self._count_of_lengths(frame.code, site.name, loop) > allowed:
                        self._varies(frame, function, trips, site, runs)
            if frame.function and not frame.runs_as_written:
                frame.lesson.saves_tensors = dynamo.records_gradients(output)
                frame.function.saves_tensors |= frame.lesson.saves_tensors
        if frame.runs_as_written or frame.has_enough_graphs:
            raise dynamo.SkipFrame("inductor_dedup leaves these launches uncompiled")

    def _judge(self, frame: _Frame, function: Function, output: OutputGraph) -> None:
        """Decide whether a Function that launches kernels is worth compiling, if that is open."""
        frame.lesson.is_judged = True
        if function.is_compiled is None:
            function.is_compiled = True
            traffic = function.traffic + traffic_of(output.graph.nodes)
            if not (traffic.is_worth_compiling or dynamo.uses_cuda_graphs(output)):
                self._run_as_written(frame, function, "it has little to fuse")

    def _run_as_written(self, frame: _Frame, function: Function, why: str) -> None:
        if function.saves_tensors:
            return
        function.is_compiled = False
        frame.lesson.as_written_because = why
        for code in filter(None, (function.forward, function.backward)):
            never_compile(code)
        because = f"Dynamo cannot trace {function.name} whole, and {why}"
        self._context.ledger.frames.left_uncompiled(function.forward, because)

    def _count_of_lengths(self, root: CodeType, site: str, news: _Loop) -> int:
        """Note this trace's trips at a site. Returns how many kinds of trace it has forced."""
        if (loops := self._loops.get(root)) is None:
            self._loops.put(root, loops := {})
        loop = loops.setdefault(site, _Loop())
        loop.trip_counts |= news.trip_counts
        loop.rereads_inputs |= news.rereads_inputs
        return len(loop.trip_counts) if loop.rereads_inputs else 0

    def _varies(
        self, frame: _Frame, function: Function | None, trips: Trips, site: Site, runs: list[Run]
    ) -> None:
        """A loop has forced more compiles than it may."""
        place = f"{site.code.co_filename}:{runs[0].line}"
        why = f"the loop around {place} varies in length"
        is_most = trips.share_of_the_graph(runs) >= MOST_OF_A_FRAME
        is_replayed = dynamo.uses_cuda_graphs(trips.output)
        may_close = is_most and not self._broken.get(frame.code) and not is_replayed
        if function and not is_replayed:
            self._run_as_written(frame, function, why)
        elif may_close and not traffic_of(trips.output.graph.nodes).is_worth_compiling:
            self._close(frame, why)
        else:
            text = advice.varying_loop(site.code.co_name, place)
            self._context.ledger.advise(f"loop {place}", text)

    def _close(self, frame: _Frame, why: str) -> None:
        frame.has_enough_graphs = True
        frame.lesson.closed_because = why
        because = f"{why}, so new lengths run eagerly"
        self._context.ledger.frames.left_uncompiled(frame.code, because)
