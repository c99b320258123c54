"""A stored trace does not hold its compiled graph. It names an entry in AOTAutograd's cache."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node

from ..caches.aot_key import entries, refusals
from ..reporting.faults import CatchFaults
from ..support.dispatch import is_custom_op, qualified_name
from ..support.patching import Patches, Stock, find, find_function
from ..support.scoping import scoped
from ..tracing.declarations import kernel_facts
from ..tracing.graphs import SIDE_TABLE, is_under_a_transform, launched_kernels, nodes_of
from . import recording
from .codes import hashed, without_addresses
from .reasons import ChangedError

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph

_CACHE = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache"
_look_up = find_function(f"{_CACHE}._lookup")
_uses_remote_cache = find(
    "torch._functorch._aot_autograd.autograd_cache:should_use_remote_autograd_cache"
)
_Compile = find("torch._guards:TracingContext")
_inside = find("torch._guards:tracing")
_FakeMode = find("torch._subclasses:FakeTensorMode")
_ShapeEnv = find("torch.fx.experimental.symbolic_shapes:ShapeEnv")
_BoxedBool = find("torch._inductor.utils:BoxedBool")
_BoxedDevice = find("torch._inductor.cudagraph_utils:BoxedDeviceIndex")
_inductor = find("torch._inductor:config")
_functorch = find("torch._functorch:config")
_metrics = find("torch._dynamo.utils:get_metrics_context")
_span = find("torch._dynamo.utils:chromium_event_timed")
_untraced = find("torch._dynamo:disable")
decompositions = find_function("torch._inductor.decomposition:select_decomp_table")
_SLOT = "_inductor_dedup_graph"  # of a TracingContext, which a backward graph is compiled in later
_BACKWARD_PARAMETERS = (
    *("bw_module", "maybe_subclass_meta", "fw_metadata"),
    *("fwd_output_strides", "num_symints_saved_for_bw", "aot_config"),
)
_NEVER_SERVED = "False"  # the condition that `op_keys` gives an entry whose key is incomplete

# While an entry is loaded: the condition on sizes that it was stored with.
_wanted: contextvars.ContextVar[tuple[str | None] | None] = contextvars.ContextVar(
    "entry", default=None
)


@dataclass
class Graph:
    """A graph of the frame that is being recorded."""

    digest: str
    ops: list[str]  # its custom ops
    table: TableSize  # when it was handed to the backend
    keys: list[str] = field(default_factory=list)
    condition: str | None = None
    is_cached: bool = False  # one for training is only after its first backward pass
    when_cached: Callable[[], None] | None = None

    @property
    def obstacle(self) -> str | None:
        if not self.keys:
            return "its graph bypassed AOTAutograd's cache"
        if len(self.keys) > 1:
            return "its graph was split"
        if self.condition == _NEVER_SERVED:
            return "an op launches a kernel that its cache key does not cover"
        return None


@dataclass(frozen=True)
class TableSize:
    """How much is in torch's table of launches."""

    kernels: int = field(default_factory=lambda: len(SIDE_TABLE.id_to_kernel))
    launches: int = field(default_factory=lambda: len(SIDE_TABLE.constant_args))

    def kernels_until(self, later: TableSize) -> list[Any]:
        return [SIDE_TABLE.get_kernel(index) for index in range(self.kernels, later.kernels)]


def fill_table(kernels: Sequence[Any], launches: int) -> None:
    """Take up the places that tracing would have taken.

    They are in the cache key of each later graph, and on some releases they are all that keeps two
    different graphs of one program apart.
    """
    for kernel in kernels:
        SIDE_TABLE.add_kernel(object() if kernel is None else kernel)
    for _ in range(launches):
        SIDE_TABLE.add_constant_args({})


def attention_order() -> list[int]:
    """Torch puts cuDNN first in it when it first picks an attention kernel, as in a trace."""
    return list(torch._C._get_sdp_priority_order())


def pick_an_attention_kernel() -> None:
    """Have that happen now, so that later frames find what they found after a real trace."""
    heads = torch.empty(1, 1, 8, 8, device="cuda", dtype=torch.float16)
    with contextlib.suppress(RuntimeError):  # the program may have switched every kernel off
        torch._fused_sdp_choice(heads, heads, heads)


def _obstacles(gm: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    yield from refusals.about_decompositions(gm, decompositions())
    for node in nodes_of(gm):
        yield from refusals.about_a_node(node)
        if is_custom_op(node.target) and is_under_a_transform(node):
            yield f"the op {node.target} is under a torch.func transform"
    for value in inputs:
        if not isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, int, type(None))):
            yield f"its graph takes a {type(value).__name__}"
    if next(gm.parameters(), None) is not None or next(gm.buffers(), None) is not None:
        yield "its graph holds a parameter as a constant"
    if gm.meta.get("cudagraph_annotation"):
        yield "it overrides the use of CUDA graphs"


def _text_of(node: Node) -> str:
    keywords = dict(node.kwargs)
    if keywords.pop("kernel_idx", None) is not None:
        keywords["constant_args_idx"] = SIDE_TABLE.get_constant_args(keywords["constant_args_idx"])
    ours = [note for name, note in node.meta.items() if name.startswith("inductor_dedup")]
    target = None if node.op == "placeholder" else node.target
    return repr((node.name, node.op, target, node.args, keywords, ours))


