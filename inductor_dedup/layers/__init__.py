"""The ``layers`` stage: AOTAutograd and Inductor compile each distinct layer of a graph once.

A *piece* is a run of nodes that repeats in Dynamo's graph. A *routine* is the ATen graph that is
compiled once for its forward or its backward pass. In the order of a compile:

1. ``finding`` chooses the pieces, and ``folding`` puts a call in the place of each.
2. ``calls`` has ``tracing`` and ``routines`` make a piece's routines when it is first called.
3. ``crossings`` finds the calls that would change what a library sees. Those are written out.
4. ``subgraphs`` turns the other calls into subgraphs, and ``lowering`` has Inductor compile them.
"""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Interpreter

from ..context import Context
from ..support.patching import Patches, Stock, Wrapper, find
from ..support.scoping import scoped
from ..tracing import graphs
from . import conditions, crossings, lowering, passes, subgraphs, tracing
from .calls import Caller
from .finding import repeats, roles
from .finding.cuts import find_cuts
from .finding.repeats import Occurrence
from .finding.steps import Steps
from .folding import fold
from .reasons import Reason, Refusal, UnshareableError
from .routines import routine_op

_WHOLE = "the whole graph"
_PIECE = "a repeated layer"
_WITHOUT_KERNELS = "Repeated layers without a user kernel are compiled once with layers='all'."
_RestartAnalysis = find("torch._dynamo.exc:RestartAnalysis")
_inductor_settings = find("torch._inductor:config")

# AOTAutograd's frames lie between the start of a compile and the hooks that take part in it.
_compiling: contextvars.ContextVar[_Compile | None] = contextvars.ContextVar("layers", default=None)

KeptApart = Counter[tuple[str, Refusal]]
"""How often something of that title was not shared, for that reason."""


class _Compile:
    """One graph's way through AOTAutograd. It is folded only if it is not in the cache."""

    def __init__(self, context: Context, gm: GraphModule, options: dict[str, Any]) -> None:
        self.gm = gm
        self.folded: Graph | None = None
        has_kernels = bool(graphs.launched_kernels(gm) or graphs.kernels_inside_ops(gm))
        self.may_share = has_kernels or context.settings.layers == "all"
        self.has_reached_inductor = False
        self._context = context
        self._caller = Caller(options)
        self._is_planned = False
        self._kept_apart: KeptApart = Counter()
        self._written_out = 0  # of the calls in the forward pass

    def graph_to_run(self) -> Graph | None:
        """AOTAutograd is about to run the graph. None if it should run Dynamo's own."""
        if not self._is_planned:
            self._is_planned = True
            with self._context.faults.catching("layers"):
                try:
                    if self.may_share:
                        self.folded = self._fold()
                    else:
                        self._only_advise()
                except UnshareableError as error:
                    self._kept_apart[_WHOLE, error.refusal] += 1
        self._caller.start_run()
        return self.folded

    def _fold(self) -> Graph | None:
        steps = Steps(self.gm)
        if not repeats.could_pay(steps):
            return None
        relaxed = self._context.settings.layers == "all"
        pieces, weights = _find_pieces(steps, relaxed=relaxed)
        if pieces:
            conditions.check_settings()
        self._kept_apart.update(repeats.kept_apart(steps, pieces))
        if pieces:
            return fold(steps, pieces, self._caller)
        if not relaxed and self._would_share_with_all():
            raise Reason.FUSES_ACROSS.error()
        if not self._kept_apart and repeats.find_pieces(steps, [*range(len(weights) + 1)], weights):
            raise Reason.NO_CUT.error()
        return None

    def _only_advise(self) -> None:
        """A graph without user kernels is left alone. Say so once, if the user could gain."""
        if not self._context.ledger.has_advised("layers all") and self._would_share_with_all():
            self._context.ledger.advise("layers all", _WITHOUT_KERNELS)

    def _would_share_with_all(self) -> bool:
        try:
            conditions.check_settings()
            steps = Steps(self.gm)  # afresh, because looking for cuts marks the steps
        except UnshareableError:
            return False
        return repeats.could_pay(steps) and bool(_find_pieces(steps, relaxed=True)[0])

    def place_routines(self, forward: GraphModule, backward: GraphModule | None = None) -> None:
        """Make each call of a routine a subgraph's, or write it out where a cut would show."""
        spoilt = crossings.spoilt_calls(forward, backward)
        self._kept_apart.update((_PIECE, reason.refusal()) for reason in spoilt.values())
        self._written_out += sum(call.graph is forward.graph for call in spoilt)
        for gm in filter(None, (forward, backward)):
            subgraphs.call_routines(gm, written_out=spoilt.keys())

    def report(self) -> None:
        calls = self._caller.calls
        self._kept_apart.update({(_PIECE, why): n for why, n in self._caller.refusals.items()})
        _report(self._context, calls.total() - self._written_out, len(calls), self._kept_apart)


