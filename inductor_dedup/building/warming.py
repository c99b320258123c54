"""Builds the winners that a store names, from the kernels that this process has imported."""

from __future__ import annotations

import gc
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from ..context import Context
from ..errors import SettingsError
from ..fingerprint import source_of
from ..mends import ptxas_version
from ..reporting import progress
from ..store import recipes
from ..store.reading import RecordError, shortened
from ..store.recipes import Recipe
from ..store.records import Record, Store
from ..support import machine
from ..support.patching import find_function
from ..tracing.kernel_source import common_imports, source_with_helpers
from ..values.configs import label
from . import inductor_pool
from .builder import Builder
from .compilations import Compilation, WorkerBuilds
from .recipes import NOT_STORED

_LONGEST_REASON = 2000  # characters, since it may quote a damaged file
_load_module = find_function("torch._inductor.codecache:PyCodeCache.load")


@dataclass
class Outcome:
    """What ``warm`` did."""

    built: int = 0
    found: int = 0  # already in the cache
    skipped: list[dict[str, str]] = field(default_factory=list)

    def skip(self, path: str, record: Record, why: object) -> None:
        kernel = shortened(record.kernel)
        reason = shortened(str(why), _LONGEST_REASON)
        entry = {"id": Path(path).stem[:10], "kernel": kernel, "why": reason}
        if self.skipped[-1:] != [entry]:  # two copies of a kernel fail alike
            self.skipped.append(entry)


@dataclass(frozen=True)
class _Wanted:
    path: str
    record: Record
    recipe_path: str
    recipe: Recipe
    function: Any


def _this_gpu() -> str:
    try:
        return machine.gpu_kind(driver.active.get_current_device())
    except RuntimeError as error:
        raise SettingsError(f"warm needs the kind of GPU that it builds for: {error}") from error


def _wanted(context: Context, store: Store, outcome: Outcome) -> list[_Wanted]:
    gpu = _this_gpu()
    imported = defaultdict(list)
    wanted = []
    for value in gc.get_objects():
        if issubclass(type(value), JITFunction) and value.fn:  # one from a worker has lost it
            imported[value.__name__].append(value)
    for path, record in store.all():
        try:
            if record.key.get("hardware") != gpu:
                raise RecordError(f"it is for another GPU, {record.key.get('hardware')}")
            if record.versions != machine.versions() and context.settings.matching != "loose":
                raise RecordError(f"it is for other releases, {record.versions}")
            if not (named := imported[record.kernel]):
                raise RecordError("none of the modules named has this kernel")
            if not (same := [f for f in named if source_of(f).digest == record.key.get("source")]):
                raise RecordError("the kernel's source has changed")
        except RecordError as error:
            outcome.skip(path, record, error)
        else:
            for recipe_path, recipe in _recipes_of(store, path, record, outcome).items():
                wanted += [_Wanted(path, record, recipe_path, recipe, each) for each in same]
    return wanted


def _recipes_of(store: Store, path: str, record: Record, outcome: Outcome) -> dict[str, Recipe]:
    """The recipes for a record's winner, by path. A damaged one does not cost the others."""
    usable = {}
    damaged = False
    for recipe_path in recipes.paths_of(store.tree, record.key):
        try:
            recipe = recipes.read(recipe_path)
        except RecordError as error:
            damaged = True
            outcome.skip(path, record, f"{recipe_path}: {error}; remove it, and a run adds another")
        else:
            if recipe and recipe.winner == label(record.winner):
                usable[recipe_path] = recipe
    if not usable and not damaged:
        outcome.skip(path, record, "there is no recipe for its winner; a run that uses it adds one")
    return usable


def _as_inductor_emits(function: JITFunction, first_line: int, jit_line: int) -> Any:
    """A copy of a kernel on the lines that it has in Inductor's text, which Triton hashes."""
    lines = str(common_imports()).strip().split("\n")
    lines += [""] * (first_line - 1 - len(lines)) + ["@triton.jit"] + [""] * (jit_line - first_line)
    lines.append(source_with_helpers(function))
    module = _load_module("\n".join(lines))
    return getattr(module, function.__name__)


def _compilation_of(recipe: Recipe, function: JITFunction) -> Compilation:
    """What a launch of the installed ``function`` would compile."""
    function = _as_inductor_emits(function, *recipe.lines) if recipe.lines else function
    constants = {**recipe.constants, **{path: tl.dtype(n) for path, n in recipe.dtypes.items()}}
    source = ASTSource(function, recipe.signature, constants, recipe.attributes)
    options = {name: value for name, value in recipe.options.items() if name not in NOT_STORED}
    return Compilation.of(source, driver.active.get_current_target(), options)


def _build(context: Context, wanted: list[_Wanted], outcome: Outcome) -> None:
    compilations: dict[str, tuple[_Wanted, Compilation]] = {}
    for each in wanted:
        try:
            with ptxas_version.as_workers_hash(bool(each.recipe.lines)):
                compilation = _compilation_of(each.recipe, each.function)
        except Exception as error:
            outcome.skip(
                each.path, each.record, f"{each.recipe_path} does not fit the kernel: {error!r}"
            )
        else:
            compilations[compilation.hash] = each, compilation
    missing = [pair for pair in compilations.values() if pair[1].entry() is None]
    outcome.found += len(compilations) - len(missing)
    builds = context.shared(WorkerBuilds).builds(compilation for _, compilation in missing)
    with context.observer.progress.task("building winners", len(builds)):
        for _ in context.shared(Builder).as_finished(list(builds)):
            progress.advance()
    for each, compilation in missing:
        try:
            if compilation.entry() is None:  # no worker could; if it cannot be built, this says why
                with ptxas_version.as_workers_hash(bool(each.recipe.lines)):
                    target = compilation.backend.target
                    triton.compile(compilation.source, target, vars(compilation.options))
            outcome.built += 1
        except Exception as error:
            outcome.skip(each.path, each.record, f"{each.recipe_path} cannot be built: {error}")


def warm(context: Context, store: Store) -> Outcome:
    """Put each winner's binaries into Triton's cache, side by side."""
    wanted = _wanted(context, store, outcome := Outcome())
    _build(context, [each for each in wanted if not each.recipe.inductors_tools], outcome)
    triton.compiler.make_backend(driver.active.get_current_target()).hash()
    inductor_pool.choose_tools()  # after that hash, as in a program; there is no way back
    _build(context, [each for each in wanted if each.recipe.inductors_tools], outcome)
    return outcome
