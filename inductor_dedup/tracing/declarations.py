"""Keeps what an author gave ``triton.autotune``, which tracing loses.

Under ``heuristics``, pruning or ``num_warps=``, tracing builds a new autotuner with an empty
``key`` and, before torch 2.16, no ``restore_value`` or ``reset_to_zero``. It then calls itself
with that autotuner, which is where we tie it to the one that the author wrote.
"""

from __future__ import annotations

import contextvars
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..fingerprint import source_of
from ..reporting.faults import CatchFaults
from ..support.scoping import scoped
from ..values.identities import Declaration, digest

if TYPE_CHECKING:
    from triton.runtime.jit import KernelInterface


# Facts about objects that torch's side table keeps alive, so a reset does not clear them.
_rebuilt: weakref.WeakKeyDictionary[Any, Declaration] = weakref.WeakKeyDictionary()
_authored: weakref.WeakSet[Any] = weakref.WeakSet()
# The kernel whose launch is being traced. Torch calls itself with the one that it rebuilds.
_tracing: contextvars.ContextVar[Any] = contextvars.ContextVar("tracing", default=None)


def jit_function(kernel: KernelInterface) -> Any:
    """The function beneath any ``autotune`` and ``heuristics`` decorators."""
    while not isinstance(kernel, JITFunction) and hasattr(getattr(kernel, "fn", None), "fn"):
        kernel = kernel.fn
    return kernel


def declaration_of(kernel: KernelInterface, *, authored: bool = False) -> Declaration:
    """The author's declaration. Pass ``authored`` for a kernel that tracing cannot have built."""
    if not isinstance(kernel, Autotuner):
        return Declaration(key=())
    if kernel in _rebuilt:
        return _rebuilt[kernel]
    key = tuple(kernel.keys) if kernel.keys or authored or kernel in _authored else None
    return Declaration(key, tuple(kernel.restore_value), tuple(kernel.reset_to_zero))


def tracing(variable: object, catch_faults: CatchFaults) -> AbstractContextManager[None]:
    """Around a traced launch: tie an autotuner that tracing has built to the author's."""
    kernel = getattr(variable, "kernel", None)
    outer = _tracing.get()
    with catch_faults():
        if isinstance(kernel, Autotuner):
            if outer is None:
                _authored.add(kernel)
            elif kernel not in _authored and jit_function(kernel) is jit_function(outer):
                _rebuilt[kernel] = declaration_of(outer)
    return scoped(_tracing, kernel)


def kernel_facts(kernels: list[Any], *, authored: bool = False) -> list[str]:
    """For each kernel, what our output depends on and stock leaves out of its keys."""
    facts = {}
    for kernel in {id(kernel): kernel for kernel in kernels}.values():
        source = source_of(jit_function(kernel))
        declared = declaration_of(kernel, authored=authored)
        configs = [each.all_kwargs() for each in getattr(kernel, "configs", ())]  # in order
        facts[id(kernel)] = digest((source.unique_because or source.digest, declared, configs))
    return [facts[id(kernel)] for kernel in kernels]
