"""The ``op_keys`` stage: an edited kernel behind a ``triton_op`` misses AOTAutograd's cache.

That cache's key is made before any op is opened, so stock guesses an op's kernels from its source.
We run the op, and its backward formula, on fake tensors and see what they launch. No release up to
torch 2.16 makes this needless.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..context import Context
from ..support.patching import Patches, find
from ..support.scoping import scoped
from ..tracing.declarations import jit_function
from ..tracing.graphs import nodes_of, triton_op_name

log = logging.getLogger(__name__)

Launch = tuple[Any, str]
"""A kernel, and its text with its constexpr arguments."""

_TEXT = "torch._inductor.codegen.wrapper:user_defined_triton_kernel_transitive_closure_source_code"
_seen: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("seen", default=None)


def _example(node: Any) -> Any:
    return node.meta["example_value" if "example_value" in node.meta else "val"]


def _outline(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad


def _run(op: Any, arguments: Any, *, backward: bool) -> None:
    """Call ``op`` on new fake tensors like ``arguments``, and leave no trace in the compile."""

    def fresh(tensor: Any) -> Any:
        made = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return made.requires_grad_(backward and tensor.requires_grad)

    modes = [each.fake_mode for each in tree_leaves(arguments) if hasattr(each, "fake_mode")]
    mode = modes[0] if modes else find("torch._guards:detect_fake_mode")()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(find("torch._dispatch.python:enable_python_dispatcher")())
        stack.enter_context(torch.set_grad_enabled(backward))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        args, kwargs = tree_map_only(torch.Tensor, fresh, arguments)
        results = tree_leaves(op(*args, **kwargs))
        if outputs := [each for each in results if getattr(each, "requires_grad", False)]:
            inputs = [t for t in tree_leaves((args, kwargs)) if getattr(t, "requires_grad", False)]
            gradients = [torch.empty_like(output) for output in outputs]
            torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)


class OpLaunches:
    """Finds the launches inside a graph's ``triton_op`` calls.

    Why it is safe: what we find is only added to the key, and a key that we cannot complete is
    replaced by one that nothing matches. Inductor's own cache, which sees the launches, still hits.
    """

    def __init__(self, context: Context, patches: Patches) -> None:
        self._definitions = find("torch._library.custom_ops:OPDEFS")

        def launch(
            original: Any, tracer: Any, variable: Any, grids: Any, given: Any, /, *rest: Any
        ) -> Any:
            if (seen := _seen.get()) is None:
                return original(tracer, variable, grids, given, *rest)
            function = jit_function(variable.kernel)
            constants = [given.get(p.name) for p in function.params if p.is_constexpr]
            seen.append((variable.kernel, f"{find(_TEXT)(function)}{constants}"))
            return None

        path = "torch._higher_order_ops.triton_kernel_wrap:TracingTritonHOPifier.call_HOP"
        patches.wrap(path, launch, "self", "variable", "grids")

    def launches(self, gm: Any) -> list[Launch] | None:
        """What the ops of ``gm`` launch, in order. None if we cannot tell."""
        launches: list[Launch] = []
        tried = set()
        names = {t: triton_op_name(t) for t in {node.target for node in nodes_of(gm)}}
        for node in nodes_of(gm):
            if (name := names[node.target]) is None:
                continue
            definition, before = self._definitions[name], len(launches)
            try:
                arguments = torch.fx.map_arg((node.args, node.kwargs), _example)
                call = (name, repr(tree_map_only(torch.Tensor, _outline, arguments)))
                if call in tried:
                    continue
                tried.add(call)
                with scoped(_seen, launches):
                    _run(node.target, arguments, backward=definition._backward_fn is not None)
            except Exception:  # if it is the user's error, stock is about to show it
                log.debug("cannot tell what %s launches", name, exc_info=True)
                return None
            if len(launches) == before or not _runs_its_body(definition):
                return None
        return launches


def _runs_its_body(definition: Any) -> bool:
    """Whether an op's fake implementation is still its body, which ``register_fake`` replaces."""
    cells = definition._init_fn.__closure__ or ()
    return any(cell.cell_contents is definition._abstract_fn for cell in cells)
