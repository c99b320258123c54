"""The backward pass has what was computed from an input before a kernel overwrote that input."""

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from support import restart

import inductor_dedup


@triton.jit
def bump(x):
    at = tl.arange(0, 8)
    tl.store(x + at, tl.load(x + at) + 1)


def launch(state):
    bump[(1,)](state)


@torch.library.custom_op("old_values::bump", mutates_args=["state"])
def hidden_launch(state: torch.Tensor) -> None:
    launch(state)


READS = {"a sine": torch.sin, "a copy": torch.clone, "a view": lambda t: t.view(2, 4).exp().view(8)}


def program_of(read, write):
    def program(x, state):
        old = read(state)
        write(state)
        return old * x

    return program


def gradients(program, device, state_has_one=False):
    x, start = ramp(8, device).requires_grad_(), ramp(8, device).requires_grad_(state_has_one)
    state = 2 * start
    wanted = (x, start) if state_has_one else (x,)
    return *torch.autograd.grad(program(x, state).sum(), wanted), state


@pytest.mark.parametrize("write", [launch, hidden_launch], ids=["launch", "custom op"])
@pytest.mark.parametrize("read", READS)
def test_the_gradient_is_eagers_where_stocks_is_not(read, write, device):
    program = program_of(READS[read], write)
    wanted = gradients(program, device)
    assert not torch.allclose(gradients(torch.compile(program), device)[0], wanted[0])
    restart()
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(gradients(torch.compile(program), device), wanted)


def test_also_if_the_input_has_a_gradient_and_dynamic_sizes(device, installed):
    program = program_of(lambda state: 3 * state, launch)
    got = gradients(torch.compile(program, dynamic=True), device, state_has_one=True)
    torch.testing.assert_close(got, gradients(program, device, state_has_one=True))
