"""Launches a compiled kernel in Triton's interpreter.

It uses the constants, types and alignments baked into the *compiled* kernel, so that launching
the wrong definition goes wrong here as it would on a GPU.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from ..support.forking import Lock
from ..support.patching import Patches, Stock
from . import recording

if TYPE_CHECKING:
    from triton.compiler import ASTSource


# The interpreter has no libdevice; these are the functions that Inductor commonly emits.
_IN_NUMPY = (
    "exp exp2 expm1 log log2 log1p sqrt sin cos tanh floor ceil trunc fmod isnan isinf signbit"
)
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "fma": lambda x, y, z: x * y + z,
    "pow": np.power,
    "nearbyint": np.rint,
}
_BEFORE_ARGUMENTS = 6  # the stream, the function, two metadata objects and two hooks


def _libdevice(name: str, *args: Any) -> Any:
    if name not in _LIBDEVICE:
        raise NotImplementedError(f"the stand-in GPU has no libdevice.{name}")
    values = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
    data = np.asarray(_LIBDEVICE[name](*(value.handle.data for value in values)))
    dtype = tl.int1 if data.dtype == bool else values[0].dtype
    if dtype != tl.int1:
        data = data.astype(values[0].handle.data.dtype)
    is_block = any(value.type.is_block() for value in values)
    kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


@functools.lru_cache(maxsize=1024)
def _interpretable(fn: types.FunctionType) -> Any:
    """Rewrite a copy of ``fn``, because the interpreter writes into a function's globals."""
    scope = {**fn.__globals__, **inspect.getclosurevars(fn).nonlocals}
    for name, value in scope.items():
        if inspect.isfunction(value) and str(value.__module__).endswith(".libdevice"):
            scope[name] = functools.partial(_libdevice, value.__name__)
    scope.update(_stand_in_tl=tl, _stand_in_core=tl.core)  # it patches the modules it finds here
    copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__)
    return interpreter.FunctionRewriter(functools.update_wrapper(copy, fn)).rewrite_ast()


def _reload(module: str, name: str) -> Any:
    """Find the Python function of a kernel that lost it on its way back from a worker."""
    from torch._inductor.codecache import get_path

    path = get_path(module.rpartition(".")[2], "py")[2]
    tree = ast.parse(Path(path).read_text())
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            del node.decorator_list[:-1]  # keep triton.jit, but build no second autotuner
    scope: dict[str, Any] = {"__name__": module}
    exec(compile(tree, path, "exec"), scope)
    return scope[name].fn


def _patch_tensor(original: Stock, tensor: Any, *args: Any) -> None:
    """The interpreter turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    original(tensor, *args)
    tensor.__index__ = lambda self: int(self.handle.data.item())


def _attribute_of_value(constant: Any, name: str) -> Any:
    """The compiler looks through a constexpr, to a named tuple's field say."""
    if name == "value" or name.startswith("_"):
        raise AttributeError(name)
    return getattr(constant.value, name)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Make jit functions callable; afterwards undo that and whatever the interpreter patched."""
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
    ours = (libdevice, JITFunction, interpreter, tl.constexpr)
    saved = [(owner, dict(vars(owner))) for owner in (*owners, *ours)]
    interpreter._patch_lang_tensor = functools.partial(
        _patch_tensor, interpreter._patch_lang_tensor
    )
    JITFunction.__call__ = lambda self, *a, **k: _interpretable(self.fn)(*a, **k)
    JITFunction.__get__ = lambda self, x, _=None: self if x is None else functools.partial(self, x)
    tl.constexpr.__getattr__ = _attribute_of_value
    tl.constexpr.__call__ = lambda self, *a, **k: self.value(*a, **k)
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, name, functools.partial(_libdevice, name))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        for owner, before in saved:
            for name in vars(owner).keys() - before.keys():
                delattr(owner, name)
            for name, value in before.items():
                if vars(owner).get(name) is not value:
                    setattr(owner, name, value)


# The interpreter rewrites `triton.language` while it runs, which a compile must not see.
_language = Lock()


def keep_apart_from_compiles() -> None:
    """Let the thread that builds in the background read kernels while others are launched."""

    def ir_of(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with _language:
            return original(*args, **kwargs)

    Patches().wrap("inductor_dedup.building.compilations:_FrontEnd.ir_of", ir_of)


def mend_atomics() -> None:
    """The interpreter's C++ reads an atomic's operands as dense, which a broadcast one is not."""

    def dense(operand: Any) -> Any:
        if not isinstance(operand, interpreter.TensorHandle):
            return operand
        return interpreter.TensorHandle(np.ascontiguousarray(operand.data), operand.dtype)

    def atomic(original: Stock, /, *operands: Any) -> Any:
        return original(*map(dense, operands))

    for name in ("create_atomic_rmw", "create_atomic_cas"):
        Patches().wrap(f"triton.runtime.interpreter:InterpreterBuilder.{name}", atomic)


class Launcher:
    """Stands in for the C launcher of one compiled kernel."""

    def __init__(self, src: ASTSource, metadata: Any) -> None:
        self._src = src
        self._name = metadata.name
        self._fn = src.fn.fn or _reload(src.fn.__module__, src.fn.__name__)

    def _argument(self, path: tuple[int, ...], kind: Any, value: Any) -> Any:
        """``value`` as the compiled kernel sees it. Raises where a GPU would be undefined."""
        if path in self._src.constants:
            return tl.core._unwrap_if_constexpr(self._src.constants[path])
        if isinstance(kind, tuple):
            items = [self._argument((*path, i), k, value[i]) for i, k in enumerate(kind)]
            return getattr(type(kind), "_make", tuple)(items)
        if kind == "constexpr" or kind.startswith("tensordesc"):
            return value
        where = f"{self._name}: {self._src.fn.arg_names[path[0]]} was compiled"
        dtype = tl.str_to_ty(kind, None)
        if hasattr(value, "data_ptr"):
            if tl.str_to_ty(mangle_type(value), None).element_ty != dtype.element_ty:
                raise TypeError(f"{where} as {kind}, got {value.dtype}")
            value = value.data_ptr()
        for attribute, divisor in self._src.attrs.get(path, ()):
            if attribute == "tt.divisibility" and value % divisor:
                raise ValueError(f"{where} as a multiple of {divisor}, got {value}")
        data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        if not all(seen.execute for seen in recording.active):
            return
        names = self._src.fn.arg_names
        kinds = self._src.signature
        args = [
            self._argument((index,), kinds.get(name, "constexpr"), value)
            for index, (name, value) in enumerate(zip(names, rest[_BEFORE_ARGUMENTS:], strict=True))
        ]
        executor = interpreter.GridExecutor(_interpretable(self._fn), names, (x, y, z))
        # It misses an annotation in quotes.
        executor.constexprs = [p.name for p in self._src.fn.params if p.is_constexpr]
        with _language, _interpreting():
            executor(*args)
