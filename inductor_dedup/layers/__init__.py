"""The ``layers`` stage: AOTAutograd and Inductor compile each distinct layer of a graph once.

In order: ``finding`` chooses the pieces of Dynamo's graph, and ``folding`` puts a call in the place
of each. ``calls`` traces a piece when it is first called, and ``lowering`` gives it to Inductor as
a subgraph.
"""

from __future__ import annotations

import contextvars
from collections import Counter
from typing import Any

from torch.fx import Graph, GraphModule

from ..context import Context
from ..support.patching import Patches, Wrapper, find
from ..support.scoping import scoped
from ..tracing import graphs
from . import conditions, lowering, passes, tracing
from .calls import Caller, core_op
from .finding import repeats, roles
from .finding.cuts import find_cuts
from .finding.descriptions import UnshareableError
from .finding.steps import Steps
from .folding import fold

_WHOLE, _PIECE = "the whole graph", "a repeated layer"
_compiling: contextvars.ContextVar[_Compile | None] = contextvars.ContextVar("layers", default=None)


class _Compile:
    """One graph's way through AOTAutograd. It is folded only if it is not in the cache."""

    def __init__(self, context: Context, gm: GraphModule, options: dict[str, Any]) -> None:
        self.gm, self.caller, self._context = gm, Caller(options), context
        self.apart: Counter[str] = Counter()
        self.folded: Graph | None = None
        self.planned = self.reached_inductor = False

    def graph_to_run(self) -> Graph | None:
        if not self.planned:
            self.planned = True
            with self._context.faults.catching("layers"):
                try:
                    self.folded = self._fold()
                except UnshareableError as why:
                    self.apart[f"{_WHOLE}: {why}"] += 1
        self.caller.start_run()
        return self.folded

    def _fold(self) -> Graph | None:
        steps = Steps(self.gm)
        if not repeats.could_pay(steps):
            return None
        relaxed = self._context.settings.layers == "all"
        cuts, weights = find_cuts(steps, relaxed=relaxed, fuses_matmuls=conditions.fuses_matmuls())
        why = conditions.why_whole()
        if not why and conditions.custom_passes():  # vLLM's, which fuse all but partitions
            ops = [roles.library_op(step.node.target) for step in steps.row]
            splits = {i for i, op in enumerate(ops) if op and roles.splits_cuda_graphs(op)}
            cuts = [cut for cut in cuts if {cut, cut - 1} & splits]
        pieces = repeats.find_pieces(steps, cuts, weights)
        if pieces and why:
            raise UnshareableError(why)
        self.apart.update(": ".join(each) for each in repeats.kept_apart(steps, pieces))
        return fold(steps, pieces, self.caller) if pieces else None

    def report(self) -> None:
        calls = self.caller.calls
        self.apart.update({f"{_PIECE}: {why}": n for why, n in self.caller.refusals.items()})
        self._context.ledger.layers(sum(calls.values()), len(calls), self.apart)


def applies_to(context: Context, gm: Any) -> bool:
    """Whether the layers of this graph are looked for."""
    if not (context.enabled() and isinstance(gm, GraphModule)):
        return False
    everywhere = context.settings.layers == "all"
    return everywhere or bool(graphs.launched_kernels(gm) or graphs.kernels_inside_ops(gm))


def _again(compile_graph: Any, gm: GraphModule, args: Any, options: dict[str, Any]) -> Any:
    """A second compile of ``gm``, without running a user's pre-grad pass on it twice."""
    if not (options.get("pre_grad_passes") and find("torch._inductor:config").pre_grad_custom_pass):
        return compile_graph(gm, args, **options)
    with tracing.without_aot_cache():
        return compile_graph(gm, args, **{**options, "pre_grad_passes": None})


def attach(context: Context, patches: Patches) -> Wrapper:
    """Fold each graph that Inductor hands to AOTAutograd. If that fails, hand it over as it is.

    Returns what wraps Inductor's compile of each graph that comes of it.
    """
    restart = find("torch._dynamo.exc:RestartAnalysis")
    core_op()

    def compile_graph(original: Any, gm: Any, args: Any, **options: Any) -> Any:
        partition = options.get("partition_fn")
        inductors = getattr(partition, "func", partition)
        if getattr(inductors, "__module__", None) != "torch._inductor.compile_fx":
            return original(gm, args, **options)
        this = None
        with context.faults.catching("layers"):
            this = _Compile(context, gm, options) if applies_to(context, gm) else None
        if not this:
            return original(gm, args, **options)

        def split(*given: Any, **named: Any) -> Any:
            return tuple(map(lowering.call_subgraphs, options["partition_fn"](*given, **named)))

        attributes = set(vars(gm))
        try:
            with scoped(_compiling, this):
                compiled = original(gm, args, **{**options, "partition_fn": split})
        except Exception as error:
            if this.folded is None or this.reached_inductor or isinstance(error, restart):
                raise
            failure = error
        else:
            this.report()
            return compiled
        for name in set(vars(gm)) - attributes:  # making a cache key leaves some behind, as None
            if getattr(gm, name) is None:
                delattr(gm, name)
        compiled = _again(original, gm, args, options)  # raises, if the error is the user's
        if isinstance(failure, UnshareableError):
            context.ledger.layers(0, 0, {f"{_WHOLE}: {str(failure).splitlines()[0]}": 1})
        else:
            context.faults.fall_back(["layers"], failure)
        return compiled

    def interpreter(original: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        this = _compiling.get()
        if this and module is this.gm and (graph := this.graph_to_run()):
            kwargs["graph"] = graph
        original(self, module, *args, **kwargs)

    def inductor(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if this := _compiling.get():
            this.reached_inductor = True
        return lowering.lower(context, original, *args, **kwargs)

    tracing.attach(patches)
    lowering.attach(patches)
    passes.attach(patches)
    patches.wrap("torch._dynamo.backends.common:aot_module_simplified", compile_graph)
    runner = "torch.fx.experimental.symbolic_shapes:PropagateUnbackedSymInts"
    patches.wrap(f"{runner}.__init__", interpreter, "self", "module")
    return inductor
