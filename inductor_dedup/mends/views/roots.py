"""Finds the tensor that a view was taken from, during functionalization.

Autograd's ``_base`` is not enough: ``detach()``, a change of dtype and inference mode all hide it.
The first tensor that functionalization makes for a storage is the one that the others are views of.

It is held weakly until a second tensor shares its storage. Torch detaches what a factory function
has just made if anyone else holds it, and that ``detach`` would cut the gradient of its views.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock
from ...support.tensors import storage_of
from . import compiles

if TYPE_CHECKING:
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode


_ROOTS = "_inductor_dedup_roots"  # of a functionalization mode, with which they are freed


def _root(mode: FunctionalTensorMode, storage: int) -> Any:
    root = vars(mode).get(_ROOTS, {}).get(storage)
    return root() if isinstance(root, weakref.ref) else root


def track(context: Context, patches: Patches) -> None:
    """Note the first tensor of each storage."""

    def new(original: Stock, kind: type, elem: torch.Tensor, mode: FunctionalTensorMode) -> Any:
        tensor = original(kind, elem, mode)
        # Without a root, a launch that needs one is refused, so a fault here is not wrong.
        with context.faults.catching("views"):
            if compiles.graph.get() and elem.layout == torch.strided and context.enabled():
                roots = vars(mode).setdefault(_ROOTS, {})
                root = _root(mode, storage := storage_of(elem))
                roots[storage] = weakref.ref(tensor) if root is None else root
        return tensor

    path = "torch._subclasses.functional_tensor:FunctionalTensor.__new__"
    patches.wrap(path, new, "cls", "elem", "mode")


def origins(tensor: FunctionalTensor, mode: FunctionalTensorMode) -> list[Any]:
    """The functional tensors that ``tensor`` comes from, the earliest first and itself last."""
    storage = storage_of(tensor.elem)
    found = [_root(mode, storage), tensor._base, tensor]
    # `set_` may have moved one to another storage.
    return [each for each in found if each is not None and storage_of(each.elem) == storage]
