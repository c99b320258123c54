"""Gives a late tuning copies of a launch's tensors, so that it cannot touch the program's.

Each whole storage is copied, and each tensor is made again on its copy. So overlaps and alignment
are kept, and a kernel that reaches past the view that it was given still stays inside the copy.
"""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ...support.tensors import storage_of
from .loops import Loop

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

MOST_BYTES = 2 * 2**30

# With these, a kernel may reach memory that is none of its arguments, or wait for another to write.
_RAW_ADDRESSES = re.compile(
    r"int_to_ptr|reinterpret_tensor_descriptor|ptr<!tt\.ptr|pure = false|isVolatile = true"
)


def _tensor_in(argument: object) -> Any:
    """The argument, or what a TMA descriptor or ``triton.reinterpret`` has wrapped."""
    return argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", argument)


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _is_opaque_tuple(value: object) -> bool:
    return isinstance(value, tuple) and not all(isinstance(item, int) for item in value)


def can_be_copied(loop: Loop) -> bool:
    """Whether all the memory that the launch is given can be copied, within the limit."""
    given = map(_tensor_in, tree_leaves((loop.args, loop.kwargs)))
    # A tuple that is left is of a class that Triton looks into, and that we could not make again.
    tensors = [each for each in given if hasattr(each, "data_ptr") or _is_opaque_tuple(each)]
    if not all(map(_is_plain, tensors)):
        return False
    sizes = {storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(sizes.values()) <= MOST_BYTES


def stays_within_its_arguments(kernel: CompiledKernel) -> bool:
    return not _RAW_ADDRESSES.search(kernel.asm.get("ttir", "int_to_ptr"))  # Gluon has none


def on_copies(loop: Loop) -> Loop:
    """The same launch, with other memory that holds the same."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copied(argument: Any) -> Any:
        if not _is_plain(tensor := _tensor_in(argument)):
            return argument
        if (storage := storage_of(tensor)) not in storages:
            is_pinned = tensor.is_cpu and torch.cuda.is_available()  # or no kernel could read it
            made = tensor.untyped_storage().clone()
            storages[storage] = made.pin_memory() if is_pinned else made
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        new = tensor.new_empty(0).set_(storages[storage], *layout)
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, tensor.requires_grad)
        vars(new.requires_grad_(tensor.requires_grad)).update(vars(tensor))  # for heuristics
        if argument is tensor:
            return new
        wrapper = copy.copy(argument)
        wrapper.base = new
        if hasattr(argument, "data"):
            wrapper.data = new.data
        return wrapper

    args, kwargs = tree_map(copied, (loop.args, loop.kwargs))
    return replace(loop, args=args, kwargs=kwargs)
