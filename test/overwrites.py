"""Programs that overwrite a tensor between a graph and its backward pass."""

import torch
import triton
import triton.language as tl
from cases import ramp
from torch.utils.checkpoint import checkpoint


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


def check(gradients, compiled, eager, **tolerances):
    """`gradients` gives the same for both functions."""
    torch.testing.assert_close(gradients(compiled), gradients(eager), **tolerances)


def saved_beside(result, *others):
    """In bytes, each storage that the graph behind `result` has saved, but for theirs."""
    theirs = {each.untyped_storage().data_ptr() for each in (result, *others)}
    saved = (each.untyped_storage() for each in result.grad_fn.saved_tensors)
    return sorted(each.nbytes() for each in saved if each.data_ptr() not in theirs)