def _find_pieces(steps: Steps, *, relaxed: bool) -> tuple[list[list[Occurrence]], list[int]]:
    """The occurrences of each piece, and how many operations each step holds."""
    cuts, weights = find_cuts(steps, relaxed=relaxed, fuses_matmuls=conditions.fuses_matmuls())
    if conditions.has_only_vllms_passes():
        cuts = _at_partitions(steps, cuts)
    return repeats.find_pieces(steps, cuts, weights), weights


def _at_partitions(steps: Steps, cuts: list[int]) -> list[int]:
    """vLLM's passes may fuse across any cut but those beside an op that splits its graph."""
    ops = (roles.library_op(step.node.target) for step in steps.row)
    splits = {index for index, op in enumerate(ops) if op and roles.splits_cuda_graphs(op)}
    return [cut for cut in cuts if cut in splits or cut - 1 in splits]


def _report(context: Context, found: int, compiled: int, kept_apart: KeptApart) -> None:
    lines = {f"{title}: {why.message}": count for (title, why), count in kept_apart.items()}
    context.ledger.layers(found, compiled, lines)
    for _, refusal in kept_apart:
        context.ledger.advise(f"layers {refusal.reason.name.lower()}", refusal.reason.remedy)


def _applies_to(context: Context, gm: object, options: dict[str, Any]) -> bool:
    """Whether the layers of this graph are looked for."""
    partition = options.get("partition_fn")
    partition = getattr(partition, "func", partition)
    is_for_inductor = getattr(partition, "__module__", None) == "torch._inductor.compile_fx"
    return is_for_inductor and context.enabled() and isinstance(gm, GraphModule)


def _compile_again(
    original: Stock, gm: GraphModule, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """A second compile of ``gm``, without running a user's pre-grad pass on it twice."""
    if not (options.get("pre_grad_passes") and _inductor_settings.pre_grad_custom_pass):
        return original(gm, args, **options)
    with tracing.without_aot_cache():
        return original(gm, args, **{**options, "pre_grad_passes": None})


def attach(context: Context, patches: Patches) -> Wrapper:
    """Fold each graph that Inductor hands to AOTAutograd. If that fails, hand it over as it is.

    Returns what wraps Inductor's compile of each graph that comes of it.
    """
    routine_op()

    def compile_graph(original: Stock, gm: GraphModule, args: Sequence[Any], **options: Any) -> Any:
        this = None
        with context.faults.catching("layers"):
            this = _Compile(context, gm, options) if _applies_to(context, gm, options) else None
        if not this:
            return original(gm, args, **options)
        if not this.may_share:
            with scoped(_compiling, this):
                return original(gm, args, **options)

        def partition(joint: GraphModule, /, *given: Any, **named: Any) -> Any:
            subgraphs.pass_on_marks(joint)
            forward, backward = options["partition_fn"](joint, *given, **named)
            if this.folded is not None:
                this.place_routines(forward, backward)
            return forward, backward

        attributes = set(vars(gm))
        try:
            with scoped(_compiling, this):
                compiled = original(gm, args, **{**options, "partition_fn": partition})
        except Exception as error:
            is_stocks = this.folded is None or this.has_reached_inductor
            if is_stocks or isinstance(error, _RestartAnalysis):
                raise
            failure = error
        else:
            this.report()
            return compiled

        for name in set(vars(gm)) - attributes:  # making a cache key leaves some behind, as None
            if getattr(gm, name) is None:
                delattr(gm, name)
        compiled = _compile_again(original, gm, args, options)  # raises, if the error is the user's
        if isinstance(failure, UnshareableError):
            _report(context, 0, 0, Counter([(_WHOLE, failure.refusal)]))
        else:
            context.faults.fall_back(["layers"], failure)
        return compiled

    def new_interpreter(
        original: Stock, self: Interpreter, module: GraphModule, *args: Any, **kwargs: Any
    ) -> None:
        this = _compiling.get()
        if this and module is this.gm and (graph := this.graph_to_run()):
            kwargs["graph"] = graph
        original(self, module, *args, **kwargs)

    def inductor(original: Stock, /, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if this := _compiling.get():
            if subgraphs.routine_calls(gm):  # in inference, where nothing is partitioned
                this.place_routines(gm)
            this.has_reached_inductor = True
        return lowering.lower(context, original, gm, *args, **kwargs)

    tracing.attach(patches)
    lowering.attach(patches)
    passes.attach(patches)
    patches.wrap("torch._dynamo.backends.common:aot_module_simplified", compile_graph)
    runner = "torch.fx.experimental.symbolic_shapes:PropagateUnbackedSymInts"
    patches.wrap(f"{runner}.__init__", new_interpreter, "self", "module")
    return inductor
