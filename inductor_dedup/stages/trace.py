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
    """Give identical inference graphs one AOTAutograd cache key.

    A training entry holds a backward graph that looks its kernels up by index, so it keeps
    stock's key. So does a graph with a kernel that only its index tells from another.
    """
    guard = context.guard("aot_key")

    def applies(gm: Any) -> bool:
        with guard():
            kernels = cache_keys.launched_kernels(gm) if context.enabled() else []
            unique = (source_of(jit_function(kernel)).unique_because for kernel in set(kernels))
            return bool(kernels) and not any(unique) and cache_keys.is_inference(gm)
        return False

    cache_keys.ignore_side_table_indices(patches, applies)
