"""Compiled autograd reads the old values of a saved tensor, in every step."""

import contextlib

import pytest
import torch
from cases import ramp
from overwrites import LARGE, as_if_large, bump, check_either_size, in_a_checkpoint, sine
from support import TORCH
from torch._dynamo import compiled_autograd

from inductor_dedup.mends.saved.steps import CHECKED_STEPS

STEPS = CHECKED_STEPS + 3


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

    check_either_size(gradient_of, torch.compile(sine), sine)


def tail(weight):
    return weight[1:]


@pytest.mark.parametrize("part", [lambda weight: weight, tail], ids=["whole", "a view"])
@pytest.mark.parametrize("first", [0, CHECKED_STEPS], ids=["from the start", "after other steps"])
def test_the_pass_may_update_the_parameter(first, part, device, installed):
    if first and part is tail and TORCH > (2, 11):
        pytest.skip("one pass is then stock's, and newer releases fail to compile it")

    def descend(weight):
        with torch.no_grad():
            weight.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    weight = torch.nn.Parameter(torch.rand(LARGE + 1, device=device))
    weight.register_post_accumulate_grad_hook(descend)
    compiled = torch.compile(lambda x, weight: (1 + weight) * x)
    for step in range(STEPS):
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


@pytest.mark.parametrize("first", [0, CHECKED_STEPS + 1], ids=["always", "later"])
@pytest.mark.parametrize(
    "write", [bump, lambda state: state.data.add_(1)], ids=["kernel", "hidden"]
)
def test_anything_may_write_during_the_pass(write, first, device, installed):
    def step(writes):
        x, state = ramp(8, device).requires_grad_(), ramp(8, device)
        in_the_pass(result := compiled(x, state), lambda: writes and write(state))
        backward(result.sum())
        return x.grad

    compiled = torch.compile(sine)
    with as_if_large():
        for number in range(STEPS):
            torch.testing.assert_close(step(number >= first), ramp(8, device).sin())


def test_a_second_pass_reads_what_the_first_did(device, installed):
    compiled = torch.compile(sine)
    with as_if_large():
        for _ in range(CHECKED_STEPS + 1):
            loss = compiled(x := ramp(8, device).requires_grad_(), state := ramp(8, device)).sum()
            backward(loss, retain_graph=True)
            state.add_(1)
            backward(loss)
            torch.testing.assert_close(x.grad, 2 * ramp(8, device).sin())


def test_a_late_first_pass_may_undo_a_hidden_write(device, installed):
    def step(is_compiled):
        x, state = ramp(8, device).requires_grad_(), ramp(8, device)
        in_the_pass(result := compiled(x, state), lambda: state.data.copy_(ramp(8, device)))
        state.data.zero_()
        backward(result.sum(), is_compiled)
        torch.testing.assert_close(x.grad, ramp(8, device).sin())

    compiled = torch.compile(sine)
    with as_if_large():
        for number in range(STEPS):
            step(number >= CHECKED_STEPS)


@pytest.mark.parametrize(
    "frees", [("first",), ("first last", "", "last"), ("", "first last")], ids=str
)
def test_some_layers_memory_may_be_freed_until_the_pass(frees, device, installed):
    def layer(x, is_freed):
        result = compiled(x, state := ramp(8, device))

        def fill():
            state.untyped_storage().resize_(32)
            state.data.copy_(ramp(8, device))

        in_the_pass(result, fill)
        if is_freed:
            state.untyped_storage().resize_(0)
        return result

    compiled = torch.compile(sine)
    with as_if_large():
        for freed in frees * 2:
            x = ramp(8, device).requires_grad_()
            backward(layer(layer(x * 1, "first" in freed), "last" in freed).sum())
            torch.testing.assert_close(x.grad, ramp(8, device).sin() ** 2)


def test_a_write_to_a_tensor_that_eager_saves_a_part_of_is_an_error(device, installed):
    def step(write):
        x, state = ramp(8, device).requires_grad_(), ramp(16, device)
        result = compiled(x, state)
        write(state)
        backward(result.sum())
        return x.grad

    compiled, values = torch.compile(lambda x, s: s[:8].sin() * x + s[8:] * x), ramp(16, device)
    torch.testing.assert_close(step(lambda state: None), values[:8].sin() + values[8:])
    with pytest.raises(RuntimeError, match=r"shape \[16\].*the program has changed"):
        step(bump)


def test_tensors_are_told_apart_whichever_is_large(device, installed):
    def both(x, a, b):
        return a.sin() * x + b.cos() * x  # saves nothing else, which would change the key

    compiled = torch.compile(both, dynamic=True)
    for step, rows in enumerate([*[(16, LARGE)] * (CHECKED_STEPS + 1), (LARGE, 16)]):
        a, b = (torch.rand(2, n, device=device)[:, :4].detach() for n in rows)
        x = torch.rand(2, 4, device=device, requires_grad=True)
        loss = compiled(x, a, b).sum()
        compiling = compiled_autograd._enable(torch.compile(dynamic=True), dynamic=True)
        with compiling if step >= CHECKED_STEPS else contextlib.nullcontext():  # one is copied
            loss.backward()
        torch.testing.assert_close(x.grad, a.sin() + b.cos())
