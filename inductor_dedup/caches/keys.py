"""Keeps cached graphs whose kernels we defined apart from stock's, and from other releases'.

Why it is safe: we only add to torch's keys. A graph without user kernels compiles to stock's code,
so it keeps stock's key, unless it calls a custom op, may have a copy that we keep, or
``layers="all"``. So does one that gets its kernels only after its key is made, from a tensor
subclass or a custom pass; there, the entry itself says who made it. In training,
AOTAutograd's key is always ours, because we choose and mark some of the tensors that are saved.
"""

from __future__ import annotations

import contextvars
import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from ..context import Context
from ..stages import TABLE
from ..support import inductor_config
from ..support.patching import Patches, Stock, find, find_function
from ..support.scoping import scoped
from ..tracing import graphs, no_ops
from ..tracing.declarations import kernel_facts
from . import dynamo_keys
from .key_parts import key_of, never_a_hit

_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache"
_set_grad_mode = find("torch:_C._set_grad_enabled")
_ATTRIBUTE = "inductor_dedup"  # of a key's details, and of an entry
# True inside a compile, for when Inductor finds a graph in its cache.
_checking_hits = contextvars.ContextVar("checking_hits", default=False)

BehindOps = Callable[[object, GraphModule], list[str] | None]
"""Given a key's details and its graph, says what the graph's ops do. None if it cannot tell."""


@functools.cache
def _own_source() -> str:
    root = Path(__file__).parents[1]
    hasher = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        hasher.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()


def _has_kernels(entry: object) -> bool:
    return "custom_kernel=True" in (getattr(entry, "source_code", None) or "")


def _may_train(gm: GraphModule, inputs: Sequence[object]) -> bool:
    """Whether AOTAutograd may give a graph a backward pass."""
    if not any(isinstance(each, torch.Tensor) and each.requires_grad for each in inputs):
        return False
    return torch.is_grad_enabled() or any(n.target is _set_grad_mode for n in graphs.nodes_of(gm))


def checking_hits() -> AbstractContextManager[None]:
    """Around a compile. An artifact that is loaded outside one is accepted whoever made it."""
    return scoped(_checking_hits, True)


