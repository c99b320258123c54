"""A Dynamo guard on how a graph's written inputs share memory with its other inputs.

Stock has none for inputs that were apart when it compiled, nor for the offsets of those that it
merged, so a later call that shares memory in another way runs a graph that is wrong for it. Only a
graph that writes an input, and whose inputs ``inputs`` checks, gets this guard.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ...support.patching import find, find_function
from ...support.tensors import plain_tensors
from .compiles import Frame
from .inputs import arrangement, name_of, overlaps

if TYPE_CHECKING:
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.output_graph import OutputGraph
    from torch._guards import Guard


_Guard = find("torch._guards:Guard")
_GlobalState = find("torch._dynamo.source:GlobalStateSource")
_closure = find("torch._dynamo.guards:_get_closure_vars")
_add_check = find_function("torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root")
_storage_address = find("torch._C:_storage_address")
_CHECK = "___share_memory_as_before"


@dataclass(frozen=True)
class _Sharing:
    """How the inputs shared memory in the call that was compiled."""

    written: list[int]
    overlaps: list[tuple[int, int]]
    arrangement: list[int | str] | None  # if inputs were merged; a string is a symbolic size

    def __call__(self, *tensors: torch.Tensor) -> bool:
        """Runs before each call of the graph, so the usual case is settled first."""
        if len(set(map(_storage_address, tensors))) == len(tensors):
            return not self.overlaps and not self.arrangement
        if overlaps(tensors, self.written) != self.overlaps:
            return False
        if self.arrangement is None:
            return True
        return _fits(arrangement(tensors, self.written), self.arrangement)


def _fits(numbers: Sequence[int], pattern: Sequence[int | str]) -> bool:
    """Whether each number is as in the pattern, where a symbol stands for any one value."""
    if len(numbers) != len(pattern):
        return False
    symbols: dict[str, int] = {}
    for number, wanted in zip(numbers, pattern, strict=True):
        if number != (symbols.setdefault(wanted, number) if isinstance(wanted, str) else wanted):
            return False
    return True


def _pattern(real: list[int], fake: list[Any]) -> list[int | str]:
    """The real arrangement, with a symbol wherever the graph was compiled for any value."""
    symbolic = [n.node.expr if isinstance(n, torch.SymInt) else None for n in fake]
    if len(fake) == len(real):
        pairs = zip(real, symbolic, strict=True)
        pattern = [n if s is None or s.is_number else str(s) for n, s in pairs]
        if _fits(real, pattern):
            return pattern
    return list(real)


def inputs_share_memory(
    builder: GuardBuilder, guard: Guard, *, names: list[str], check: _Sharing
) -> None:
    """Dynamo calls this as it builds a frame's guards, and shows its name as the guard's type."""
    code = f"{_CHECK}({', '.join(map(builder.arg_ref, names))})"
    shown = f"{code}  # the graph writes one of these"
    _add_check(builder, [code], [shown], {**_closure(), _CHECK: check})


def add_guard(output: OutputGraph, arguments: Sequence[Any], frame: Frame) -> None:
    """Guard the frame that Dynamo's ``output`` is for. ``arguments`` are its graph's."""
    guarded = {
        guard.originating_source
        for guard in output.guards
        if guard.create_fn_name() == "TENSOR_MATCH"
    }
    names: list[str] = []
    real = []
    fake = []
    written = []
    for argument in arguments:
        if argument.source not in guarded or argument.pass_arg_as_tensor:
            continue  # a number, or a tensor that the frame makes itself
        whole = name_of(argument.source)
        fake += [tensor for _, tensor in plain_tensors(argument.fake_tensor)]
        for name, tensor in plain_tensors(argument.example, whole):
            if frame.any_may_be_written or whole in frame.written:
                written.append(len(names))
            names.append(name)
            real.append(tensor)
    if written and len(names) > 1:
        pattern = None
        if frame.merged:
            pattern = _pattern(arrangement(real, written), arrangement(fake, written))
        check = _Sharing(written, overlaps(real, written), pattern)
        build = functools.partial(inputs_share_memory, names=names, check=check)
        output.guards.add(_Guard(_GlobalState(), build))
