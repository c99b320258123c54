"""Intercepts the mutation analysis, which builds a kernel's IR to see which pointers it writes."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
import torch
import triton
from triton.runtime.autotuner import Autotuner

from ..fingerprint import describe, scalar_class, source_of
from ..support.patching import Patches, Stock, exists, find
from ..support.scoping import scoped
from ..values.identities import Analysis
from .declarations import jit_function

if TYPE_CHECKING:
    from triton.runtime.jit import KernelInterface


_MODULE = "torch._higher_order_ops.triton_kernel_wrap"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, sympy.Expr)
_TENSORS = (find("torch._subclasses:FakeTensor"), find("torch._inductor.ir:TensorBox"))

# Before torch 2.12, each scalar's value is compiled in, and can remove a branch.
SCALARS_ARE_FOLDED = not exists(f"{_MODULE}:identify_accessed_tensors")
ANALYSIS = f"{_MODULE}:identify_{'mutated' if SCALARS_ARE_FOLDED else 'accessed'}_tensors"
# What torch logs from inside the analysis that is running.
_warnings: contextvars.ContextVar[list[object]] = contextvars.ContextVar("warnings")


@dataclass(frozen=True)
class AnalysisCall:
    """One call of the analysis."""

    kernel: Any
    arguments: dict[str, Any]
    descriptors: Any
    stock: Callable[[], Any]

    def identity(self) -> Analysis:
        function = jit_function(self.kernel)
        arguments = self.arguments
        if isinstance(self.kernel, Autotuner):
            arguments = {**arguments, **self.kernel.configs[0].kwargs}
        at_run_time = {p.name for p in function.params if not p.is_constexpr}
        fields = []
        for name, value in sorted(arguments.items()):
            if isinstance(value, _TENSORS):
                text = f"*{value.dtype}"
            elif isinstance(value, _SYMBOLIC):
                text = "symbolic"  # stock analyses every symbol as the number 2
            elif type(value) in (int, float) and name in at_run_time and not SCALARS_ARE_FOLDED:
                text = scalar_class(value)
            else:
                text = describe(value)
            fields.append((name, text))
        target = (
            triton.runtime.driver.active.get_current_target(),
            triton.knobs.compilation.allow_non_constexpr_globals,
        )
        return Analysis(
            source_of(function), tuple(fields), describe(self.descriptors), repr(target)
        )

    def caller(self) -> tuple[Any, ...]:
        """What else the answer depends on if the analysis fails: it then lists the tensors."""
        decorated = self.kernel is not jit_function(self.kernel)
        return decorated, *((name, type(value)) for name, value in self.arguments.items())

    def run(self) -> tuple[Any, bool]:
        """Stock's answer, and whether stock failed and assumed that everything is written."""
        seen: list[object] = []
        with scoped(_warnings, seen):
            return self.stock(), bool(seen)


def intercept_analysis(patches: Patches, answer: Callable[[AnalysisCall], Any]) -> None:
    """Have ``answer`` serve every request for the mutation analysis."""

    def identify(
        original: Stock,
        kernel: KernelInterface,
        kwargs: dict[str, Any],
        tma_descriptor_metadata: object,
        *more: Any,
        **named: Any,
    ) -> Any:
        def stock() -> Any:
            return original(kernel, kwargs, tma_descriptor_metadata, *more, **named)

        if more or named:
            return stock()
        return answer(AnalysisCall(kernel, dict(kwargs), tma_descriptor_metadata, stock))

    def warning(original: Stock, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
        # Stock swallows a failure, and this warning is the only sign of it.
        _warnings.get([]).append(args)
        original(*args, stacklevel=stacklevel + 2, **kwargs)

    patches.wrap(ANALYSIS, identify, "kernel", "kwargs", "tma_descriptor_metadata")
    patches.wrap(f"{_MODULE}:log.warning", warning)
