"""What is computed from an input before the graph overwrites it has the old values."""

import re

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from overwrites import Times
from support import TORCH, restart
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import inductor_dedup
from inductor_dedup import testing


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


WRITES = {"launch": launch, "custom op": hidden_launch, "torch op": lambda state: state.add_(1)}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_the_gradient_is_eagers_where_stocks_is_not(read, write, device):
    program = program_of(READS[read], WRITES[write])
    wanted = gradients(program, device)
    assert not torch.allclose(gradients(torch.compile(program), device)[0], wanted[0])
    restart()
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(gradients(torch.compile(program), device), wanted)


def put(state):
    index = torch.arange(2, device=state.device)
    state[index] = state[index + 1] + 1


def put_a_slice(state):
    state[:2] = state[2:4].sum()


TWICE = {
    "launch": launch,
    "custom op": hidden_launch,
    "index": put,
    "slice": put_a_slice,
    "foreach": lambda state: torch._foreach_add_([state], 1),
}


def after_stocks_run(run):
    """Stock's cache entries are there, and must not serve."""
    run()
    restart()
    inductor_dedup.install(strict=True)
    return run()


@pytest.mark.parametrize("write", TWICE)
def test_the_value_between_two_writes_is_saved(write, device):
    def program(x, state):
        TWICE[write](state)
        return program_of(torch.sin, TWICE[write])(x, state)

    got = after_stocks_run(lambda: gradients(torch.compile(program), device))
    torch.testing.assert_close(got, gradients(program, device))


@pytest.mark.parametrize("kept", ["as a result", "in another input", "after the last write"])
@pytest.mark.parametrize("write", TWICE)
def test_a_copy_of_a_written_input_is_kept(write, kept, device):
    def program(state, other):
        for _ in range(2):
            TWICE[write](state)
        copy = other.copy_(state) if kept == "in another input" else state.clone()
        if kept != "after the last write":
            TWICE[write](state)
        return copy

    def results(function):
        copy = function(state := ramp(8, device), ramp(8, device))
        state.add_(1)
        return copy, state

    got = after_stocks_run(lambda: results(torch.compile(program)))
    torch.testing.assert_close(got, results(program))


UPDATES = {  # which Inductor may compute in their operand's memory
    "index": lambda t: t.index_copy(0, torch.arange(2, device=t.device), t[2:4].sin()),
    "slice": lambda t: t.slice_scatter(t[2:4].sin(), 0, 0, 2),
    "foreach": lambda t: torch._foreach_add([t], 1)[0],
}
STORES = {
    "copy": lambda state, new: state.copy_(new),
    "copy of a copy": lambda state, new: state.copy_(new.clone()),
    "assignment": lambda state, new: state.__setitem__(slice(None), new),
    "foreach": lambda state, new: torch._foreach_copy_([state], [new]),
}


@pytest.mark.parametrize("use", ["returned", "saved"])
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("update", UPDATES)
def test_a_value_that_is_stored_in_an_input_keeps_its_own_memory(update, store, use, device):
    def step(x, state):
        STORES[store](state, new := UPDATES[update](state))
        return new if use == "returned" else x * new

    def results(function):
        x, state = ramp(8, device).requires_grad_(use == "saved"), ramp(8, device)
        first, second = function(x, state), function(x, state)
        gradient = torch.autograd.grad((first + second).sum(), x) if use == "saved" else ()
        return first, second, state, gradient

    def compiled():
        return results(torch.compile(step))

    if use == "saved":  # stock may raise an error for it
        inductor_dedup.install(strict=True)
    got = compiled() if use == "saved" else after_stocks_run(compiled)
    torch.testing.assert_close(got, results(step))


