"""Lets a graph with a user kernel and an ``autograd.Function`` into AOTAutograd's cache.

Stock bypasses that cache for such a graph, and so traces and partitions it at every start. It
checks only the outermost graph for calls of Python that its key cannot see, and a Function's two
passes are subgraphs. Older releases also bypass it for an autocast region or a checkpoint.

Why it is safe: AOTAutograd never sees the Function's class. Dynamo has just traced its forward and
backward passes afresh, so their helpers, globals and closures are now nodes, constants and inputs,
and what they told ``ctx`` is in the call's arguments. Stock's key holds all of that, and
``keys.py`` adds the kernels. Since stock never serves these graphs, a hole in its key would be our
fault. So ``unkeyed.py`` adds the state that it leaves out, and ``refusals.py`` keeps the bypass
wherever AOTAutograd would run code that is in no key.
"""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule, Node

from ...context import Context
from ...support.patching import Patches, Stock, exists, find
from ...support.scoping import scoped
from ...tracing.graphs import kernels_inside_ops, launched_kernels, nodes_of
from . import entries, refusals, unkeyed
from .refusals import RefusedError

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.schemas import AOTConfig


_MODULE = "torch._functorch._aot_autograd.autograd_cache"
_WAS_ADMITTED = "_inductor_dedup_admitted"  # of a TracingContext: its latest graph was
_RESULTS = "torch._functorch._aot_autograd.aot_autograd_result"  # in later releases
_current_compile = find("torch._guards:TracingContext.try_get")
_Bypass = find(f"{_MODULE}:BypassAOTAutogradCache")
_GraphWrapper = find("torch._dynamo.utils:GmWrapper")
_ADMITTED = (  # each does only what its arguments, its subgraphs and `unkeyed.py`'s state say
    find("torch._functorch.autograd_function:autograd_function_apply"),
    find("torch.autograd.function:FunctionCtx"),
    find("torch._higher_order_ops.wrap:tag_activation_checkpoint"),
    find("torch.amp.autocast_mode:_enter_autocast"),
    find("torch.amp.autocast_mode:_exit_autocast"),
)

# True while stock makes the key of a graph that we have admitted.
_admitting = contextvars.ContextVar("admitting", default=False)


def _is_admitted(target: object) -> bool:
    return any(target is each for each in _ADMITTED)


def _was_admitted() -> bool:
    return getattr(_current_compile(), _WAS_ADMITTED, False)


def attach(context: Context, patches: Patches) -> None:
    """Have stock make a key for each graph that we can vouch for."""
    stocks_check = find(f"{_MODULE}:check_node_safe", "node")

    def stock_objects(node: Node) -> bool:
        try:
            stocks_check(node)
        except _Bypass:
            return True
        return False

    def addition(gm: object, inputs: Sequence[Any], config: AOTConfig) -> str | None:
        """Our share of the key. None if the graph is not our concern. Raises ``RefusedError``."""
        if not (context.enabled() and isinstance(gm, GraphModule)):
            return None
        nodes = list(nodes_of(gm))
        if not any(_is_admitted(node.target) and stock_objects(node) for node in nodes):
            return None
        if not (launched_kernels(gm) or kernels_inside_ops(gm)):
            return None
        for node in nodes:
            if not _is_admitted(node.target) and stock_objects(node):
                raise RefusedError(f"it calls {refusals.name_of(node.target)}")
        refusals.check(gm, inputs, config, guards_sharing="views" in context.active)
        return unkeyed.key(gm, inputs, config)

    def make_key(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3:  # torch itself passes the graph, its inputs and its config by position
            return original(*args, **kwargs)
        ours = refusal = None
        with context.faults.catching("aot_key"):
            try:
                module, inputs, config, *_ = args
                gm = module.gm if isinstance(module, _GraphWrapper) else module
                ours = addition(gm, inputs, config)
            except RefusedError as error:
                refusal = f"No key can stand for this graph, because {error}"
        if (compile_ := _current_compile()) is not None:
            setattr(compile_, _WAS_ADMITTED, ours is not None)
        try:
            with scoped(_admitting, ours is not None):
                key, parts = original(*args, **kwargs)
        except _Bypass as error:
            if refusal is None:
                raise
            raise _Bypass(refusal) from error  # stock would blame the Function
        return key + (ours or "")[:32], parts

    def check_node(original: Stock, node: Node) -> None:
        if not (_admitting.get() and _is_admitted(node.target)):
            original(node)

    def is_cacheable(original: Stock, operator: object) -> Any:
        return True if _admitting.get() and _is_admitted(operator) else original(operator)

    def load_entry(original: Stock, entry: object, /, *args: Any, **kwargs: Any) -> Any:
        if _was_admitted():
            with context.faults.catching("aot_key"):
                entry = entries.allowing_retained_graphs(entry)
        return original(entry, *args, **kwargs)

    def store_backward(original: Stock, stored: object, gm: GraphModule) -> None:
        original(stored, gm)
        if _was_admitted():
            with context.faults.catching("aot_key"):
                entries.store_without_tracing(stored, gm)

    home, entry_type = _RESULTS, "GenericAOTAutogradResult"
    if not exists(f"{home}:{entry_type}"):
        home, entry_type = _MODULE, "GenericAOTAutogradCacheEntry"
    patches.wrap(f"{home}:{entry_type}.wrap_post_compile", load_entry)
    patches.wrap(f"{home}:SerializedGraphModule.__init__", store_backward, "self", "gm")
    patches.wrap(f"{_MODULE}:check_node_safe", check_node, "node")
    patches.wrap("torch._ops:HigherOrderOperator.cacheable", is_cacheable, "self")
    patches.wrap(f"{_MODULE}:autograd_cache_key", make_key)
