"""Makes a launch that writes a view, or an aliased tensor, write the base that they lie in.

Stock gives the kernel a separate copy of each written tensor and scatters it back. Before torch
2.15 the copy of a view may hold the wrong elements. In every release, two pointers into one tensor
come apart, and a store just outside a view is lost. No release up to 2.16 makes this needless.

Here the functional launch takes the base in place of its views, with a note of where each view
lies. Only ``launches`` can read that note, so this acts only on graphs that go to Inductor.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from typing import TYPE_CHECKING, Any

import torch

from ...context import Context
from ...support.patching import Patches, Stock, find
from ...support.scoping import scoped
from ...support.tensors import certainly, is_dense, same_layout, span, storage_of
from ...tracing.declarations import jit_function
from . import compiles
from .compiles import VIEWS, OverlapError, or_eager
from .memory import may_overlap, place_of
from .roots import origins

if TYPE_CHECKING:
    from torch._subclasses.functional_tensor import FunctionalTensorMode


_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_FUNCTIONAL = "torch._subclasses.functional_tensor"
_FunctionalTensor = find(f"{_FUNCTIONAL}:FunctionalTensor")
# What a launch writes, for when stock's functionalization asks again of the rewritten one.
_written: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("written", default=None)


def _holds(outer: torch.Tensor, inner: torch.Tensor) -> bool:
    """Whether every element of ``inner``, which has the same storage, is one of ``outer``."""
    if outer.element_size() != inner.element_size():
        return False
    if outer is inner or same_layout(outer, inner):
        return True
    start = inner.storage_offset() - outer.storage_offset()
    return (
        is_dense(outer)
        and certainly(start >= 0)
        and certainly(start + span(inner) <= outer.numel())
    )


def _base_of(tensor: torch.Tensor, mode: FunctionalTensorMode) -> Any:
    """The earliest tensor that ``tensor`` is a view of, among those with elements of its size."""
    width = tensor.element_size()
    return next(each for each in origins(tensor, mode) if each.element_size() == width)


def _common_base(tensors: list[torch.Tensor], mode: FunctionalTensorMode) -> Any:
    """A tensor that all of these lie in, or None."""
    bases = [_base_of(tensor, mode) for tensor in tensors]
    return next((base for base in bases if all(_holds(base, other) for other in bases)), None)


def _is_whole(tensor: torch.Tensor, mode: FunctionalTensorMode) -> bool:
    """Whether ``tensor`` is its base, at most reshaped."""
    base = _base_of(tensor, mode)
    if base is tensor or same_layout(base, tensor):
        return True
    return certainly(tensor.numel() == base.numel()) and is_dense(tensor) and is_dense(base)


def _written_storages(arguments: dict[str, Any], written: list[str]) -> list[list[str]]:
    """For each storage that is written, the parameters that point into it."""
    groups: dict[int, list[str]] = {}
    for name, value in arguments.items():
        if isinstance(value, _FunctionalTensor) and not any(certainly(n == 0) for n in value.shape):
            groups.setdefault(storage_of(value.elem), []).append(name)
    return [names for names in groups.values() if not set(names).isdisjoint(written)]


def _check_apart(
    kernel: str, tensors: dict[str, Any], written: list[str], joined: list[str], why: str
) -> None:
    """Refuse a launch in which two tensors of one storage overlap, and would come apart."""
    for first, second in itertools.combinations(tensors, 2):
        pair = {first, second}
        if pair.isdisjoint(written) or pair.issubset(joined):
            continue
        if may_overlap(place_of(tensors[first]), place_of(tensors[second])):
            cause = (
                f"`{first}` and `{second}` overlap in memory and it writes one of them, "
                f"which a compiled graph cannot follow {why}"
            )
            raise OverlapError(kernel, cause)


def _with_bases(
    kernel: str, arguments: dict[str, Any], written: list[str], mode: FunctionalTensorMode
) -> dict[str, Any]:
    """The arguments with one base for each written storage, unless a whole tensor is all of it."""
    changed = dict(arguments)
    views: dict[str, Any] = {}
    for names in _written_storages(arguments, written):
        if len(names) == 1 and _is_whole(arguments[names[0]], mode):
            continue
        views.update(dict.fromkeys(names))
        writers = [name for name in names if name in written]
        joined: list[str] = []
        for members in (names, writers):
            if (base := _common_base([arguments[name] for name in members], mode)) is not None:
                for name in members:
                    view = changed.pop(name)
                    offset = view.storage_offset() - base.storage_offset()
                    where = (list(view.shape), list(view.stride()), offset, view.dtype)
                    views[name] = (writers[0], *where)
                changed[writers[0]] = base
                joined = members
                break
        tensors = {name: arguments[name] for name in names}
        _check_apart(kernel, tensors, written, joined, "when their elements differ in size")
    return {**changed, VIEWS: views} if views else arguments


def write_through_bases(context: Context, patches: Patches) -> None:
    """Rewrite each launch on its way into functionalization."""
    launch = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
    kernels = find(f"{_HOPS}:kernel_side_table")
    mode_type = find(f"{_FUNCTIONAL}:FunctionalTensorMode")
    api = find(f"{_FUNCTIONAL}:PythonFunctionalizeAPI")
    config = find("torch._inductor:config")
    analyse = find(f"{_HOPS}:get_mutated_tensors", "kernel_idx", "constant_args_idx", "kwargs")
    stock = launch.python_key_table[mode_type]

    def rewritten(
        kernel: str, given: dict[str, Any], written: list[str], mode: FunctionalTensorMode
    ) -> Any:
        if getattr(config, "use_post_grad_passes", True):
            return _with_bases(kernel, given, written, mode)
        # Inductor then leaves a functional launch to eager code, which cannot read our note.
        for names in _written_storages(given, written):
            tensors = {name: given[name] for name in names}
            _check_apart(kernel, tensors, written, [], "without Inductor's post-grad passes")
        return given

    def functionalize(mode: FunctionalTensorMode, /, *args: Any, **call: Any) -> Any:
        graph = compiles.graph.get()
        if graph is None or not context.enabled():
            return stock(mode, *args, **call)
        with or_eager():
            kernel = jit_function(kernels.get_kernel(call["kernel_idx"])).__name__
            graph.kernels.append(kernel)
            given = call["kwargs"]
            indices = call["kernel_idx"], call["constant_args_idx"]
            unwrapped = api().unwrap_tensors(given)
            descriptors = call["tma_descriptor_metadata"]
        written = analyse(*indices, unwrapped, descriptors)  # stock's, as are its errors
        with or_eager():
            arguments = rewritten(kernel, given, written, mode)
        with (
            scoped(_written, [name for name in written if name in arguments]),
            or_eager() if VIEWS in arguments else contextlib.nullcontext(),
        ):
            return stock(mode, *args, **{**call, "kwargs": arguments})

    def known_answer(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        written = _written.get()
        return original(*args, **kwargs) if written is None else written

    patches.wrap(f"{_HOPS}:get_mutated_tensors", known_answer)
    launch.python_key_table[mode_type] = functionalize
    patches.callback(launch.python_key_table.__setitem__, mode_type, stock)
