"""Gives the identical fragments of one compile one AOTAutograd cache key.

vLLM splits a model at attention into *fragments*, and compiles those with equal keys once. Stock's
key holds each launch's indices into a side table, so no two fragments with a user kernel are equal.

Why it is safe: those indices also hide what stock's key leaves out, such as the autocast dtype,
the aliasing of inputs and the body of an op. So they stay in every key, and a fragment only borrows
the whole key of an earlier one in the same compile. No user code has run between the two, torch's
global state and the ties between the inputs are compared, and stock's key is equal but for the
indices. Between compiles, a key is shared only where stock would share it.
"""

from __future__ import annotations

import re
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ...context import Context
from ...fingerprint import source_of
from ...support.patching import Patches, Stock, find
from ...tracing.declarations import jit_function
from ...tracing.graphs import launched_kernels, nodes_of
from .unkeyed import ties_between

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler
    from torch._guards import TracingContext
    from torch.fx import GraphModule


_MODULE = "torch._functorch._aot_autograd.autograd_cache"
_INDEX = re.compile(r"\b(kernel_idx|constant_args_idx) = \d+")
_REDUCER = "_reduce_graph_module_for_cache_key"  # in later releases
_ATTRIBUTE = "_inductor_dedup_fragments"
_NESTED = "_inductor_dedup_nested"


def _is_inference(gm: GraphModule) -> bool:
    """Whether ``gm`` certainly gets no backward graph, which would look kernels up by index."""
    for node in nodes_of(gm):
        if node.op in ("call_function", "call_method"):
            name = str(getattr(node.target, "__name__", node.target))
            if "grad" in name or "inference_mode" in name or node.kwargs.get("requires_grad"):
                return False  # it may turn gradients on
        elif node.op != "output" and torch.is_grad_enabled():
            value = node.meta.get("example_value", node.meta.get("val"))
            if value is None or getattr(value, "requires_grad", False):
                return False
    return True


def _without_indices(reduced: Any) -> Any:
    """A graph module's pickle form, with the side table's indices taken out of its code."""
    if isinstance(reduced, tuple):
        return tuple(map(_without_indices, reduced))
    if isinstance(reduced, dict) and isinstance(reduced.get("_code"), str):
        return {**reduced, "_code": _INDEX.sub("", reduced["_code"])}
    return reduced


def _can_share(gm: GraphModule) -> bool:
    """Whether ``gm`` may borrow a key. Only its index tells one unique kernel from another."""
    kernels = set(launched_kernels(gm))
    unique = (source_of(jit_function(kernel)).unique_because for kernel in kernels)
    return bool(kernels) and not any(unique) and _is_inference(gm)


def attach(context: Context, patches: Patches) -> None:
    """Give a fragment the key of an identical, earlier one."""
    tracing = find("torch._guards:TracingContext.try_get")
    global_state = find("torch:_C._dynamo.guards.GlobalStateGuard")
    details_type = find(f"{_MODULE}:AOTAutogradCacheDetails")

    def new_context(original: Stock, traced: TracingContext, /, *args: Any, **kwargs: Any) -> None:
        # `standalone_compile` opens a context of its own for each fragment, inside the compile's.
        original(traced, *args, **kwargs)
        setattr(traced, _ATTRIBUTE, getattr(tracing(), _ATTRIBUTE, {}))
        setattr(traced, _NESTED, tracing() is not None)

    def new_pickler(
        original: Stock,
        pickler: AOTAutogradCachePickler,
        gm: GraphModule,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(pickler, gm, *args, **kwargs)
        kind: Any = type(pickler)

        def blind_to_indices() -> Any:
            twin = kind.__new__(kind)
            original(twin, gm, *args, **kwargs)
            if reduce := getattr(kind, _REDUCER, None):
                this = weakref.proxy(twin)
                setattr(twin, _REDUCER, lambda module: _without_indices(reduce(this, module)))
            else:
                twin.dispatch_table[type(gm)] = lambda module: _without_indices(module.__reduce__())
            return twin

        setattr(pickler, _ATTRIBUTE, blind_to_indices)

    def get_hash(original: Stock, pickler: AOTAutogradCachePickler, value: Any) -> Any:
        key = original(pickler, value)
        if type(value) is not details_type:
            return key
        with context.faults.catching("aot_key"):
            earlier = getattr(tracing(), _ATTRIBUTE, None)
            if earlier is None or not context.enabled():
                return key
            if hasattr(value.gm, "compile_subgraph_reason") and not getattr(tracing(), _NESTED):
                return key  # Dynamo's whole graph, which has no twin
            if not _can_share(value.gm):
                return key
            if (ties := ties_between(value.example_inputs)) is None:
                return key
            static = tuple(value.aot_config.static_input_indices or ())
            notes = repr([node.meta.get("custom") for node in nodes_of(value.gm)])
            identity = (original(getattr(pickler, _ATTRIBUTE)(), value), ties, static, notes)
            for state, first in earlier.setdefault(identity, []):
                if state.check():
                    return first
            earlier[identity].append((global_state(), key))
        return key

    patches.wrap("torch._guards:TracingContext.__init__", new_context)
    patches.wrap(f"{_MODULE}:AOTAutogradCachePickler.__init__", new_pickler, "self", "gm")
    patches.wrap(f"{_MODULE}:AOTAutogradCachePickler.get_hash", get_hash, "self", "obj")
