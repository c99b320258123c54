"""Names from torch's dispatcher that several stages need."""

from __future__ import annotations

from typing import Any

from .patching import find

_OpOverload = find("torch._ops:OpOverload")
OPS = (_OpOverload, find("torch._ops:OpOverloadPacket"))
CustomOp = find("torch._library.custom_ops:CustomOpDef")
DEFINITIONS = find("torch._library.custom_ops:OPDEFS")  # each CustomOp, by its qualified name
TORCHS_OPS = ("aten::", "prims::", "_c10d_functional::")  # which its release fixes
op_named = find("torch._library.utils:lookup_op")
python_kernels = find("torch.library:_impls")  # each as "namespace/op/dispatch key"
function_modes = find("torch.overrides:_get_current_function_mode_stack")
hooks_on_saved_tensors = find("torch._C._autograd:_top_saved_tensors_default_hooks")


def qualified_name(op: Any) -> str:
    """``namespace::name``, which all overloads of an op share."""
    packet = op.overloadpacket if isinstance(op, _OpOverload) else op
    return str(packet._qualified_op_name)


def is_custom_op(target: object) -> bool:
    """Whether ``target`` is an op that torch's own release does not fix."""
    return isinstance(target, OPS) and not qualified_name(target).startswith(TORCHS_OPS)
