"""Keeps cached graphs whose kernels we defined apart from stock's, and from other releases'.

Why it is safe: we only add to torch's keys. A graph without user kernels compiles to stock's code,
so it keeps stock's key, unless ``layers="all"``. So does one that gets its kernels only after its
key is made, from a tensor subclass, a backward formula or a custom pass; there, the entry itself
says who made it.
"""

from __future__ import annotations

import contextvars
import functools
import hashlib
import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..context import Context
from ..fingerprint import digest, source_of
from ..stages import TABLE
from ..support import inductor_config
from ..support.patching import Patches
from ..support.scoping import scoped
from ..tracing import graphs
from ..tracing.declarations import declaration_of, jit_function
from . import dynamo_keys, vllm_keys

_ATTRIBUTE = "inductor_dedup"  # of a key's details, and of an entry
_checking_hits = contextvars.ContextVar("checking_hits", default=False)


@functools.cache
def _own_source() -> str:
    root, hasher = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        hasher.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()


def kernel_facts(kernels: list[Any], *, authored: bool = False) -> list[str]:
    """For each kernel, what our output depends on and stock leaves out of its keys."""
    facts = {}
    for kernel in {id(kernel): kernel for kernel in kernels}.values():
        source = source_of(jit_function(kernel))
        declared = declaration_of(kernel, authored=authored)
        configs = [each.all_kwargs() for each in getattr(kernel, "configs", ())]  # in order
        facts[id(kernel)] = digest((source.unique_because or source.digest, declared, configs))
    return [facts[id(kernel)] for kernel in kernels]


def _has_kernels(entry: Any) -> bool:
    return "custom_kernel=True" in (getattr(entry, "source_code", None) or "")


def checking_hits() -> AbstractContextManager[None]:
    """Around a compile. An artifact that is loaded outside one is accepted whoever made it."""
    return scoped(_checking_hits, True)


def attach(context: Context, patches: Patches) -> None:
    """While the flag is on, add our source and settings to torch's cache keys and vLLM's."""
    _own_source()  # read now, before an upgrade on disk can replace the code that is running

    def this_installation() -> str:
        stages = [s.name for s in TABLE if s.changes_output and s.name in context.active]
        settings = context.settings.tuning, context.settings.layers
        return digest((_own_source(), settings, stages))

    def with_tracing_stages() -> str:
        """For a cache of whole frames, which also holds what Dynamo made of each launch."""
        return digest((this_installation(), sorted(context.active & {"launches", "hazards"})))

    def ours() -> str | None:
        return this_installation() if context.enabled() else None

    def addition(details: Any, gm: Any) -> object:
        with context.faults.catching("keys"):
            facts = kernel_facts(graphs.launched_kernels(gm))
            facts += kernel_facts(graphs.kernels_inside_ops(gm), authored=True)
            if context.attached.op_keys:
                if (behind_ops := context.attached.op_keys.facts(details, gm)) is None:
                    return uuid.uuid4().hex
                facts += behind_ops
            # A Python wrapper finds its winners as it loads; a cached C++ one would keep its own.
            records = context.settings.record_mode if inductor_config.wraps_in_cpp() else "use"
            if not facts and context.settings.layers == "all" and "layers" in context.active:
                return ours()
            if not facts or records in ("use", "pin"):
                return facts and (ours(), records, digest(facts))
        return uuid.uuid4().hex  # a miss is always safe

    def key_details(original: Any, details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(details, gm, *args, **kwargs)
        if context.enabled() and (value := addition(details, gm)):
            setattr(details, _ATTRIBUTE, value)

    def new_entry(original: Any, entry: Any, /, *args: Any, **kwargs: Any) -> None:
        original(entry, *args, **kwargs)
        if _has_kernels(entry) and (maker := ours()):
            setattr(entry, _ATTRIBUTE, maker)

    def hit(original: Any, graph: Any, cache_info: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_kernels(graph) and _checking_hits.get() and vars(graph).get(_ATTRIBUTE) != ours():
            return None, cache_info  # stock's answer for an entry that it cannot use
        result = original(graph, cache_info, *args, **kwargs)
        if _has_kernels(result[0]):
            context.ledger.graph(from_cache=True)
        return result

    module = "torch._inductor.codecache"
    patches.wrap(f"{module}:FxGraphHashDetails.__init__", key_details, "self", "gm")
    patches.wrap("torch._inductor.output_code:CompiledFxGraph.__init__", new_entry)
    patches.wrap(f"{module}:FxGraphCache.cache_hit_post_compile", hit, "graph", "cache_info")
    dynamo_keys.extend_keys(patches, context.enabled, with_tracing_stages)
    if vllm_keys.is_imported():
        vllm_keys.extend_keys(patches, ours)