class Keys:
    """While the flag is on, adds our source, our settings and the kernels to torch's cache keys."""

    def __init__(self, context: Context, patches: Patches, behind_ops: BehindOps) -> None:
        _own_source()  # read now, before an upgrade on disk can replace the code that is running
        self._context = context
        self._behind_ops = behind_ops
        self._donated = find_function("torch._inductor.utils:get_donated_idxs")
        self._autograd_details = find(f"{_AUTOGRAD}:AOTAutogradCacheDetails")
        module = "torch._inductor.codecache"
        patches.wrap(
            f"{module}:FxGraphHashDetails.__init__", self._new_key, "self", "gm", "example_inputs"
        )
        patches.wrap("torch._inductor.output_code:CompiledFxGraph.__init__", self._new_entry)
        hit = f"{module}:FxGraphCache.cache_hit_post_compile"
        patches.wrap(hit, self._hit, "graph", "cache_info")
        dynamo_keys.extend_keys(patches, context.enabled, self._of_frames)

    def ours(self) -> str | None:
        """What stands for this installation in a key, or None while the flag is off."""
        return self._of_installation() if self._context.enabled() else None

    def _of_installation(self) -> str:
        context = self._context
        return key_of(
            "the plug-in",
            source=_own_source(),
            tuning=context.settings.tuning,
            layers=context.settings.layers,
            stages=[s.name for s in TABLE if s.changes_output and s.name in context.active],
        )

    def _of_frames(self) -> str:
        """Our share of the key for a whole frame, which holds what Dynamo made of each launch."""
        tracing_stages = sorted(self._context.active & {"launches", "hazards", "saved"})
        return key_of("a frame", plug_in=self._of_installation(), tracing_stages=tracing_stages)

    def _of_training(self) -> str:
        """Our share of AOTAutograd's key for any graph with a backward pass."""
        stages = sorted(self._context.active & {"views", "saved"})
        return key_of("what is saved", source=_own_source(), stages=stages)

    def _may_differ_anyway(self, details: object, gm: GraphModule) -> bool:
        """Whether a graph without user kernels may compile to other code than stock's."""
        active = self._context.active
        if self._context.settings.layers == "all" and "layers" in active:
            return True
        if "saved" in active and gm and graphs.region_calls(gm.graph, "bw"):  # it gets no donation
            return True
        if "views" not in active:
            return False
        if graphs.calls_subgraphs(gm):  # whose results may be copied
            return True
        if any(map(no_ops.copies_that_would_merge, graphs.graphs_of(gm))):
            return True
        if gm and no_ops.may_keep_a_written_value(gm.graph):
            return True
        # Inductor's own key is made of a graph in which such an op has become a copy.
        return isinstance(details, self._autograd_details) and no_ops.may_have_neutral_ops(gm)

    def _of_graph(self, details: object, gm: GraphModule) -> str | None:
        """Our share of a graph's key. None if the graph compiles to stock's code."""
        settings = self._context.settings
        launched = kernel_facts(graphs.launched_kernels(gm))
        inside_ops = kernel_facts(graphs.kernels_inside_ops(gm), authored=True)
        behind_ops = self._behind_ops(details, gm)
        if behind_ops is None:
            return never_a_hit("a graph", "one of its ops may do what we cannot see")
        has_copies = any(graphs.IS_COPY in node.meta for node in graphs.nodes_of(gm))
        if not (launched or inside_ops or behind_ops or has_copies):
            return self._of_installation() if self._may_differ_anyway(details, gm) else None
        # A Python wrapper finds its winners as it loads; a cached C++ one would keep its own.
        records = settings.record_mode if inductor_config.wraps_in_cpp() else None
        if records and not records.reads:
            return never_a_hit("a graph", f"records={records.name!r} tunes its C++ wrapper afresh")
        is_backward = getattr(details, "fx_kwargs", {}).get("is_backward")
        return key_of(
            "a graph",
            plug_in=self._of_installation(),
            pinned=bool(records and records.pins),
            partial_search=records and settings.search in ("quick", "first") and settings.search,
            # Stock leaves out which saved tensors a backward graph may overwrite.
            donated=self._donated() if is_backward else None,
            kernels=launched,
            kernels_inside_ops=inside_ops,
            launches_behind_ops=behind_ops,
        )

    def _new_key(
        self,
        original: Stock,
        details: object,
        gm: GraphModule,
        example_inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(details, gm, example_inputs, *args, **kwargs)
        if not self._context.enabled():
            return
        if addition := self._addition(details, gm):
            setattr(details, _ATTRIBUTE, addition)
        if isinstance(details, self._autograd_details) and _may_train(gm, example_inputs):
            setattr(details, f"{_ATTRIBUTE}_training", self._of_training())

    def _addition(self, details: object, gm: GraphModule) -> str | None:
        with self._context.faults.catching("keys"):
            return self._of_graph(details, gm)
        return never_a_hit("a graph", "making it has failed")

    def _new_entry(self, original: Stock, entry: object, /, *args: Any, **kwargs: Any) -> None:
        original(entry, *args, **kwargs)
        if _has_kernels(entry) and (maker := self.ours()):
            setattr(entry, _ATTRIBUTE, maker)

    def _hit(
        self, original: Stock, graph: object, cache_info: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_checked = _has_kernels(graph) and _checking_hits.get()
        if is_checked and vars(graph).get(_ATTRIBUTE) != self.ours():
            return None, cache_info  # stock's answer for an entry that it cannot use
        result = original(graph, cache_info, *args, **kwargs)
        if _has_kernels(result[0]):
            self._context.ledger.graph(from_cache=True)
        return result
