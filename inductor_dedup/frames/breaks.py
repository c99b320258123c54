"""The ``breaks`` stage: a graph break does not trace the model again for each enclosing frame.

Dynamo cannot resume inside a function that it has inlined. It breaks at the root frame's call
instead, and then starts afresh in that function, only to fail at the same place. With a break
after a model's layers, each wrapper around the model traces all of them.

The first failure shows the call at which each of those frames will fail. We *foresee* that, and
have Dynamo give up there at once. It then does what it would have done after failing.

Why the graphs stay stock's: a failure is foreseen only

- for the very call that failed, so with the same values;
- if its cause does not depend on which frame is the root;
- for a frame that no earlier call, and no question to ``is_compiling()``, came before;
- if the frame, as the root, makes the same calls on its way there.
"""

from __future__ import annotations

import contextlib
import contextvars
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from ..context import Context
from ..support.memo import Memo
from ..support.origins import is_compiled_call, is_users
from ..support.patching import Patches, Stock, find
from ..support.scoping import scoped
from . import dynamo
from .dynamo import OutputGraph, Translator

_TRANSLATORS = "torch._dynamo.symbolic_convert"
_Reason = find("torch._dynamo.output_graph:GraphCompileReason")
_Restart = find("torch._dynamo.exc:SpeculationRestartAnalysis")

_CALLS = {"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"}

# How Dynamo's message starts, for the failures that any root frame would meet. Others may be due
# to a value that an outer frame made, which the inner one would receive as a real object.
_IN_ANY_FRAME = (
    "Unsupported Tensor.item() call",
    "Tensor.tolist() with non-integer tensor",
    "Data dependent operator",
    "Dynamic shape operator",
    "Skip calling `torch.compiler.disable()`d function",
    "Skip inlining `torch.compiler.disable()`d function",
    "Call to `torch._dynamo.graph_break()`",
    "Attempted to call function marked as skipped",
    "logging.Logger method not supported",
    "Failed to trace builtin operator\n  Explanation: Dynamo does not know how to trace builtin "
    "operator `print`",
)
_ON_A_TENSOR = "Data-dependent branching\n", "attempted to jump with TensorVariable"
_ON_A_FUNCTION = "Unsupported hasattr call", "call_obj_hasattr AutogradFunctionVariable"


def _fails_in_any_frame(message: str) -> bool:
    return message.startswith(_IN_ANY_FRAME) or any(
        message.startswith(start) and detail in message
        for start, detail in (_ON_A_TENSOR, _ON_A_FUNCTION)
    )


@dataclass(frozen=True)
class _Failure:
    """Where one inlined frame failed."""

    code: CodeType
    calls: list[int | None]  # the offset of each that it made; the last one failed
    message: str
    stack: list[traceback.FrameSummary]  # from this frame to the cause

    def error(self) -> Any:
        error = dynamo.Unsupported(self.message)
        error.real_stack = traceback.StackSummary.from_list(self.stack)
        return error


@dataclass
class _Attempt:
    """One attempt at tracing a frame."""

    output: OutputGraph
    calls: dict[Translator, list[int | None]] = field(default_factory=lambda: defaultdict(list))
    finished: set[CodeType] = field(default_factory=set)  # of the functions that it has inlined
    has_asked: bool = False  # whether it is being compiled, which eager mode answers otherwise
    error: weakref.ref[Exception] | None = None  # the latest that left an inlined frame
    failures: list[_Failure] = field(default_factory=list)  # of that error, outermost first


@dataclass
class _Frame:
    """The frame that Dynamo is compiling."""

    foreseen: _Failure | None
    attempt: _Attempt | None = None
    has_failed_as_foreseen: bool = False
    breaks_at_a_call: bool = False  # so its bytecode makes that one call, and then resumes
    failures: list[_Failure] = field(default_factory=list)  # of the functions that it inlined

    def attempt_of(self, tx: Translator) -> _Attempt:
        if self.attempt is None or self.attempt.output is not tx.output:
            self.attempt = _Attempt(tx.output)
        return self.attempt


# Dynamo's frames lie between the start of a compile and the hooks that take part in it.
_frame: contextvars.ContextVar[_Frame | None] = contextvars.ContextVar("frame", default=None)


class _Answers(dict[Any, Any]):
    """What Dynamo answers for ``is_compiling()`` and its kind. Eager mode says no to them all."""

    def __getitem__(self, question: Any) -> Any:
        answer = super().__getitem__(question)
        if answer and (frame := _frame.get()) and frame.attempt:
            frame.attempt.has_asked = True
        return answer


@dataclass
class _Chain:
    """The failures that are still to come, in one call of the compiled function."""

    failures: list[_Failure] = field(default_factory=list)  # outermost first
    caller: CodeType | None = None  # the latest bytecode of Dynamo's that makes a failing call

    @classmethod
    def of_this_call(cls) -> _Chain:
        """It is kept in the frame of that call, so that it ends with it."""
        *_, call = dynamo.running_frames()
        return call.f_locals.setdefault(__name__, cls()) if is_compiled_call(call) else cls()

    def take(self, code: CodeType) -> _Failure | None:
        """Remove the failure of this code, with those of the frames outside it."""
        index = next((i for i, each in enumerate(self.failures) if each.code is code), None)
        if index is None:
            return None
        failure = self.failures[index]
        users = (f for f in dynamo.running_frames() if is_users(f.f_globals.get("__name__")))
        if (
            dynamo.has_graphs(code)
            and getattr(next(users, None), "f_code", None) is not self.caller
        ):
            self.failures = []  # the call that failed may have had a graph, and this be a later one
            return None
        del self.failures[: index + 1]
        return failure


