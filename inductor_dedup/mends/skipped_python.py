"""The ``hazards`` stage: warns of Python that eager Triton runs at a launch and a graph does not.

Tracing takes a subclass of ``Autotuner`` or ``JITFunction`` for its base class, and never calls its
``run``. Most overrides only choose a config or keep notes, so we warn only of one whose source
shows that it changes an argument. No release up to torch 2.16 makes this needless.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.jit import KernelInterface

from ..context import Context
from ..fingerprint.values import in_triton
from ..support.patching import Patches
from ..tracing.declarations import jit_function

_ONLY_SPEED = {"num_warps", "num_stages", "num_ctas", "maxnreg"}


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(each, ast.Name) and each.id in names for each in ast.walk(node))


def _root(node: ast.AST) -> str | None:
    """``x`` in ``x[0].data.view(-1)``."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _derived_from(parameters: set[str], nodes: list[ast.AST]) -> set[str]:
    """The parameters, and the local names that are computed from them."""
    names = set(parameters)
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, (ast.Assign, ast.For)):
            is_loop = isinstance(node, ast.For)
            source, targets = (node.iter, [node.target]) if is_loop else (node.value, node.targets)  # type: ignore[union-attr]
            if _mentions(source, names):
                stored = (each for target in targets for each in ast.walk(target))
                names |= {n.id for n in stored if isinstance(n, ast.Name) and _is_stored(n)}
    return names


def _is_stored(node: Any) -> bool:
    return isinstance(node.ctx, ast.Store)


def _changes(function: Any, owner: type, seen: set[Any]) -> Iterator[ast.AST]:
    """The expressions by which ``function``, or what it hands them to, changes its arguments."""
    if not inspect.isfunction(function) or function in seen or in_triton(function.__module__):
        return
    is_run = not seen
    seen.add(function)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return
    nodes = list(ast.walk(definition))
    parameters = set(inspect.signature(function).parameters) - {"self"}
    derived = _derived_from(parameters, nodes)
    for node in nodes:
        if isinstance(node, ast.Subscript) and _is_stored(node) and _root(node) in parameters:
            into_tensor = isinstance(node.value, ast.Subscript)
            if into_tensor or (is_run and getattr(node.slice, "value", None) not in _ONLY_SPEED):
                yield node
        elif isinstance(node, ast.Name) and _is_stored(node) and node.id in parameters and is_run:
            yield node
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            given = [*node.args, *(k.value for k in node.keywords if k.arg not in _ONLY_SPEED)]
            handed = any(_mentions(each, derived) for each in given)
            if name.endswith("_") and not name.endswith("__"):  # as torch names in-place methods
                if handed or _root(node.func) in derived:
                    yield node
            elif name == "run" and is_run:
                passed = (each.value if isinstance(each, ast.Starred) else each for each in given)
                if not all(getattr(each, "id", None) in {"self", *parameters} for each in passed):
                    yield node
            elif handed and isinstance(node.func, ast.Name):
                yield from _changes(function.__globals__.get(name), owner, seen)
            elif handed and _root(node.func) == "self":
                yield from _changes(getattr(owner, name, None), owner, seen)


@functools.lru_cache(maxsize=256)
def _cause(kind: type) -> str | None:
    for owner in kind.__mro__:
        for change in _changes(vars(owner).get("run"), kind, set()):
            return (
                f"a compiled graph never calls {owner.__name__}.run, which changes the kernel's "
                f"arguments at `{ast.unparse(change)}`; do that before the launch instead"
            )
    return None


def attach(context: Context, patches: Patches) -> Callable[[Any], None]:
    """Returns the function that looks at a kernel when a launch of it is traced."""

    def check(kernel: Any) -> None:
        with context.faults.catching("hazards"):
            layer: Any = kernel
            while isinstance(layer, KernelInterface):
                if cause := _cause(layer.__class__):
                    context.faults.cannot_mend(jit_function(kernel).__name__, cause)
                layer = layer.fn

    return check