CARRIED = {
    "itself": lambda t: t,
    "a copy": torch.clone,
    "a product with one": lambda t: t * 1,
    "a sine": torch.sin,
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("write", TWICE)
@pytest.mark.parametrize("carried", CARRIED)
def test_another_input_gets_the_old_values(carried, write, trains, device):
    def program(x, state, previous):
        y = x * state.sum()
        previous.copy_(CARRIED[carried](state))
        TWICE[write](state)
        return y

    def results(function):
        inputs = ramp(8, device), -ramp(8, device)
        return function(ramp(8, device).requires_grad_(trains), *inputs), inputs

    got = after_stocks_run(lambda: results(torch.compile(program)))
    torch.testing.assert_close(got, results(program))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_keeps_stocks_code(optimizer, device):
    if optimizer is not torch.optim.SGD and device != "cuda" and TORCH >= (2, 12):
        pytest.skip("the stand-in lacks `libdevice.mul_rn`")

    def launches():
        weights = [ramp(size, device).requires_grad_() for size in (8, 12)]
        for weight in weights:
            weight.grad = weight.detach().cos()
        with testing.record() as seen:
            torch.compile(optimizer(weights, weight_decay=0.1, foreach=True).step)()
        return [re.findall(r"(\w+)\.run\((.*)\)", code) for code in seen.modules], weights

    stocks, wanted = launches()
    restart()
    inductor_dedup.install(strict=True)
    ours, weights = launches()
    assert ours == stocks != []
    torch.testing.assert_close(weights, wanted)


def test_two_inputs_are_swapped(device):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    def results(function):
        function(*(inputs := (ramp(8, device), -ramp(8, device))))
        return inputs

    got = after_stocks_run(lambda: results(torch.compile(swap)))
    torch.testing.assert_close(got, results(swap))


def test_two_writes_stay_in_place_if_nothing_between_is_kept(device, installed):
    def program(state):
        launch(state)
        total = state.sum()
        launch(state)
        return total

    with testing.record() as seen:
        total = torch.compile(program)(ramp(8, device))
    torch.testing.assert_close(total, program(ramp(8, device)))
    assert re.findall(r"= empty_strided_cuda\((\(.*?\))", seen.modules[0]) == ["()"]


def test_also_if_all_of_the_backward_pass_is_a_functions(device, installed):
    def program(x, state):
        old = state.sin()
        state.add_(1)
        return Times.apply(x, old)

    got = gradients(torch.compile(program), device)
    torch.testing.assert_close(got, gradients(program, device))


def test_batch_norm_keeps_stocks_code(device):
    def step():
        torch.compile(torch.nn.BatchNorm1d(4).to(device))(
            ramp(8, device).view(2, 4)
        ).sum().backward()

    step()
    restart()
    inductor_dedup.install(strict=True)
    counters.clear()
    step()
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


def test_also_if_the_input_has_a_gradient_and_dynamic_sizes(device, installed):
    program = program_of(lambda state: 3 * state, launch)
    got = gradients(torch.compile(program, dynamic=True), device, state_has_one=True)
    torch.testing.assert_close(got, gradients(program, device, state_has_one=True))


def test_also_with_no_budget_for_saved_tensors(device, installed):
    program = program_of(torch.sin, launch)
    with torch._functorch.config.patch(activation_memory_budget=0):
        got = gradients(torch.compile(program), device)
    torch.testing.assert_close(got, gradients(program, device))


@pytest.mark.parametrize("write", [launch, hidden_launch], ids=["launch", "custom op"])
def test_a_checkpointed_block_may_write_an_input(write, device, installed):
    def program(x, state):
        def block(x):
            y = x.sin()
            write(state)
            return y.cos()

        return checkpoint(block, x, use_reentrant=False)

    got = gradients(torch.compile(program), device)[0]
    torch.testing.assert_close(got, gradients(program, device)[0])


def test_a_value_is_computed_before_a_custom_op_overwrites_its_source(device):
    def program(x, state):
        old = 2 * state
        y = x.view(2, 4).t() @ x.view(2, 4)
        hidden_launch(state)
        return y.view(2, 8) + old

    def result(program):
        return program(ramp(8, device).requires_grad_(), ramp(8, device))

    assert not torch.allclose(result(torch.compile(program)), result(program))
    restart()
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(result(torch.compile(program)), result(program))
