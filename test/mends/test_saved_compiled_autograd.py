"""Compiled autograd reads the old values of a saved tensor, in every step."""

import contextlib

import pytest
import torch
from cases import ramp
from overwrites import bump, check, in_a_checkpoint, sine
from torch._dynamo import compiled_autograd


def backward(loss, is_compiled=True, backend="eager", **options):
    compiling = compiled_autograd._enable(torch.compile(backend=backend))
    with compiling if is_compiled else contextlib.nullcontext():
        loss.backward(**options)


def in_the_pass(result, action):
    """Just before the backward pass of what has given `result`."""

    @torch.compiler.disable
    def hook(gradient):
        action()

    result.register_hook(hook)


def plainly(block, *args):
    return block(*args)


@pytest.mark.parametrize("run", [plainly, in_a_checkpoint])
def test_a_kernel_writes_before_the_pass(run, device, installed):
    def gradient_of(function):
        def block(x, start):
            result = function(x, state := 2 * start)
            bump(state)
            return result.cos()

        loss = run(block, x := ramp(8, device).requires_grad_(), ramp(8, device)).sum()
        backward(loss, function is not sine)
        return x.grad

    check(gradient_of, torch.compile(sine), sine)


def tail(weight):
    return weight[1:]


@pytest.mark.parametrize("part", [lambda weight: weight, tail], ids=["whole", "a view"])
@pytest.mark.parametrize("first", [0, 2], ids=["from the start", "after other steps"])
def test_the_pass_may_update_the_parameter(first, part, device, installed):
    def descend(weight):
        with torch.no_grad():
            weight.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    weight = torch.nn.Parameter(torch.rand(9, device=device))
    weight.register_post_accumulate_grad_hook(descend)
    compiled = torch.compile(lambda x, weight: (1 + weight) * x)
    for step in range(4):
        wanted = 1 + part(weight).detach()
        x = torch.rand_like(wanted, requires_grad=True)
        backward(compiled(x, part(weight)).sum(), step >= first, "inductor")
        torch.testing.assert_close(x.grad, wanted)


@torch._dynamo.config.patch(compiled_autograd=True)
def test_a_compiled_function_may_run_the_pass(device, installed):
    @torch.compile
    def step(x):
        (state.sin() * model(x)).sum().backward()

    model, state = torch.nn.Linear(8, 8, device=device), ramp(8, device)
    counts = torch._dynamo.utils.counters["compiled_autograd"]
    before = counts["captures"]
    for _ in range(2):
        step(torch.ones(4, 8, device=device))
    torch.testing.assert_close(model.bias.grad, 8 * state.sin())
    assert counts["captures"] > before


def free(state):
    state.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "write", [bump, lambda state: state.data.add_(1), free], ids=["kernel", "hidden", "freed"]
)
def test_anything_may_write_during_the_pass(write, device, installed):
    def step(is_compiled):
        x, state = ramp(8, device).requires_grad_(), ramp(8, device)
        in_the_pass(result := compiled(x, state), lambda: write(state))
        backward(result.sum(), is_compiled)
        return x.grad

    compiled = torch.compile(sine)
    for is_compiled in [*[False] * 4, True, True]:
        torch.testing.assert_close(step(is_compiled), ramp(8, device).sin())


def test_a_second_pass_reads_what_the_first_did(device, installed):
    compiled = torch.compile(sine)
    loss = compiled(x := ramp(8, device).requires_grad_(), state := ramp(8, device)).sum()
    backward(loss, retain_graph=True)
    state.add_(1)
    backward(loss)
    torch.testing.assert_close(x.grad, 2 * ramp(8, device).sin())


def test_only_the_part_that_eager_saves_is_read_anew(device, installed):
    def halves(x, state):
        return state[:8].sin() * x + state[8:] * x

    def gradient_of(function):
        result = function(x := ramp(8, device).requires_grad_(), state := ramp(16, device))
        state.data.add_(1)
        backward(result.sum(), function is not halves)
        return x.grad

    check(gradient_of, torch.compile(halves), halves)
