"""Programs that overwrite a tensor between a graph and its backward pass."""

import contextlib
from unittest import mock

import torch
import triton
import triton.language as tl
from cases import ramp
from torch.utils.checkpoint import checkpoint

from inductor_dedup.mends.saved import calls, copies

LARGE = calls.SMALL_BYTES // 4 + 1  # the fewest float32 elements that are watched


@triton.jit
def add_into(source, gain, target):
    at = tl.arange(0, 8)
    if gain > 0:
        tl.store(target + at, tl.load(target + at) + gain * tl.load(source + at))


def bump(target, gain=1.0):
    return add_into[(1,)](torch.ones_like(target), gain, target)


def sine(x, state):
    return state.sin() * x


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.save_for_backward(state)
        return x * state

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def in_a_checkpoint(block, *args):
    return checkpoint(block, *args, use_reentrant=False)


def gradient(function, device, write=bump, make_state=lambda device: ramp(8, device)):
    x, state = ramp(8, device).requires_grad_(), make_state(device)
    result = function(x, state)
    write(state)
    return torch.autograd.grad(result.sum(), x)[0], state


def as_if_large():
    """Has every tensor watched, as a large one is."""
    return mock.patch.object(calls, "SMALL_BYTES", 0)


@contextlib.contextmanager
def noting_copies():
    """The size in bytes of each copy that is made of a watched tensor."""
    sizes, make = [], copies.Copy.__init__

    def noting(copy, storage, place):
        make(copy, storage, place)
        sizes.append(copy.values(storage).untyped_storage().nbytes())

    with as_if_large(), mock.patch.object(copies.Copy, "__init__", noting):
        yield sizes


def check_either_size(gradients, compiled, eager, **tolerances):
    """`gradients` gives the same for both functions, with the tensors copied and watched."""
    wanted = gradients(eager)
    torch.testing.assert_close(gradients(compiled), wanted, **tolerances)
    with as_if_large():
        torch.testing.assert_close(gradients(compiled), wanted, **tolerances)
