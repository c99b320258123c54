"""The moments that several stages act at. One wrapper sits on each, and calls them in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from .caches import keys
from .support import imports
from .support.patching import Patches, Stock, Wrapper
from .support.scoping import scoped
from .tracing import declarations, naming
from .tracing.launch import TracedLaunch
from .wiring import Wiring

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.functions import TritonKernelVariable
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier
    from triton.runtime.jit import JITFunction


_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"


def wrap_launches(context: Wiring, patches: Patches) -> None:
    """Act each time that Dynamo, or the body of a ``triton_op``, traces ``kernel[grid](...)``."""
    stages = context.attached

    def launch(
        original: Stock,
        hopifier: TritonHOPifier,
        variable: TritonKernelVariable,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tx: InstructionTranslator | None,
    ) -> Any:
        traced = TracedLaunch(hopifier, variable, args, kwargs, tx)
        with ExitStack() as stack:
            if context.enabled():
                stack.enter_context(context.ledger.timing("trace"))
                if stages.breaks:
                    stages.breaks.launch()
                if stages.loops:
                    stages.loops.launch(tx)
                if stages.compile:
                    stages.compile.start_workers(tx)
                if stages.shapes:
                    stages.shapes()
                if stages.launches:
                    args, kwargs = stages.launches(traced)
                if stages.hazards:
                    stages.hazards(dataclasses.replace(traced, args=args, kwargs=kwargs))
            if stages.grids:
                stack.enter_context(stages.grids.one_launch())
            if "define" in context.active:  # whatever the flag says: `options=` may yet turn it on
                stack.enter_context(declarations.tracing(variable, context.fault_catcher("define")))
            return original(hopifier, variable, args, kwargs, tx)

    path = "torch._higher_order_ops.triton_kernel_wrap:TritonHOPifier.call_triton_kernel"
    patches.wrap(path, launch, "self", "variable", "args", "kwargs", "tx")


def wrap_analyses(context: Wiring, patches: Patches) -> None:
    """Act each time that torch asks which pointers a launch writes."""
    # Imported here, so that a torch which breaks one of them spares the other hooks.
    from .mends import failed_analysis, hidden_stores
    from .mends.scalars.analysis import renumber, take_positions
    from .tracing.analysis_calls import AnalysisCall, intercept_analysis

    stages = context.attached

    def analyse(call: AnalysisCall) -> Any:
        if not context.enabled():
            return call.stock()
        written = stages.analyse.written(call) if stages.analyse else call.stock()
        return failed_analysis.completed(call, written) if "define" in context.active else written

    def parse(original: Stock, module: Any) -> Any:
        positions = take_positions()
        functions = original(module)
        if context.enabled() and "define" in context.active:
            hidden_stores.add_to(functions, module)  # if it fails, torch counts all as written
        if positions:
            renumber(functions, positions)
        return functions

    intercept_analysis(patches, analyse)
    path = "torch._higher_order_ops.triton_kernel_wrap:ttir_to_functions"
    patches.wrap(path, parse, "ttir_module")


def wrap_kernel_texts(context: Wiring, patches: Patches) -> None:
    """Act each time that torch asks for a kernel's text with that of its helpers and globals."""
    # Imported here, so that a torch which breaks one of them spares the other hooks.
    from .mends import compiler_options
    from .tracing.kernel_source import SOURCE_WITH_HELPERS

    stages = context.attached

    def text(original: Stock, kernel: JITFunction, *more: Any, **named: Any) -> Any:
        epilogue = next(iter((*more, *named.values())), None)

        def stock() -> Any:
            if stages.analyse and not epilogue:
                return stages.analyse.closure(kernel, lambda: original(kernel))
            return original(kernel, *more, **named)

        if stages.names and context.enabled():
            whole = stages.names.text(kernel, epilogue[1] if epilogue else None, stock)
        else:
            whole = stock()
        return compiler_options.with_handover(whole)

    patches.wrap(SOURCE_WITH_HELPERS, text, "kernel")


def wrap_donations(context: Wiring, patches: Patches) -> None:
    """Act when AOTAutograd lists the saved tensors that a backward graph may overwrite."""

    def collect(original: Stock, forward: GraphModule, backward: GraphModule, metadata: Any) -> Any:
        donated = original(forward, backward, metadata)
        # Imported only if the stage is on, so that a torch which breaks one spares the other.
        if "saved" in context.active and context.enabled():
            from .mends.saved.donations import safe_for_copies_and_regions

            donated = safe_for_copies_and_regions(donated, backward)
        if "views" in context.active:
            from .mends.views.donations import without_written_inputs

            donated = without_written_inputs(donated, forward, metadata)
        return donated

    path = "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs"
    patches.wrap(path, collect, "fw_module", "bw_module", "fw_metadata")


