"""Lets a launch pass a ``tl.constexpr`` object for a constexpr parameter.

Before torch 2.13, Dynamo refuses one. Later it takes the value but puts no guard on it, and fails
on one that the traced code has made. No release up to 2.16 makes this needless.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import triton.language as tl

from ...support.patching import find
from ...tracing.declarations import jit_function

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker
    from triton.runtime.jit import KernelInterface


_ObjectVariable = find("torch._dynamo.variables:UserDefinedObjectVariable")
_variable_for = find("torch._dynamo.variables:VariableTracker.build")


def unwrapped(
    kernel: KernelInterface, args: Sequence[Any], kwargs: dict[str, Any], tx: InstructionTranslator
) -> tuple[Any, Any]:
    """Dynamo's variables for a launch's arguments, each taken out of its ``tl.constexpr``."""

    def plain(argument: VariableTracker) -> Any:
        is_object = isinstance(variable := argument.realize(), _ObjectVariable)
        if not (is_object and type(variable.value) is tl.constexpr):
            return argument
        # Read as the user's code would, so that Dynamo guards on the value.
        read = _variable_for(tx, getattr)
        return read.call_function(tx, [variable, _variable_for(tx, "value")], {})

    parameters = jit_function(kernel).params
    places = {place for p in parameters if p.is_constexpr for place in (p.num, p.name)}
    return (
        [plain(given) if index in places else given for index, given in enumerate(args)],
        {name: plain(given) if name in places else given for name, given in kwargs.items()},
    )
