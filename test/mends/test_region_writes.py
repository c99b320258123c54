"""Reads keep their order around a `nested_compile_region` that writes its operand."""

import pytest
import torch
from cases import ramp
from overwrites import add_into, bump, check

from inductor_dedup import MiscompileWarning, testing


@pytest.mark.parametrize("is_input", [False, True], ids=["a value", "an input"])
@pytest.mark.parametrize("write", [bump, lambda state: state.mul_(2)], ids=["a kernel", "an op"])
@torch.no_grad()
def test_each_read_gets_the_values_of_its_time(write, is_input, device, installed):
    @torch.compiler.nested_compile_region
    def step(x, state):
        write(state)
        return (x * state).cumsum(0)

    def program(x, state):
        state = state if is_input else state.sin()
        before = state + 1
        first = step(x, state) * state
        return before, first, step(x, state), state + 2

    def outcome(function):
        return function(ramp(8, device), state := ramp(8, device)), state

    check(outcome, torch.compile(program, fullgraph=True), program)


@pytest.mark.parametrize("writes_an_operand", [False, True])
def test_a_region_is_written_out_only_if_a_kernel(writes_an_operand, device, installed):
    @torch.compiler.nested_compile_region
    def step(x, state):
        target = state if writes_an_operand else state.sin()
        add_into[(1,)](state.cos() if writes_an_operand else state, 1, target)
        return x * target.cumsum(0)

    def program(x, state):
        return step(x, state) + step(x, state)

    def outcome(function):
        result = function(x := ramp(8, device).requires_grad_(), state := ramp(8, device))
        return result, state, torch.autograd.grad(result.sum(), x)

    with testing.record() as seen:
        check(outcome, torch.compile(program, fullgraph=True), program)
    assert ("def partitioned_fw" in seen.modules[0]) != writes_an_operand


def test_a_branch_whose_kernel_writes_an_operand_is_left_to_eager(device, installed):
    def branch(x, state):
        bump(state)
        return x * state

    def program(x, state):
        return torch.cond(x.sum() > 0, branch, lambda x, state: x + state, (x, state)) * state

    x, state = ramp(8, device), ramp(8, device)
    with pytest.warns(MiscompileWarning, match="add_into.*writes an operand of the `cond`"):
        result = torch.compile(program)(x, state)
    torch.testing.assert_close((result, state), (x * (x + 1) ** 2, x + 1))
