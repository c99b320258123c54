"""Says when AOTAutograd would run code, or add a guard, that no key of a graph stands for."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ...fingerprint import source_of
from ...support.dispatch import function_modes, is_custom_op, python_kernels, qualified_name
from ...support.origins import closure_of, is_library, package_of
from ...support.patching import find
from ...tracing.declarations import jit_function
from ...tracing.graphs import (
    is_under_a_transform,
    launched_kernels,
    nodes_of,
    op_definition,
    results_of,
    triton_op_name,
)
from .unkeyed import is_plain, ties_between

if TYPE_CHECKING:
    from torch._functorch._aot_autograd.schemas import AOTConfig


_SETTINGS = {  # each is off by default, and some releases lack it
    # A pass is keyed by its name alone, and ranks that confer must all compile.
    find("torch._functorch:config"): ("joint_custom_pass", "_sync_decision_cross_ranks"),
    find("torch._dynamo:config"): ("compiled_autograd",),  # which traces the backward graph again
    find("torch._dynamo.compiled_autograd:"): ("compiled_autograd_enabled",),
}
_TRACED_KEYS = ("CompositeImplicitAutograd", "AutocastCUDA", "AutocastCPU", "Functionalize")
_joint_passes = find("torch._inductor.fx_passes.joint_graph:")
_TRACED_OVERRIDES = ("Autograd", "Autocast", "CompositeImplicit", "Functionalize")
_has_kernel = find("torch:_C._dispatch_has_kernel_for_dispatch_key")
_dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")


class RefusedError(Exception):
    """The graph keeps stock's bypass. The message completes "because ..."."""


def name_of(target: object) -> str:
    return str(getattr(target, "__qualname__", target))


def _home_of(value: object) -> object:
    """The module that a value's code is from. ``functools.wraps`` falsifies ``__module__``."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__")
    if isinstance(value, (type, types.BuiltinFunctionType)):
        return value.__module__ or type(getattr(value, "__self__", None)).__module__
    return type(value).__module__


def _is_foreign(value: object) -> bool:
    """Whether its code can change while torch's key stays. Stock vouches for einops."""
    home = _home_of(value)
    return not is_library(home) and package_of(home) not in ("einops", "inductor_dedup")


def _arguments(node: Node) -> list[Any]:
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def about_the_process() -> Iterator[str]:
    for settings, names in _SETTINGS.items():
        yield from (f"{name} is set" for name in names if getattr(settings, name, None))
    for mode in filter(_is_foreign, (*function_modes(), *_dispatch_modes())):
        yield f"the mode {type(mode).__name__} is on"
    for namespace, op, key in (name.split("/") for name in list(python_kernels)):
        if namespace == "aten" and key.startswith(_TRACED_OVERRIDES):
            yield f"the program has its own {key} kernel for {op}"
    for function in filter(_is_foreign, _functions_of_patterns()):
        yield f"the program has its own pattern for the joint graph, {name_of(function)}"


def _functions_of_patterns() -> Iterator[object]:
    """What Inductor may call to rewrite the forward and backward passes, before they are cached."""
    passes = [getattr(_joint_passes, name, None) for name in ("early_patterns", "patterns")]
    for each in filter(None, [*passes, *_joint_passes.pass_patterns]):
        for entry in (entry for entries in list(each.patterns.values()) for entry in entries):
            for function in filter(inspect.isfunction, vars(entry).values()):
                yield function
                yield from filter(inspect.isfunction, closure_of(function).values())


@functools.lru_cache(maxsize=4096)
def is_foreign_rule(rule: Any) -> bool:
    """As ``_is_foreign``, through torch's decorators. A function's home does not change."""
    while not _is_foreign(rule):
        rule = rule.func if type(rule) is functools.partial else getattr(rule, "__wrapped__", None)
        if rule is None:
            return False
    return True


def about_decompositions(gm: GraphModule, rules: Mapping[Any, Any]) -> Iterator[str]:
    """Any op of torch's may turn up as the graph is traced, but no other op that is not in it."""
    called = {qualified_name(node.target) for node in nodes_of(gm) if is_custom_op(node.target)}
    for op, rule in rules.items():
        if qualified_name(op) in called if is_custom_op(op) else is_foreign_rule(rule):
            yield f"the program has its own decomposition of {op}"