def wrap_subgraphs(context: Wiring, patches: Patches) -> None:
    """Act at each call of a region or a shared layer, and before any subgraph is lowered."""

    def act(name: str, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        wrappers = []
        # Imported only if the stage is on, so that a torch which breaks one spares the other.
        if "layers" in context.active:
            from .layers import lowering

            wrappers.append(getattr(lowering, name))
        if "views" in context.active and context.enabled():
            from .mends.views import subgraph_results

            wrappers.append(getattr(subgraph_results, name))
        return _inside(wrappers, original)(*args, **kwargs)

    path = "torch._higher_order_ops.invoke_subgraph:InvokeSubgraphHOP.__call__"
    patches.wrap(path, functools.partial(act, "call_subgraph"), "self", "subgraph", "identifier")
    path = "torch._inductor.graph:GraphLowering.make_subgraph"
    patches.wrap(path, functools.partial(act, "make_subgraph"), "self", "gm")


def extend_cache_keys(context: Wiring, patches: Patches) -> None:
    """Act each time that torch makes a graph's cache key."""
    stages = context.attached

    def behind_ops(details: object, gm: GraphModule) -> list[str] | None:
        return stages.op_keys.facts(details, gm) if stages.op_keys else []

    stages.keys = keys.Keys(context, patches, behind_ops)


def _inside(wrappers: list[Wrapper | None], function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` within the wrappers of the stages that are on, the first outermost."""
    for wrapper in filter(None, reversed(wrappers)):
        function = functools.partial(wrapper, function)
    return function


def wrap_frames(context: Wiring, patches: Patches) -> None:
    """Act around Dynamo's compile of each frame."""
    stages = context.attached

    def compile_frame(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        loops, costs, breaks = (
            each.compile_frame if each else None
            for each in (stages.loops, stages.costs, stages.breaks)
        )
        traces = None
        if stages.traces and stages.keys:
            traces = functools.partial(stages.traces.compile_frame, stages.keys, stages.loops)
        with context.observer.part("dynamo"):
            return _inside([loops, traces, costs, breaks, stages.stack], original)(*args, **kwargs)

    parameters = ("code", "globals", "locals", "builtins", "closure", "compiler_fn", "one_graph")
    patches.wrap("torch._dynamo.convert_frame:_compile", compile_frame, *parameters)


def wrap_graphs(context: Wiring, patches: Patches) -> None:
    """Act when Dynamo has traced all that it can of a frame, and compiles that."""
    stages = context.attached

    def compile_subgraph(
        original: Stock, output: OutputGraph, /, tx: Any, reason: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if stages.loops:
            stages.loops.end_of_graph(output, at_break=reason.graph_break)
        result = original(output, tx, reason, *args, **kwargs)
        if stages.costs:
            stages.costs.end_of_graph(output, reason)
        return result

    path = "torch._dynamo.output_graph:OutputGraph.compile_subgraph"
    patches.wrap(path, compile_subgraph, "self", "tx", "reason")


def wrap_compiles(
    context: Wiring, patches: Patches, using_tree: Callable[[], AbstractContextManager[Any]]
) -> None:
    """Act around each graph's compile, hits in either cache and backward graphs too."""
    stages = context.attached

    def compile_graph(part: str, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with context.observer.part(part), ExitStack() as stack:
            if stages.views:
                stack.enter_context(stages.views())
            stack.enter_context(context.observer.publishing_afterwards())
            stack.enter_context(using_tree())
            stack.enter_context(scoped(naming.graph, next(iter(args), None)))
            stack.enter_context(keys.checking_hits())
            return original(*args, **kwargs)

    def whole(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        compile_it = functools.partial(compile_graph, "aot_autograd", original)
        return _inside([stages.stack], compile_it)(*args, **kwargs)

    def lowered(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        compile_it = functools.partial(compile_graph, "inductor", original)
        costs = stages.costs.compile_graph if stages.costs else None
        return _inside([costs, stages.stack, stages.layers], compile_it)(*args, **kwargs)

    # `standalone_compile` enters the first without Dynamo, and a backward graph only the second.
    patches.wrap("torch._inductor.compile_fx:compile_fx", whole)
    patches.wrap("torch._inductor.compile_fx:_compile_fx_inner", lowered)


def time_phases(context: Wiring, patches: Patches) -> None:
    """Time the parts of a cold start that no stage has a hand in. None runs in a warm step.

    The module of CUDA graphs belongs to the thread that imports it. On torch 2.11 no other
    thread can use it, and that thread's end frees its state twice. So ``install`` never imports it.
    Its names are looked up now if it is there, and otherwise as soon as torch has imported it.
    """

    def timed(part: str, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with context.observer.part(part):
            return original(*args, **kwargs)

    @functools.cache
    def time_cuda_graphs() -> None:
        with context.faults.catching("phases"):
            for method in ("run_eager", "record_function"):
                path = f"{_CUDA_GRAPHS}:CUDAGraphTreeManager.{method}"
                later.wrap(path, functools.partial(timed, "cuda_graphs"))

    def prepare_cuda_graph(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        run = original(*args, **kwargs)
        if imports.is_imported(_CUDA_GRAPHS):
            time_cuda_graphs()
        return run

    later = patches.enter_context(Patches())
    if imports.is_imported(_CUDA_GRAPHS):
        time_cuda_graphs()
    patches.wrap("torch._inductor.compile_fx:cudagraphify", prepare_cuda_graph)
    wait = "torch._inductor.async_compile:AsyncCompile.wait"
    patches.wrap(wait, functools.partial(timed, "building"))
