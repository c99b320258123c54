"""Trace once: cut what each further call site of a kernel costs. No graph or guard changes."""

from __future__ import annotations

from typing import Any

from ..fingerprint import source_of
from ..seams import (
    cache_keys,
    collector,
    decomposition,
    definitions,
    dynamo,
    fake_clones,
    fake_views,
    pieces,
    shape_envs,
    sym_arithmetic,
    sym_layouts,
)
from ..seams.declarations import jit_function
from ..seams.patching import Patches
from .context import Context


def cdiv(context: Context, patches: Patches) -> None:
    """Fold ``triton.cdiv`` and ``triton.next_power_of_2`` of constants."""
    dynamo.fold_helpers(patches, context.enabled, context.guard("cdiv"))


def grids(context: Context, patches: Patches) -> None:
    """Trace a grid function once for a launch, not for each config, and print each size once."""
    dynamo.compute_grids(patches, context.enabled, context.guard("grids"))
    definitions.memoise_grid_printing(patches, context.enabled, context.memo())


def shapes(context: Context, patches: Patches) -> None:
    """Cut the work on dynamic sizes that the Python around each launch repeats."""
    if shape_envs.stock_memoises():
        return
    guard = context.guard("shapes")
    launching = shape_envs.watch_launches(patches, context.enabled, guard)
    fake_views.restride_directly(patches, launching, guard)
    sym_arithmetic.memoise(patches, launching, guard)
    sym_layouts.memoise(patches, launching, guard)


def gc(context: Context, patches: Patches) -> None:
    """Put off full garbage collections while a graph with launches is being compiled."""
    guard = context.guard("gc")

    def applies(gm: Any) -> bool:
        with guard():
            return context.enabled() and bool(cache_keys.launched_kernels(gm))
        return False

    collector.defer_full_passes(patches, applies)


def decompose(context: Context, patches: Patches) -> None:
    """Cut the tracing of a launch's clones, and the retrace of launches that end up with none."""
    guard = context.guard("decompose")
    fake_clones.allocate_directly(patches, context.enabled, guard)
    decomposition.rewrite_directly(patches, context.enabled, guard)


def aot_key(context: Context, patches: Patches) -> None:
    """Give the identical inference pieces of one compile one AOTAutograd cache key."""

    def applies(gm: Any) -> bool:
        # Nothing but its index tells a unique kernel from another.
        kernels = cache_keys.launched_kernels(gm) if context.enabled() else []
        unique = (source_of(jit_function(kernel)).unique_because for kernel in set(kernels))
        return bool(kernels) and not any(unique)

    pieces.share_keys(patches, applies, context.guard("aot_key"))
