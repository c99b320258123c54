"""What the parts of the stage tell each other during a compile, across torch's frames."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from ...support.patching import find
from ...support.scoping import scoped

_is_forward_mode_on = find("torch:_C._is_fwd_grad_enabled")  # autograd turns it off in a Function

VIEWS = "(views)"
"""Among a launch's arguments: ``{parameter: View}``, each as a plain tuple.

A view is ``(parameter with the base, size, stride, offset, dtype)``. The entry is None for a tensor
that shares a storage but no element with those that are written, and is passed as it is.
"""


class CannotCompileError(RuntimeError):
    """A compiled graph would not give eager mode's results, so this one must not be compiled."""


class OverlapError(CannotCompileError):
    """Tensors share memory in a way that a compiled graph cannot keep."""

    def __init__(self, kernel: str, cause: str) -> None:
        super().__init__(f"inductor_dedup cannot compile {kernel}: {cause}")
        self.kernel = kernel
        self.cause = cause


class StageError(CannotCompileError):
    """Our own code has failed, and stock's compile of the graph may be wrong."""

    def __init__(self, error: Exception) -> None:
        self.why = f"{type(error).__name__}: {error}"
        super().__init__(f"inductor_dedup's views stage failed on this graph ({self.why})")


@contextlib.contextmanager
def or_eager() -> Iterator[None]:
    """Around our own code. Other stages let stock carry on after a fault, but here it is wrong."""
    try:
        yield
    except CannotCompileError:
        raise
    except Exception as error:
        raise StageError(error) from error


@dataclass
class Graph:
    """One graph on its way to Inductor."""

    kernels: list[str] = field(default_factory=list)  # by name, as they are launched
    is_in_a_function: bool = False  # in the `forward` of an autograd.Function that is running
    has_regions: bool = False  # once the first call of a `nested_compile_region` is traced


@dataclass
class Frame:
    """What AOTAutograd has assumed of the inputs of one graph of Dynamo's."""

    written: set[str] = field(default_factory=set)  # each as Dynamo's guards name it
    any_may_be_written: bool = False  # a backend has split the graph, and the names are lost
    merged: bool = False  # whether some inputs are reached through their base, at fixed offsets


graph: contextvars.ContextVar[Graph | None] = contextvars.ContextVar("graph", default=None)
frame: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)


def for_inductor() -> AbstractContextManager[None]:
    """Around a compile whose functional graph only Inductor will see."""
    is_in_a_function = not (_is_forward_mode_on() or torch.is_inference_mode_enabled())
    return scoped(graph, Graph(is_in_a_function=is_in_a_function))