def _digest(gm: GraphModule) -> str:
    """For ``verify``. Unlike a cache key, it does not depend on what was traced before."""
    text = without_addresses("\n".join(map(_text_of, nodes_of(gm))))
    return hashed((text, kernel_facts(launched_kernels(gm))))


def _needs_no_backward_pass(facts: Any) -> bool:
    """Whether each result with a gradient is a view of an input, which autograd handles itself."""
    results = (each.output_type.name for each in facts.output_info if each.requires_grad)
    is_written = any(each.mutates_data and each.requires_grad for each in facts.input_info)
    return set(results) <= {"alias_of_input", "is_input"} and not is_written


def watch(patches: Patches, catch_faults: CatchFaults) -> None:
    """Learn which entry each recorded graph gets."""

    def call_backend(original: Stock, output: OutputGraph, gm: GraphModule, inputs: Any) -> Any:
        if trace := recording.current.get():
            with catch_faults():
                trace.refusals += _obstacles(gm, inputs)
                ops = (node.target for node in nodes_of(gm) if is_custom_op(node.target))
                names = list(dict.fromkeys(map(qualified_name, ops)))
                trace.graphs.append(Graph(_digest(gm), names, TableSize()))
                setattr(output.tracing_context, _SLOT, trace.graphs[-1])
        return original(output, gm, inputs)

    def cached(entry: Any) -> None:
        if graph := getattr(_Compile.try_get(), _SLOT, None):
            graph.condition = entry.guards_expr
            graph.is_cached = True
            if waiting := graph.when_cached:
                graph.when_cached = None
                with catch_faults():
                    waiting()

    def look_up(original: Stock, key: str, /, *args: Any, **kwargs: Any) -> Any:
        found = original(key, *args, **kwargs)
        if graph := getattr(_Compile.try_get(), _SLOT, None):
            graph.keys.append(key)
        if found:
            cached(found[0])
        return found

    def save(original: Stock, key: str, entry: Any, /, *args: Any, **kwargs: Any) -> None:
        original(key, entry, *args, **kwargs)
        cached(entry)

    def compile_backward(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Torch stores an entry once it has the backward graph, which it may never ask for."""
        if recording.current.get() and len(args) >= 6 and _needs_no_backward_pass(args[2]):
            at_once = dataclasses.replace(args[5], force_non_lazy_backward_lowering=True)
            args = (*args[:5], at_once, *args[6:])
        return original(*args, **kwargs)

    def count_calls(original: Stock, graph: object) -> Any:
        """Inductor neither compiles nor caches a graph with no ops, as is ``x + 1``'s backward."""
        is_wanted = getattr(_Compile.try_get(), _SLOT, None) and not _inductor.triton.cudagraphs
        return original(graph) or int(bool(is_wanted))

    def fits(original: Stock, condition: str, /, *args: Any, **kwargs: Any) -> Any:
        """The frame's own guards hold the entry's condition, so it only has to be the same one."""
        wanted = _wanted.get()
        return original(condition, *args, **kwargs) if wanted is None else condition == wanted[0]

    backend = "torch._dynamo.output_graph:OutputGraph._call_user_compiler"
    patches.wrap(backend, call_backend, "self", "gm", "example_inputs")
    backward = "torch._functorch._aot_autograd.graph_compile:_aot_stage2b_bw_compile"
    patches.wrap(backward, compile_backward, *_BACKWARD_PARAMETERS)
    patches.wrap("torch._dynamo.utils:count_calls", count_calls, "g")
    patches.wrap(f"{_CACHE}._lookup", look_up, "key")
    patches.wrap(f"{_CACHE}.save", save, "key", "entry")
    patches.wrap(f"{_CACHE}.evaluate_guards", fits, "guard_expr")


def load(key: str, condition: str | None, backend: Any) -> Callable[..., Any]:
    """What Dynamo's bytecode calls. Raises ``ChangedError`` if torch no longer has it."""
    with (
        _inductor.patch(backend.config),
        _functorch.patch(unlift_effect_tokens=True),  # as Inductor sets it around AOTAutograd
        _inside(_Compile(_FakeMode(shape_env=_ShapeEnv()))),
        _metrics(),
        _span("dynamo", reset_event_log_on_exit=True, log_pt2_compile_event=True),
        scoped(_wanted, (condition,)),
    ):
        if (found := _look_up(key, True, _uses_remote_cache(), [], {}, None)) is None:
            raise ChangedError("its graph is no longer in AOTAutograd's cache")
        entry = entries.allowing_retained_graphs(found[0])
        options = {
            "cudagraphs": _BoxedBool(_inductor.triton.cudagraphs),
            "boxed_forward_device_index": _BoxedDevice(None),
        }
        if name := getattr(backend, "name", None):
            options["compile_region_name"] = name
        try:
            compiled = entry.wrap_post_compile([], entry.sanitized_aot_config, options)
        except Exception as error:  # stock also takes any for a miss
            raise ChangedError(f"its graph cannot be loaded ({type(error).__name__})") from error
    return _untraced(functools.partial(_call_boxed, compiled))  # type: ignore[no-any-return]


def _call_boxed(compiled: Callable[[list[Any]], Any], *arguments: Any) -> Any:
    return compiled(list(arguments))
