"""Keeps cached graphs whose kernels we defined apart from stock's, and from other releases'.

Why it is safe: we only add to torch's keys. A graph without user kernels compiles to stock's code,
so it keeps stock's key. Of the stages only ``define`` changes that code, so no other is in the key.
"""

from __future__ import annotations

import functools
import hashlib
import uuid
from pathlib import Path
from typing import Any

from ..fingerprint import digest, source_of
from ..seams import cache_keys, config, vllm
from ..seams.declarations import declaration_of, jit_function
from ..seams.patching import Patches
from .context import Context


@functools.cache
def _own_source() -> str:
    root, hasher = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        hasher.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()


def _facts(kernels: list[Any], *, authored: bool) -> list[str]:
    """For each kernel, what our output depends on and stock leaves out of its keys."""
    facts = {}
    for kernel in {id(kernel): kernel for kernel in kernels}.values():
        source = source_of(jit_function(kernel))
        declared = declaration_of(kernel, authored=authored)
        configs = [each.all_kwargs() for each in getattr(kernel, "configs", ())]  # in order
        facts[id(kernel)] = digest((source.unique_because or source.digest, declared, configs))
    return [facts[id(kernel)] for kernel in kernels]


def attach(context: Context, patches: Patches) -> None:
    """While the flag is on, add our source and settings to torch's cache keys and vLLM's."""
    guard = context.guard("keys")
    _own_source()  # read now, before an upgrade on disk can replace the code that is running

    def ours() -> str | None:
        if not context.enabled():
            return None
        return digest((_own_source(), context.settings.tuning, "define" in context.active))

    def extra(gm: Any) -> object:
        if not context.enabled():
            return None
        with guard():
            facts = _facts(cache_keys.launched_kernels(gm), authored=False)
            facts += _facts(cache_keys.kernels_inside_ops(gm), authored=True)
            if not facts:
                return None
            # A Python wrapper finds its winners as it loads; a cached C++ one would keep its own.
            records = context.settings.records if config.wraps_in_cpp() else "use"
            if records in ("use", "pin"):
                return ours(), records, digest(facts)
        return uuid.uuid4().hex  # a miss is always safe

    cache_keys.extend_keys(patches, extra)
    if vllm.is_imported():
        vllm.extend_keys(patches, ours)
    cache_keys.check_hits(patches, ours, lambda: context.ledger.graph(from_cache=True))