def has_traced_kernels(definition: Any) -> bool:
    """Whether a custom op has a kernel that AOTAutograd would run in its place."""
    is_registered = (_has_kernel(definition._qualname, key) for key in _TRACED_KEYS)
    return bool(definition._opoverload.py_kernels) or any(is_registered)


def _about_a_custom_op(node: Node) -> Iterator[str]:
    """AOTAutograd must take the op as it is, so that its body runs only when the graph does."""
    op = node.target
    definition = op_definition(op)
    if triton_op_name(op):
        yield f"the body of the triton_op {op} is not in it"
    elif definition is None:
        yield f"the op {op} was not made by torch.library.custom_op"
    elif is_under_a_transform(node):
        yield f"the op {op} is under a torch.func transform, whose rule is not in it"
    elif any(getattr(result, "requires_grad", False) for result in results_of(node)):
        yield f"the backward formula of {op} is not in it"
    elif definition._torch_dispatch_fns or has_traced_kernels(definition):
        yield f"the op {op} has a rule that runs while it is traced"


def about_a_node(node: Node) -> Iterator[str]:
    """All but the code behind a custom op."""
    if node.op in ("get_attr", "call_module"):
        held = node.graph.owning_module
        for name in node.target.split("."):
            held = getattr(held, name)
        if not isinstance(held, GraphModule):  # of a tensor, stock's key has only the shape
            yield f"it holds a {type(held).__name__} as a constant"
        elif "_checkpoint_context_fn" in held.meta:
            yield "the policy of its checkpoint is not in it"
    elif node.op == "call_method":
        if _is_foreign(getattr(torch.Tensor, str(node.target), None)):
            yield f"the program has its own Tensor.{node.target}"
    elif node.op == "call_function" and _is_foreign(node.target):
        yield f"it calls {name_of(node.target)}"
    for argument in filter(_is_foreign, _arguments(node)):
        yield f"it passes on {name_of(argument)}"
    for result in results_of(node):
        if isinstance(result, torch.Tensor) and not is_plain(result):
            yield f"it has a {type(result).__name__} that is not a plain, strided tensor"


def _is_a_varying_float(result: Any) -> bool:
    """AOTAutograd may fix such a float by a guard, which a hit does not bring back."""
    return isinstance(result, torch.SymFloat) and not all(
        symbol.is_integer for symbol in result.node.expr.free_symbols
    )


def _reasons(
    gm: GraphModule, inputs: Sequence[Any], config: AOTConfig, guards_sharing: bool
) -> Iterator[str]:
    yield from about_the_process()
    yield from about_decompositions(gm, config.decompositions or {})
    for node in nodes_of(gm):
        if is_custom_op(node.target):
            yield from _about_a_custom_op(node)
        yield from about_a_node(node)
        if any(map(_is_a_varying_float, results_of(node))):
            yield "it takes a float that may vary"
    for kernel in dict.fromkeys(launched_kernels(gm)):
        source = source_of(jit_function(kernel))
        if source.unique_because:
            yield f"the kernel {source.name} depends on {source.unique_because}"
    for value in inputs:
        if not isinstance(value, (torch.Tensor, torch.SymInt, int, type(None))):
            yield f"it takes a {type(value).__name__}"
    ties = ties_between(inputs)
    if ties is None:
        yield "one of its inputs is not a plain, strided tensor"
    elif not guards_sharing and len({tie.storage for tie in ties}) < len(ties):
        yield "its inputs share memory, and the views stage is not there to guard that"


def check(
    gm: GraphModule, inputs: Sequence[Any], config: AOTConfig, *, guards_sharing: bool
) -> None:
    """Raise ``RefusedError`` unless a key can stand for all that AOTAutograd does with ``gm``.

    ``guards_sharing`` says that a frame whose inputs share memory is guarded after a hit too.
    """
    for reason in _reasons(gm, inputs, config, guards_sharing):
        raise RefusedError(reason)