class Breaks:
    """It follows every trace, but foresees nothing until the program has launched a user kernel."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("breaks")
        self._seen: Memo[bool] = context.memo()
        patches.wrap(f"{_TRANSLATORS}:InstructionTranslatorBase.speculate", self._speculate, "self")
        inlining = f"{_TRANSLATORS}:InliningInstructionTranslator.run_ctx_mgr"
        patches.wrap(inlining, self._inlining, "self")
        answers = "torch._dynamo.variables.torch:tracing_state_functions"
        patches.wrap(answers, lambda original: _Answers(original()))

    def launch(self) -> None:
        """A launch of a user kernel is being traced."""
        self._seen.put("launch", True)

    def compile_frame(self, original: Stock, code: CodeType, /, *args: Any, **kwargs: Any) -> Any:
        """Around Dynamo's compile of a frame."""
        frame = result = None
        chain = _Chain()
        if self._context.enabled() and not dynamo.breaks_inside_calls():
            with self._catch_faults():
                chain = _Chain.of_this_call()
                frame = _Frame(chain.take(code))
        try:
            with scoped(_frame, frame):
                result = original(code, *args, **kwargs)
            return result
        finally:
            if frame and (frame.failures or frame.foreseen) and self._seen.get("launch"):
                if not frame.has_failed_as_foreseen:
                    chain.failures = frame.failures
                compiled = result.guarded_code if result and frame.breaks_at_a_call else None
                chain.caller = compiled.code if compiled else None

    @contextlib.contextmanager
    def _inlining(self, original: Stock, tx: Translator) -> Iterator[None]:
        """Around the tracing of an inlined function. It adds no frame to Python's stack."""
        frame = _frame.get()
        if frame is None:
            with original(tx):
                yield
            return
        attempt = frame.attempt_of(tx)
        is_as_a_root = not attempt.has_asked and tx.f_code not in attempt.finished
        try:
            with original(tx):
                yield
        except dynamo.Unsupported as raised:
            with self._catch_faults():
                error = dynamo.cause_of(raised)
                if attempt.error is None or attempt.error() is not error:
                    attempt.error = weakref.ref(error)
                    attempt.failures = []
                # Dynamo makes a tensor of a random number, which the next frame gets as a number.
                is_certain = _fails_in_any_frame(error.msg) and not tx.output.random_calls
                if is_as_a_root and is_certain and dynamo.may_break(tx):
                    attempt.failures.insert(0, _failure_of(tx, attempt, error))
                if tx.parent.parent is None:
                    frame.failures = attempt.failures
            raise
        finally:
            attempt.finished.add(tx.f_code)
            attempt.calls.pop(tx, None)

    def _speculate(self, original: Stock, tx: Translator) -> Any:
        """Dynamo is about to trace an instruction that it could break the graph at."""
        speculation = original(tx)
        frame = _frame.get()
        if frame is not None and _is_at_a_call(tx):
            with self._catch_faults():
                frame.attempt_of(tx).calls[tx].append(tx.current_instruction.offset)
                if tx.parent is None:
                    self._at_roots_call(frame, tx, speculation)
        return speculation

    def _at_roots_call(self, frame: _Frame, tx: Translator, speculation: Any) -> None:
        attempt = frame.attempt_of(tx)
        attempt.failures.clear()  # the trace goes on, so Dynamo has found a way round them
        failure = frame.foreseen
        is_due = failure is not None and attempt.calls[tx] == failure.calls
        if failure and is_due and dynamo.may_break(tx) and not speculation.failed(tx):
            _fail(tx, speculation, failure)
            frame.has_failed_as_foreseen = True
            self._context.ledger.avoid("failing_traces")
        frame.breaks_at_a_call = speculation.failed(tx)


def _is_at_a_call(tx: Translator) -> bool:
    return tx.current_instruction.opname in _CALLS


def _failure_of(tx: Translator, attempt: _Attempt, error: Any) -> _Failure:
    """If it did not fail at a call, no root frame's calls will match."""
    calls = attempt.calls[tx] if _is_at_a_call(tx) else []
    depth = len(dynamo.translators(tx)) - 1
    return _Failure(tx.f_code, calls, error.msg, list(error.real_stack)[depth:])


def _fail(tx: Translator, speculation: Any, failure: _Failure) -> None:
    """Have the root frame's next call fail, without tracing it."""
    can_resume = tx.should_compile_partial_graph() and not tx.maybe_has_backedge()
    if can_resume and not tx.active_generic_context_managers:
        # Stock would note the break and trace the frame up to here again. We are here already.
        error = failure.error()
        error.remove_from_stats()
        error.add_to_stats("graph_break")
        speculation.reason = _Reason(error.msg, error.real_stack)
        with contextlib.suppress(_Restart):
            speculation.fail_and_restart_analysis(tx.error_on_graph_break)
        return

    def call_function(*args: Any, **kwargs: Any) -> NoReturn:
        raise failure.error()

    tx.call_function = call_function  # this translator traces nothing after the error
