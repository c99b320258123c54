"""The ``op_keys`` stage: an edit to what is behind a custom op misses AOTAutograd's cache.

That cache's key is made before any op is opened, so stock guesses an op's kernels from its source.
We complete the key, and run none of the user's code to do so. No release up to torch 2.16 makes
this needless.

- Dynamo runs the body of a ``triton_op`` on fake tensors anyway. We note what it launches.
- The rest of that body, and a backward formula, are read and not run (``python.py``).
- Each op's schema and results go into Inductor's key too (``declarations.py``).
- If AOTAutograd then traces a kernel that neither way has found, its entry is never served.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule, Node

from ...context import Context
from ...fingerprint import IndescribableError, describe, source_of
from ...support.dispatch import OPS
from ...support.patching import Patches, Stock, find
from ...tracing.declarations import jit_function, kernel_facts
from ...tracing.graphs import nodes_of, op_definition, triton_op_name
from ...tracing.kernel_source import source_with_helpers
from ...tracing.reach import body_of
from ...values.identities import digest
from .declarations import declarations_in
from .python import UnlistedError, python_behind

if TYPE_CHECKING:
    from torch._higher_order_ops.triton_kernel_wrap import (
        TraceableTritonKernelWrapper,
        TritonHOPifier,
    )
    from triton.runtime.jit import KernelInterface


log = logging.getLogger(__name__)

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_CACHE = "torch._functorch._aot_autograd.autograd_cache"
_KERNELS = "inductor_dedup_kernels"  # in a node's meta: the kernels as their authors wrote them
_LAUNCHES = "inductor_dedup_launches"  # and the launches as tracing has completed them
_COVERAGE = "_inductor_dedup_coverage"  # of a TracingContext

_current_node = find("torch._dynamo.utils:get_current_node")
_current_compile = find("torch._guards:TracingContext.try_get")


@dataclass
class _Coverage:
    """Whether a compile's key stands for every kernel that the compile goes on to trace."""

    kernels: frozenset[str]
    is_complete: bool = True


def _fingerprint(kernel: KernelInterface) -> str:
    function = jit_function(kernel)
    text = source_with_helpers(function) if source_of(function).unique_because else ""
    return digest((kernel_facts([kernel], authored=True), text))


def _argument(value: object) -> str:
    if hasattr(value, "data_ptr"):
        return "a tensor"
    with suppress(IndescribableError):
        return describe(value)
    return repr(value)


def _note(node: Node, name: str, fact: str) -> None:
    """Add a fact to a node's meta. Only strings go there, since hosts copy and pickle it."""
    node.meta[name] = (*node.meta.get(name, ()), fact)


class OpLaunches:
    """Finds the launches behind the ops of a graph.

    Why it is safe: what we find is only added to the key. A key that we cannot complete, or that
    proves incomplete, matches nothing. Inductor's own cache, which sees the launches, still hits.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._catch_faults = context.fault_catcher("op_keys")
        self._autograd_details = find(f"{_CACHE}:AOTAutogradCacheDetails")
        for method in ("__call__", "run"):
            patches.wrap(f"{_HOPS}:TraceableTritonKernelWrapper.{method}", self._launch, "self")
        path = f"{_HOPS}:TracingTritonHOPifier.call_HOP"
        patches.wrap(path, self._completed_launch, "self", "variable", "grids")
        patches.wrap(f"{_CACHE}:AOTAutogradCache.generate_guards_expression", self._guards)

    def facts(self, details: object, gm: GraphModule) -> list[str] | None:
        """What to add to the key that ``details`` describes. None if we cannot tell."""
        nodes = list(nodes_of(gm))
        declared = [digest(found)] if (found := declarations_in(nodes)) else []
        if not isinstance(details, self._autograd_details):
            return declared  # Inductor's key is made after the ops are opened
        for node in nodes:
            launches = triton_op_name(node.target) or _KERNELS in node.meta
            if isinstance(node.target, OPS) and launches and not _has_shown_its_launches(node):
                return None
        kernels = [kernel for node in nodes for kernel in node.meta.get(_KERNELS, ())]
        others = [launch for node in nodes for launch in node.meta.get(_LAUNCHES, ())]
        try:
            python = python_behind(nodes)
        except UnlistedError as why:
            log.debug("no key can hold the code behind an op: it %s", why)
            return None
        kernels += map(_fingerprint, python.kernels)
        others += python.facts
        if (compile_ := _current_compile()) is not None:
            setattr(compile_, _COVERAGE, _Coverage(frozenset(kernels)))
        # An entry that was made without `hazards` may hold a launch that it leaves to eager.
        return declared + (others and [*kernels, *others, str("hazards" in self._context.active)])

    def _launch(
        self, original: Stock, wrapper: TraceableTritonKernelWrapper, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Note a launch of ``wrap_triton(kernel)``. Dynamo's count whatever the flag says."""
        with self._catch_faults():
            if (node := _current_node()) is not None:
                _note(node, _KERNELS, _fingerprint(wrapper.kernel))
            elif coverage := getattr(_current_compile(), _COVERAGE, None):
                was_complete = coverage.is_complete
                coverage.is_complete = False  # which stands if the next line fails
                is_covered = _fingerprint(wrapper.kernel) in coverage.kernels
                coverage.is_complete = was_complete and is_covered
        return original(wrapper, *args, **kwargs)

    def _completed_launch(
        self,
        original: Stock,
        tracer: TritonHOPifier,
        variable: TraceableTritonKernelWrapper,
        grids: object,
        given: dict[str, Any],
        /,
        *rest: Any,
    ) -> Any:
        """Note a launch's configs and arguments, after its heuristics and pruning."""
        with self._catch_faults():
            if (node := _current_node()) is not None:
                configs = [
                    config.all_kwargs() for config in getattr(variable.kernel, "configs", ())
                ]
                arguments = {name: _argument(value) for name, value in given.items()}
                _note(node, _LAUNCHES, digest((configs, arguments, grids)))
        return original(tracer, variable, grids, given, *rest)

    def _guards(self, original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """The condition under which an entry may be served. Artifacts are loaded without it."""
        guards = original(*args, **kwargs)
        coverage = getattr(_current_compile(), _COVERAGE, None)
        return guards if coverage is None or coverage.is_complete else "False"


def _has_shown_its_launches(node: Node) -> bool:
    """Whether Dynamo has run this op's body, which it does not after ``register_fake``."""
    if not triton_op_name(node.target):  # then we cannot find the body to read it
        return False
    definition = op_definition(node.target)
    was_seen = _KERNELS in node.meta and _LAUNCHES in node.meta
    return was_seen and definition._abstract_fn is body_of(definition)
