"""Decides whether a graph may skip the Python that a kernel's own class runs at each launch.

It may if ``run`` hands its arguments on, unchanged and exactly once, and if nothing else that it
does can write to them (``effects.py``). Whatever the source does not show to be so is refused.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface

from ...support.origins import in_triton
from .effects import DoubtError, Effects, definition_of

_CONFIG_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg"}
_ALSO_SKIPPED = ("__getitem__", "prune_configs")  # they could change the grid, or rule configs out


def skipped_change(kernel: KernelInterface) -> str | None:
    """Why a graph, which skips this kernel's own Python, could differ from eager; or None."""
    layer = kernel
    while isinstance(layer, KernelInterface):
        for name, function, check in _skipped_in(layer):
            try:
                check(function)
            except DoubtError as doubt:
                return f"a graph never calls {name}, which may change the launch ({doubt})"
        layer = None if isinstance(layer, JITFunction) else layer.fn
    return None


def _skipped_in(layer: KernelInterface) -> Iterator[tuple[str, Any, Any]]:
    """Each function that tracing skips, with its name and the check that it has to pass."""

    def refuse(function: object) -> None:
        raise DoubtError("it replaces Triton's own")

    if "run" in vars(layer):
        yield "the `run` that is set on the kernel", layer.run, refuse
    for owner in type(layer).__mro__:
        own = {} if in_triton(owner.__module__) else vars(owner)
        for name in _ALSO_SKIPPED:
            if name in own:
                yield f"{owner.__name__}.{name}", own[name], refuse
        if "run" in own:
            yield f"{owner.__name__}.run", own["run"], lambda run: _Run(run, layer).check()
    for hook in getattr(layer, "pre_run_hooks", ()):
        yield "its pre-run hook", hook, Effects(layer).check_callable


class _Run:
    """One override of ``run``."""

    def __init__(self, function: object, kernel: KernelInterface) -> None:
        if not inspect.isfunction(function):
            raise DoubtError("it is no plain function")
        self._function = function
        self._kernel = kernel
        self._definition = definition_of(function)
        self._options = _CONFIG_OPTIONS - set(kernel.arg_names)
        declared = self._definition.args
        positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
        if isinstance(self._definition, ast.Lambda) or not positional:
            raise DoubtError("it is no plain method")
        self._self = positional[0]
        self._positional = positional[1:] + ([f"*{declared.vararg.arg}"] if declared.vararg else [])
        self._keywords = {f"{each.arg}={each.arg}" for each in declared.kwonlyargs}
        self._keywords |= {f"**{declared.kwarg.arg}"} if declared.kwarg else set()
        self._nodes = list(ast.walk(self._definition))
        self._launches = [node for node in self._nodes if self._is_launch(node)]

    def check(self) -> None:
        """Raises ``DoubtError`` unless this ``run`` does to the launch what Triton's own does."""
        self._check_parameters()
        for launch in self._launches:
            if not self._passes_arguments_on(launch):
                raise DoubtError.at(launch)
        if self._launch_counts(self._definition.body, {0}) - {1}:
            raise DoubtError("it does not always launch once")
        allowed = [*self._launches, *filter(self._sets_an_option, self._nodes)]
        Effects(self._kernel, allowed).check_function(self._function, is_method=True)

    def _check_parameters(self) -> None:
        """A parameter must hold what the caller gave, from start to end."""
        parameters = inspect.signature(self._function, follow_wrapped=False).parameters
        for name, parameter in parameters.items():
            if parameter.default is not parameter.empty and name not in {"warmup", *self._options}:
                raise DoubtError(f"it has a default for `{name}`")
        for node in self._nodes:
            is_changed = isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
            if is_changed and node.id in parameters:  # type: ignore[attr-defined]
                raise DoubtError(f"it assigns to `{ast.unparse(node)}`")

    @staticmethod
    def _is_launch(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "run"

    def _passes_arguments_on(self, launch: Any) -> bool:
        receiver = ast.unparse(launch.func.value)
        positional = [ast.unparse(each) for each in launch.args]
        keywords = {ast.unparse(each) for each in launch.keywords}
        added = {ast.unparse(each) for each in launch.keywords if each.arg in self._options}
        added -= self._keywords
        if receiver == f"{self._self}.fn" and isinstance(self._kernel, Autotuner):
            configs = {each for each in keywords if each.endswith(".all_kwargs()")}
            if len(configs) != 1:
                return False
            added |= configs  # it does Autotuner's work itself
        elif self._is_base_class(receiver) and positional[:1] == [self._self]:
            del positional[0]
        elif not receiver.startswith("super("):
            return False
        return positional == self._positional and keywords - added == self._keywords

    def _is_base_class(self, dotted: str) -> bool:
        root, *attributes = dotted.split(".")
        found = self._function.__globals__.get(root)
        for attribute in attributes:
            found = inspect.getattr_static(found, attribute, None)
        skips_tuning = found is KernelInterface
        return any(found is base for base in type(self._kernel).__mro__) and not skips_tuning

    def _sets_an_option(self, node: ast.AST) -> bool:
        """Whether a node only sets a launch option, as ``kwargs["num_warps"] = 4`` does."""
        if isinstance(node, ast.Subscript):
            table = node.value
            key = node.slice
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "setdefault":
            table = node.func.value  # type: ignore[attr-defined]
            key = next(iter(node.args), node)
        else:
            return False
        is_option = isinstance(key, ast.Constant) and key.value in self._options
        return is_option and f"**{ast.unparse(table)}" in self._keywords

    def _launch_counts(self, statements: list[ast.stmt], counts: set[int]) -> set[int]:
        """How many launches there may have been after ``statements``, given those before."""
        for statement in statements:
            if isinstance(statement, ast.Raise):
                return set()
            if isinstance(statement, ast.If) and not self._holds_launch(statement.test):
                branches = (statement.body, statement.orelse)
                counts = {n for branch in branches for n in self._launch_counts(branch, counts)}
            elif isinstance(statement, ast.Try) and not statement.handlers:
                counts = self._launch_counts([*statement.body, *statement.finalbody], counts)
                if any(map(self._holds_launch, statement.finalbody)):
                    raise DoubtError("it launches in a `finally`")
            elif getattr(statement, "value", None) in self._launches:
                counts = {n + 1 for n in counts}
            elif self._holds_launch(statement) or _returns_from_within(statement):
                raise DoubtError("it may not launch exactly once, or not as it was called")
            if isinstance(statement, ast.Return):
                if counts - {1}:
                    raise DoubtError("it does not always launch once")
                return set()
        return counts

    def _holds_launch(self, node: ast.AST) -> bool:
        return any(each in self._launches for each in ast.walk(node))


def _returns_from_within(statement: ast.AST) -> bool:
    """Whether a loop, a ``with`` or the like has a ``return`` of the function that it is in."""
    if isinstance(statement, ast.FunctionDef):
        return False
    children = ast.iter_child_nodes(statement)
    return any(isinstance(each, ast.Return) or _returns_from_within(each) for each in children)
