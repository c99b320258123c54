"""Lets one graph launch an autotuner that has ``prune_configs_by`` more than once.

At the second launch, Dynamo starts to track the list of configs again, and fails because it
already does. Needless from torch 2.12.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...support.patching import Patches, Stock, find

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier


_WRAP = "torch._dynamo.variables.functions:DynamoTritonHOPifier.wrap_user_defined_obj"


def reuse_tracked_configs(context: Context, patches: Patches) -> None:
    """Answer with the variable that Dynamo already has."""
    # Calling the builder's `_wrap` skips the step that looks for such a variable.
    if "_wrap" not in inspect.unwrap(find(_WRAP)).__code__.co_names:
        return

    def wrap(
        original: Stock,
        tracer: TritonHOPifier,
        value: object,
        tx: InstructionTranslator,
        /,
        *args: Any,
    ) -> Any:
        with context.faults.catching("launches"):
            if context.enabled() and value in tx.output.side_effects:
                return tx.output.side_effects[value]
        return original(tracer, value, tx, *args)

    patches.wrap(_WRAP, wrap, "self", "user_obj", "tx")
