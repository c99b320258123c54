"""Turns a compiled kernel into a recipe, from which ``warming.py`` can build it again."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import triton.language as tl
from triton import knobs
from triton.compiler import make_backend

from ..store.recipes import Recipe

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


# These name files or reach a command line, so a stored file has no say in them.
NOT_STORED = {"extern_libs", "ir_override", "ptx_options", "arch"}
_DECORATORS = re.compile(r"@triton_heuristics\.user_autotune\(|@triton\.jit")


def recipe_of(kernel: CompiledKernel, winner: str, inductors_file: str | None = None) -> Recipe:
    """How ``kernel`` was compiled. ``inductors_file`` has its text, if Inductor wrote one."""
    source = kernel.src
    used = kernel.metadata._asdict()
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
        options={n: v for n, v in used.items() if v != defaults[n] and n not in NOT_STORED},
        lines=lines[:2],
        inductors_tools=bool(inductors_file or knobs.nvidia.libdevice_path),
    )
