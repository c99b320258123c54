"""Dynamo's internals, as this folder uses them.

A *translator* traces one Python frame. The *root* one has the frame that Dynamo is compiling, and
each function that it inlines gets another.
"""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch.utils._pytree import tree_leaves

from ..support.origins import is_compiled_call
from ..support.patching import find
from ..support.tensors import grad_fn_of
from ..tracing.skipping import WITH_ALL_THAT_IT_CALLS, set_strategy

__all__ = ["OutputGraph", "Translator"]

Unsupported = find("torch._dynamo.exc:Unsupported")
SkipFrame = find("torch._dynamo.exc:SkipFrame")

_CANNOT_RESUME = re.compile("Graph break under GenericContextWrappingVariable|graph break in loop")
_settings = find("torch._dynamo:config")
_inductor_settings = find("torch._inductor:config")
_FrameResult = find("torch._dynamo.types:ConvertFrameReturn")
_Strategy = find("torch._dynamo.types:FrameExecStrategy")  # for a frame, and for all that it calls
_Action = find("torch._dynamo.types:FrameAction")
_ONLY_ITS_GRAPHS = _Strategy(_Action.RUN_ONLY, _Action.SKIP)
_AS_USUAL = _Strategy(_Action.DEFAULT, _Action.DEFAULT)
_graphs_of = find("torch._dynamo.eval_frame:_debug_get_cache_entry_list")
_compiles_by_frame = find("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER")
_CompileContext = find("torch._guards:CompileContext")


def translators(innermost: Translator) -> list[Translator]:
    """The translators that are at work, from the root to this one."""
    found = [innermost]
    while found[-1].parent is not None:
        found.append(found[-1].parent)
    return found[::-1]


def may_break(tx: Translator) -> bool:
    """Whether a graph break is allowed here, and leaves nothing but some code uncompiled.

    Inside a checkpoint or a ``cond`` it would undo the whole of that, or be an error. A package,
    which torch's own precompile makes, has to see each break for itself.
    """
    output = tx.output
    return not (
        tx.one_graph
        or tx.error_on_graph_break
        or output.export
        or output.package is not None
        or output.current_tracer is not output.root_tracer
    )


def cause_of(error: Any) -> Any:
    """The failure behind this one, if this only says that a block or a loop cannot be resumed."""
    while _CANNOT_RESUME.search(error.msg) and isinstance(error.__context__, Unsupported):
        error = error.__context__
    return error


def breaks_inside_calls() -> bool:
    """Whether Dynamo resumes within an inlined function, and so never traces one again."""
    return bool(_settings.nested_graph_breaks)


def has_only_static_shapes() -> bool:
    """Whether the user has asked for a compile at each size, as ``dynamic=False`` does."""
    return bool(_settings.assume_static_by_default and not _settings.automatic_dynamic_shapes)


def uses_cuda_graphs(output: OutputGraph) -> bool:
    """Whether this graph's backend was asked to capture it."""
    backend = getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn)
    splitter = getattr(backend, "__self__", None)  # DDP puts its own in front
    backend = getattr(splitter, "backend_compile_fn", output.compiler_fn)
    options: dict[str, Any] = getattr(backend, "get_compiler_config", dict)()
    return bool(options.get("triton.cudagraphs", _inductor_settings.triton.cudagraphs))


def records_gradients(output: OutputGraph) -> bool:
    """Whether this graph makes a tensor that autograd will save others for."""
    calls = (node for node in output.graph.nodes if node.op.startswith("call"))
    values = tree_leaves([node.meta.get("example_value") for node in calls])
    return any(isinstance(each, Tensor) and grad_fn_of(each) is not None for each in values)


def frame_number() -> int | None:
    """Dynamo's number for the frame that is being compiled, or whose backward graph is."""
    compile_id = _CompileContext.current_compile_id()
    return compile_id.frame_id if compile_id else None


def uncount_this_compile() -> None:
    """It did not happen, so it must not bring its frame nearer to the recompile limit."""
    _compiles_by_frame[frame_number()] -= 1


def has_graphs(code: CodeType) -> bool:
    """Whether a call of this code may have run without Dynamo being asked."""
    return bool(_graphs_of(code))


def running_frames() -> Iterator[FrameType]:
    """The Python frames above this one, up to and with the nearest call of a compiled function."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame
        if is_compiled_call(frame):
            return


def not_compiled(*, ever: bool) -> Any:
    """What has Dynamo run a frame uncompiled, with all that it calls: this once, or ``ever``."""
    return _FrameResult(frame_exec_strategy=WITH_ALL_THAT_IT_CALLS, apply_to_code=ever)


def no_more_graphs() -> Any:
    """What has Dynamo use only the graphs that a frame has, and none of the frames beneath it."""
    return _FrameResult(frame_exec_strategy=_ONLY_ITS_GRAPHS)


def compile_as_usual(code: CodeType) -> None:
    set_strategy(code, _AS_USUAL)
