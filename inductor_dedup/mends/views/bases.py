"""Makes a launch that writes a view, or an aliased tensor, write the base that they lie in.

Stock gives the kernel a separate copy of each written tensor and scatters it back. Before torch
2.15 the copy of a view may hold the wrong elements. In every release, two pointers into one tensor
come apart, and a store just outside a view is lost. No release up to 2.16 makes this needless.

Here the functional launch takes the base in place of its views, with a note of where each view
lies. Only ``launches`` can read that note, so this acts only on graphs that go to Inductor.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...context import Context
from ...support.patching import Patches, find
from ...support.scoping import scoped
from ...tracing.declarations import jit_function

VIEWS = "(views)"
"""Among a launch's arguments: ``{parameter: (parameter with the base, size, stride, offset)}``.

The entry is None for an alias whose base we cannot find, which is passed as it is.
"""

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_for_inductor = contextvars.ContextVar("for_inductor", default=False)
_written: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("written", default=None)


def for_inductor() -> AbstractContextManager[None]:
    """Around a compile whose functional graph only Inductor will see."""
    return scoped(_for_inductor, True)


def certainly(condition: Any) -> bool:
    """True only if it holds for all sizes, so that asking adds no guard."""
    return bool(find(f"{_SHAPES}:statically_known_true")(condition))


def span(tensor: Any) -> Any:
    """The number of elements from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def is_dense(tensor: Any) -> bool:
    """Whether ``tensor`` certainly has no gaps, and no two elements in one place."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    left, filled = [step for step in steps if not certainly(step[0] == 1)], 1
    while left:
        fitting = [i for i, (_, stride) in enumerate(left) if certainly(stride == filled)]
        if not fitting:
            return False
        filled *= left.pop(fitting[0])[0]
    return True


def _same_layout(a: Any, b: Any) -> bool:
    layouts = ((tuple(t.shape), t.stride(), t.storage_offset()) for t in (a, b))
    return certainly(find(f"{_SHAPES}:sym_eq")(*layouts))


def _holds(outer: Any, inner: Any) -> bool:
    """Whether every element of ``inner``, which has the same storage, is one of ``outer``."""
    if outer.dtype != inner.dtype:
        return False
    if outer is inner or _same_layout(outer, inner):
        return True
    start = inner.storage_offset() - outer.storage_offset()
    return (
        is_dense(outer)
        and certainly(start >= 0)
        and certainly(start + span(inner) <= outer.numel())
    )


def _base_of(tensor: Any) -> Any:
    inference = torch.is_inference_mode_enabled()  # in which autograd tracks no views
    base = getattr(tensor, "_inference_mode_base", None) if inference else tensor._base
    return base if base is not None and base.dtype == tensor.dtype else tensor


def _common_base(tensors: list[Any]) -> Any:
    """A tensor that all of these lie in, or None. ``detach()`` hides a view's base from us."""
    bases = [_base_of(tensor) for tensor in tensors]
    return next((base for base in bases if all(_holds(base, other) for other in bases)), None)


def _is_whole(tensor: Any) -> bool:
    """Whether ``tensor`` is its base, at most reshaped."""
    base = _base_of(tensor)
    return base is tensor or (
        certainly(tensor.numel() == base.numel()) and is_dense(tensor) and is_dense(base)
    )


def _overlap(a: Any, b: Any) -> bool:
    """Whether two tensors of one storage certainly have a byte in common."""
    (a_start, a_end), (b_start, b_end) = (
        (t.storage_offset() * t.element_size(), (t.storage_offset() + span(t)) * t.element_size())
        for t in (a, b)
    )
    nested = certainly(a_start < b_end) and certainly(b_start < a_end)
    return certainly(a_start == b_start) or (nested and is_dense(a) and is_dense(b))


def _written_storages(arguments: dict[str, Any], written: list[str]) -> list[list[str]]:
    """For each storage that is written, the parameters that point into it."""
    functional = find("torch._subclasses.functional_tensor:FunctionalTensor")
    groups: dict[int, list[str]] = {}
    for name, value in arguments.items():
        if isinstance(value, functional) and 0 not in (n for n in value.shape if type(n) is int):
            groups.setdefault(value.elem.untyped_storage()._cdata, []).append(name)
    return [names for names in groups.values() if not set(names).isdisjoint(written)]


def _with_bases(
    arguments: dict[str, Any], written: list[str], give_up: Callable[[str, str], None]
) -> dict[str, Any]:
    """The arguments with one base for each written storage, unless a whole tensor is all of it."""
    changed = dict(arguments)
    views: dict[str, Any] = {}
    for names in _written_storages(arguments, written):
        if len(names) == 1 and _is_whole(arguments[names[0]]):
            continue
        views.update(dict.fromkeys(names))
        writers = [name for name in names if name in written]
        for members in (names, writers):
            if (base := _common_base([arguments[name] for name in members])) is not None:
                for name in members:
                    view = changed.pop(name)
                    offset = view.storage_offset() - base.storage_offset()
                    views[name] = (writers[0], list(view.shape), list(view.stride()), offset)
                changed[writers[0]] = base
                break
        else:
            for first, second in itertools.combinations(writers, 2):
                if _overlap(arguments[first], arguments[second]):
                    give_up(first, second)
    return {**changed, VIEWS: views} if views else arguments


def write_through_bases(context: Context, patches: Patches) -> None:
    """Rewrite each launch on its way into functionalization."""
    launch = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
    kernels = find(f"{_HOPS}:kernel_side_table")
    mode_type = find("torch._subclasses.functional_tensor:FunctionalTensorMode")
    api = find("torch._subclasses.functional_tensor:PythonFunctionalizeAPI")
    config = find("torch._inductor:config")
    analyse = find(f"{_HOPS}:get_mutated_tensors", "kernel_idx", "constant_args_idx", "kwargs")
    stock = launch.python_key_table[mode_type]

    def give_up(index: int, first: str, second: str) -> None:
        cause = (
            f"it writes `{first}` and `{second}`, which overlap in memory, and a compiled graph "
            "keeps only one's stores; pass views of one tensor, of one dtype and not detached"
        )
        context.faults.cannot_mend(jit_function(kernels.get_kernel(index)).__name__, cause)

    def rewritten(call: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        indices = call["kernel_idx"], call["constant_args_idx"]
        unwrapped = api().unwrap_tensors(call["kwargs"])
        written = analyse(*indices, unwrapped, call["tma_descriptor_metadata"])
        arguments = _with_bases(call["kwargs"], written, functools.partial(give_up, indices[0]))
        return {**call, "kwargs": arguments}, [name for name in written if name in arguments]

    def functionalize(mode: Any, /, *args: Any, **call: Any) -> Any:
        written = None
        # Without its post-grad passes, Inductor leaves a functional launch to eager code.
        if _for_inductor.get() and getattr(config, "use_post_grad_passes", True):
            with context.faults.catching("views"):
                if context.enabled():
                    call, written = rewritten(call)
        with scoped(_written, written):
            return stock(mode, *args, **call)

    def known_answer(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        written = _written.get()
        return original(*args, **kwargs) if written is None else written

    patches.wrap(f"{_HOPS}:get_mutated_tensors", known_answer)
    launch.python_key_table[mode_type] = functionalize
    patches.callback(launch.python_key_table.__setitem__, mode_type, stock)
