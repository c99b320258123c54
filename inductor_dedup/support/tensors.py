"""Questions about a tensor's layout, which may have symbolic sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .patching import find

_is_wrapper = find("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
_is_transformed = find("torch:_C._functorch.is_functorch_wrapped_tensor")
_unwrapped = find("torch:_C._functorch.get_unwrapped")


def certainly(condition: Any) -> bool:
    """True only if it holds for all sizes, so that asking adds no guard."""
    if isinstance(condition, bool):
        return condition
    return bool(torch.fx.experimental.symbolic_shapes.statically_known_true(condition))


def span(tensor: torch.Tensor) -> Any:
    """The number of elements from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` certainly has no gaps, and no two elements in one place."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    left = [step for step in steps if not certainly(step[0] == 1)]
    filled = 1
    while left:
        fitting = [i for i, (_, stride) in enumerate(left) if certainly(stride == filled)]
        if not fitting:
            return False
        filled *= left.pop(fitting[0])[0]
    return True


def same_layout(a: torch.Tensor, b: torch.Tensor, *, at_any_offset: bool = False) -> bool:
    """Whether two tensors certainly have the same sizes, strides and offset."""
    layouts = ((*t.shape, *t.stride(), 0 if at_any_offset else t.storage_offset()) for t in (a, b))
    return a.dim() == b.dim() and all(certainly(x == y) for x, y in zip(*layouts, strict=True))


def storage_of(tensor: torch.Tensor) -> int:
    """A number that is equal for a tensor and its views, real or fake."""
    return int(tensor.untyped_storage()._cdata)


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Everything from a real tensor's first element to its last, as one flat view."""
    return tensor.detach().as_strided([span(tensor) if tensor.numel() else 0], [1])


def plain_tensors(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that hold the memory of ``value``, each with the expression that leads to it."""
    if not isinstance(value, torch.Tensor):
        return
    if _is_wrapper(value):
        for attribute in value.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(value, attribute), f"{name}.{attribute}")
    elif value.layout == torch.strided and not value.is_nested:
        yield name, value


def grad_fn_of(tensor: torch.Tensor) -> Any:
    """None also for a view whose base was written in a way that leaves it no history."""
    with contextlib.suppress(RuntimeError):
        return tensor.grad_fn
    return None


def under_transforms(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor as each ``torch.func`` transform sees it, innermost first, and then bare."""
    levels = [tensor]
    while _is_transformed(levels[-1]):
        levels.append(_unwrapped(levels[-1]))
    return levels


def storage_if_any(value: object) -> int | None:
    """As ``storage_of``, or None for anything but a strided tensor."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return storage_of(under_transforms(value)[-1])
    return None
