"""Turns a compiled kernel into a recipe, and a recipe back into a call of ``triton.compile``."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver

from ..store.recipes import Recipe
from ..support.patching import exists, find
from .compilations import Compilation

# These name files or reach a command line, so a stored file has no say in them.
_NOT_STORED = {"extern_libs", "ir_override", "ptx_options", "arch"}
_DECORATORS = re.compile(r"@triton_heuristics\.user_autotune\(|@triton\.jit")
_IMPORTS = "torch._inductor.codegen.triton:{}gen_common_triton_imports"  # a method from 2.11
_CLOSURE = "user_defined_triton_kernel_transitive_closure_source_code"


def recipe_of(kernel: Any, winner: str, inductors_file: str | None = None) -> Recipe:
    """For Triton's ``CompiledKernel``, with the file of its text if Inductor wrote one."""
    source, used = kernel.src, kernel.metadata._asdict()
    defaults = vars(make_backend(kernel.metadata.target).parse_options({}))
    used = {name: tuple(v) if isinstance(v := used[name], list) else v for name in defaults}
    dtypes = {path: v.name for path, v in source.constants.items() if type(v) is tl.dtype}
    text = Path(inductors_file).read_text(encoding="utf-8") if inductors_file else ""
    lines = [number for number, line in enumerate(text.split("\n"), 1) if _DECORATORS.match(line)]
    return Recipe(
        winner=winner,
        signature=dict(source.signature),
        constants={path: v for path, v in source.constants.items() if path not in dtypes},
        dtypes=dtypes,
        attributes=dict(source.attrs),
        options={n: v for n, v in used.items() if v != defaults[n] and n not in _NOT_STORED},
        lines=lines[:2],
        inductors_tools=bool(inductors_file or knobs.nvidia.libdevice_path),
    )


def _as_inductor_emits(function: Any, first_line: int, jit_line: int) -> Any:
    """A copy of a kernel on the lines that it has in Inductor's text, which Triton hashes."""
    imports = find(_IMPORTS.format("" if exists(_IMPORTS.format("")) else "TritonKernel."))()
    lines = str(imports).strip().split("\n")
    lines += [""] * (first_line - 1 - len(lines)) + ["@triton.jit"] + [""] * (jit_line - first_line)
    lines.append(find(f"torch._inductor.codegen.wrapper:{_CLOSURE}")(function))
    module = find("torch._inductor.codecache:PyCodeCache").load("\n".join(lines))
    return getattr(module, function.__name__)


def compilation_of(recipe: Recipe, function: Any) -> Compilation:
    """What a launch of the installed ``function`` would compile."""
    function = _as_inductor_emits(function, *recipe.lines) if recipe.lines else function
    constants = {**recipe.constants, **{path: tl.dtype(n) for path, n in recipe.dtypes.items()}}
    source = ASTSource(function, recipe.signature, constants, recipe.attributes)
    options = {name: value for name, value in recipe.options.items() if name not in _NOT_STORED}
    return Compilation.of(source, driver.active.get_current_target(), options)
