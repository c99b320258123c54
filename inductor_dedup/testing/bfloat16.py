"""Gives Triton's interpreter real bfloat16 arithmetic.

By itself it holds a bfloat16 as a uint16, and adds, multiplies and compares those bits as integers.
It also truncates where a GPU rounds. With ``ml_dtypes``' type, NumPy does both rightly.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

from ..support.patching import Patches, Stock

if TYPE_CHECKING:
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_INTERPRETER = "triton.runtime.interpreter"


def _numpy_dtype(original: Stock, kind: tl.dtype) -> Any:
    return _BFLOAT16 if kind.scalar.is_bf16() else original(kind)


def _convert(original: Stock, data: Any, source: tl.dtype, target: tl.dtype, rounding: Any) -> Any:
    if source.is_fp8() or target.is_fp8() or rounding == ir.ROUNDING_MODE.RTZ:
        return original(data, source, target, rounding)
    return data.astype(interpreter._get_np_dtype(target))


def _as_bits(handle: TensorHandle | None) -> TensorHandle | None:
    if handle is None:
        return None
    return interpreter.TensorHandle(handle.data.view(np.uint16), tl.uint16)


def _load(
    original: Stock,
    builder: InterpreterBuilder,
    at: TensorHandle,
    mask: TensorHandle,
    other: TensorHandle | None,
    *rest: Any,
    **named: Any,
) -> TensorHandle:
    """Move a bfloat16 as its bits, because the interpreter's C++ takes only NumPy's own types."""
    if not at.get_element_ty().is_bf16():
        return original(builder, at, mask, other, *rest, **named)
    at = interpreter.TensorHandle(at.data, tl.pointer_type(tl.uint16))
    bits = original(builder, at, mask, _as_bits(other), *rest, **named)
    return interpreter.TensorHandle(bits.data.view(_BFLOAT16), tl.bfloat16)


def _store(
    original: Stock, builder: InterpreterBuilder, at: TensorHandle, value: TensorHandle, *rest: Any
) -> Any:
    return original(builder, at, _as_bits(value) if value.data.dtype == _BFLOAT16 else value, *rest)


def _atomic(
    original: Stock,
    builder: InterpreterBuilder,
    op: Any,
    at: TensorHandle,
    value: TensorHandle,
    mask: TensorHandle,
    *rest: Any,
) -> Any:
    """The interpreter's atomics are in C++, which does not know the type. Only adding takes it."""
    if not value.dtype.scalar.is_bf16():
        return original(builder, op, at, value, mask, *rest)
    before = np.zeros_like(value.data)
    for index in zip(*np.nonzero(mask.data), strict=True):  # one by one, as addresses may repeat
        held = np.frombuffer(ctypes.c_uint16.from_address(int(at.data[index])), _BFLOAT16)
        before[index] = held[0]
        held += value.data[index]
    return interpreter.TensorHandle(before, tl.bfloat16)


def _constant(builder: InterpreterBuilder, value: float) -> Any:
    return interpreter.TensorHandle(np.array([value], _BFLOAT16), tl.bfloat16)


def teach_the_interpreter() -> None:
    """Patch Triton's interpreter for the rest of the process."""
    patches = Patches()
    patches.wrap(f"{_INTERPRETER}:_get_np_dtype", _numpy_dtype)
    patches.wrap(f"{_INTERPRETER}:_convert_float", _convert)
    patches.wrap(f"{_INTERPRETER}:InterpreterBuilder.create_masked_load", _load)
    patches.wrap(f"{_INTERPRETER}:InterpreterBuilder.create_masked_store", _store)
    patches.wrap(f"{_INTERPRETER}:InterpreterBuilder.create_atomic_rmw", _atomic)
    interpreter.InterpreterBuilder.get_bf16 = _constant
