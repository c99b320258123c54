"""The ``loops`` stage: code that only launches kernels is not compiled again for each length.

Dynamo unrolls a loop, so a loop over chunks costs a long compile for each number of chunks. There
is seldom anything to fuse between its matmuls and kernels. Two rules leave such code to eager mode:

1. An ``autograd.Function`` that Dynamo cannot trace whole runs as its author wrote it. That is
   decided at its first fragment that launches a kernel. It stays compiled under CUDA graphs, or if
   it has much to fuse, unless the number of trips in one of its loops then changes.
2. Any other loop that has forced one recompile by its number of trips gets a graph break.
"""

from __future__ import annotations

import contextvars
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from ..context import Context
from ..mends.eager_launches import hide_from_dynamo
from ..support.memo import Memo
from ..support.patching import Patches, Stock
from ..support.scoping import scoped
from ..tracing.launch import TracedLaunch
from . import dynamo
from .dynamo import OutputGraph
from .functions import Function, Functions
from .fusion import traffic_of
from .trips import Run, Site, Trips

COMPILED_TRIP_COUNTS = 2  # of a loop outside a Function, as for training and for evaluation


@dataclass
class _Loop:
    """What is known of one site in the traces of one frame."""

    trip_counts: set[frozenset[int]] = field(default_factory=set)  # those of each trace
    rereads_inputs: bool = False
    is_left_out: bool = False


@dataclass
class _Frame:
    """The frame that Dynamo is compiling."""

    code: CodeType
    function: Function | None
    trips: Trips | None = None  # None until it launches a kernel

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
    """Its memos decide only what is compiled, so a wrong entry costs time and changes no result."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("loops")
        self._functions = Functions(context.memo())
        self._loops: Memo[_Loop] = context.memo()  # by the root frame's code, and the site

    def compile_frame(self, original: Stock, code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
        """Around Dynamo's compile of a frame."""
        frame = None
        if self._context.enabled():
            with self._catch_faults():
                _, arguments, *_ = args  # after the frame's globals
                frame = _Frame(code, self._functions.around(code, arguments))
        if frame is None or not frame.runs_as_written:
            with scoped(_frame, frame):
                result = original(code, *args, **kwargs)
            if frame is None or not frame.runs_as_written:
                return result
        return dynamo.not_compiled(ever=frame.is_forward)

    def launch(self, launch: TracedLaunch) -> None:
        """Dynamo is tracing a launch."""
        frame, tx = _frame.get(), launch.tx
        if frame is None or tx is None or not dynamo.may_break(tx):
            return
        must_break = False
        with self._catch_faults():
            if frame.trips is None or frame.trips.output is not tx.output:
                frame.trips = Trips(tx.output)
            is_looping = frame.trips.note_launch(tx)
            if is_looping and frame.function and not frame.is_forward:
                self._judge(frame.function, tx.output)  # now, before the loop is unrolled
            loops = (self._loops.get((frame.code, Site.of(t))) for t in dynamo.translators(tx))
            must_break = any(loop and loop.is_left_out for loop in loops)
        if frame.runs_as_written:
            _give_up()
        if must_break:
            hide_from_dynamo(launch.kernel)
            raise dynamo.Unsupported(
                "inductor_dedup leaves this loop of launches uncompiled, because each number of "
                "trips would compile it again"
            )

    def end_of_graph(self, output: OutputGraph, *, at_break: bool) -> None:
        """Dynamo has traced all that it can of a frame, and is about to compile it."""
        frame = _frame.get()
        if frame is None or not dynamo.may_break(output.root_tx):
            return
        function = None if frame.is_forward and not at_break else frame.function
        trips = frame.trips if frame.trips and frame.trips.output is output else None
        must_restart = False
        with self._catch_faults():
            if function and trips:
                self._judge(function, output)
            elif function and function.is_compiled is None:
                function.traffic += traffic_of(output.graph.nodes)
            if trips and not dynamo.has_only_static_shapes():
                for site, runs in trips.by_site().items():
                    must_restart |= self._compare_trips(frame.code, function, site, runs)
        if frame.runs_as_written:
            _give_up()
        if must_restart:
            raise dynamo.TraceAfresh(restart_reason="a loop of launches has another length")

    def _judge(self, function: Function, output: OutputGraph) -> None:
        """Decide whether a Function that launches kernels is worth compiling, if that is open."""
        if function.is_compiled is None:
            traffic = function.traffic + traffic_of(output.graph.nodes)
            function.is_compiled = traffic.is_worth_compiling or dynamo.uses_cuda_graphs(output)
            if not function.is_compiled:
                self._run_as_written(function, "it has little to fuse")

    def _run_as_written(self, function: Function, why: str) -> None:
        function.is_compiled = False
        because = f"Dynamo cannot trace {function.name} whole, and {why}"
        for code in filter(None, (function.forward, function.backward)):
            dynamo.never_compile(code)
        self._context.ledger.frames.left_uncompiled(function.forward, because)

    def _compare_trips(
        self, root: CodeType, function: Function | None, site: Site, runs: list[Run]
    ) -> bool:
        """Note this trace's trips at a site. Returns whether it now gets a graph break."""
        if (loop := self._loops.get((root, site))) is None:
            self._loops.put((root, site), loop := _Loop())
        loop.trip_counts.add(frozenset(run.trips for run in runs))
        loop.rereads_inputs |= any(run.rereads_inputs for run in runs)
        allowed = 1 if function else COMPILED_TRIP_COUNTS
        if loop.is_left_out or not loop.rereads_inputs or len(loop.trip_counts) <= allowed:
            return False
        why = f"the loop around {site.code.co_name}'s line {runs[0].line} varies in length"
        if function:
            self._run_as_written(function, why)
            return False
        # After the break, Dynamo starts again in each function on the way to the loop.
        for caller in {code for run in runs for code in run.callers}:
            self._loops.put((caller, site), _Loop(is_left_out=True))
        self._context.ledger.frames.left_uncompiled(site.code, why)
        return True


def _give_up() -> NoReturn:
    raise dynamo.SkipFrame("inductor_dedup runs this autograd.Function as written")
