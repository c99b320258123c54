"""Lets a launch pass an enum member, a named tuple or a ``torch.Size`` as a constexpr.

Dynamo accepts only its literal constants there. Needless from torch 2.10.
"""

from __future__ import annotations

import copy
import inspect
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...tracing.declarations import jit_function

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker
    from torch._dynamo.variables.functions import TritonKernelVariable
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier


_VARIABLES = "torch._dynamo.variables"
_CALL = f"{_VARIABLES}.functions:DynamoTritonHOPifier.call_HOP"


def accept_as_constants(context: Context, patches: Patches) -> None:
    """Dress such values as literals, at the point where they go into the side table."""
    if "is_python_constant" in inspect.getsource(find(_CALL)):
        return
    literal = find(f"{_VARIABLES}:ConstantVariable")

    def as_literal(argument: VariableTracker) -> Any:
        if isinstance(argument, literal) or not argument.is_python_constant():
            return argument
        dressed = copy.copy(literal.create(None))
        dressed.value = argument.as_python_constant()
        return dressed

    def call(
        original: Stock,
        tracer: TritonHOPifier,
        variable: TritonKernelVariable,
        grids: object,
        given: dict[str, Any],
        tx: InstructionTranslator,
    ) -> Any:
        with context.faults.catching("launches"):
            if context.enabled():
                names = {p.name for p in jit_function(variable.kernel).params if p.is_constexpr}
                given = {k: as_literal(v) if k in names else v for k, v in given.items()}
        return original(tracer, variable, grids, given, tx)

    patches.wrap(_CALL, call, "self", "variable", "grids")
