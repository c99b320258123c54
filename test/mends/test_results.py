"""A graph's results have eager mode's memory, so a kernel overwrites only the one it is given."""

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from support import TORCH, restart
from torch._dynamo.utils import counters

import inductor_dedup

FIRST, NEVER = (2, 9), (3, 0)


@triton.jit
def wipe(x):
    tl.store(x + tl.arange(0, 4), 0.0)


def of_one_tensor(first, second):
    return lambda x: (first(y := x.sin()), second(y))


def written_whole(x):
    copy = torch.empty_like(x)
    copy[:] = x
    return copy


def overwriting_its_input(x):
    y = x * torch.ones_like(x)
    x.add_(1)
    return (y.cos(), y)


MERGED = {  # each with the releases on which stock gives its last result no memory of its own
    "an input over one": (lambda x: (x / 1.0,), (2, 14), NEVER),
    "an input plus zeros": (lambda x: (x + torch.zeros_like(x),), FIRST, NEVER),
    "a result times one": (of_one_tensor(lambda y: y, lambda y: y * 1), (2, 14), NEVER),
    "a view of such": (of_one_tensor(lambda y: y, lambda y: (y * y.new_ones(8))[2:]), FIRST, NEVER),
    "two copies": (of_one_tensor(torch.clone, torch.clone), FIRST, (2, 16)),
    "two other copies": (of_one_tensor(lambda y: y**1, lambda y: torch.cat([y])), FIRST, (2, 16)),
    "two slice writes": (of_one_tensor(written_whole, written_whole), FIRST, (2, 16)),
    "an input plus shaped zeros": (lambda x: (x + x.new_zeros(2, 4).view_as(x),), FIRST, NEVER),
    "a copy of a view of a copy": (lambda x: (x.clone().view(2, 4).clone(),), FIRST, (2, 16)),
}


def after_a_kernel_wipes_the_last(function, device, needs_gradient=False):
    x = ramp(8, device).requires_grad_(needs_gradient)
    results = function(x)
    wipe[(1,)](results[-1])
    return x, *results


@pytest.mark.parametrize("name", MERGED)
def test_a_result_has_its_own_memory_whatever_stock_has_cached(name, device):
    function, since, until = MERGED[name]
    wanted = after_a_kernel_wipes_the_last(function, device)
    stocks = after_a_kernel_wipes_the_last(torch.compile(function), device)
    assert all(map(torch.allclose, stocks, wanted)) != (since <= TORCH < until)
    inductor_dedup.install(strict=True)
    for hits in (0, 1):
        restart()
        counters.clear()
        got = after_a_kernel_wipes_the_last(torch.compile(function), device)
        torch.testing.assert_close(got, wanted)
        assert not hits or counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("name", ["an input plus zeros", "a result times one", "two copies"])
def test_also_in_training_with_dynamic_sizes(name, device, installed):
    function = MERGED[name][0]
    got, wanted = (
        after_a_kernel_wipes_the_last(each, device, needs_gradient=True)
        for each in (torch.compile(function, dynamic=True), function)
    )
    torch.testing.assert_close(got, wanted)


def test_a_product_with_ones_keeps_the_values_of_an_input_that_is_overwritten(device, installed):
    got = torch.compile(overwriting_its_input)(ramp(8, device))
    torch.testing.assert_close(got, overwriting_its_input(ramp(8, device)))


def test_a_backward_kernel_may_overwrite_the_gradient_of_a_scaled_branch(device, installed):
    class Wiping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, upstream):
            wipe[(1,)](upstream)
            return upstream

    def gradient(join):
        x = ramp(8, device).requires_grad_()
        return torch.autograd.grad(join(3 * x, Wiping.apply(x)), x, ramp(8, device))

    def join(residual, branch):
        return residual + branch * torch.ones_like(branch)

    torch.testing.assert_close(gradient(torch.compile(join)), gradient(join))


def test_a_detached_product_with_one_leaves_its_source_a_gradient(device, installed):
    x = ramp(8, device).requires_grad_()
    loss, logged = torch.compile(lambda x: (loss := x.sin().sum(), loss.detach() / 1))(x)
    assert not logged.requires_grad
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.cos())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.clone(), x.sin().clone(), x.cos() + 1),
        of_one_tensor(lambda y: y**2, torch.clone),
        of_one_tensor(torch.floor, torch.clone),
    ],
)
def test_a_graph_that_stock_gets_right_is_served_from_stocks_cache(function, device):
    torch.compile(function)(ramp(8, device))
    inductor_dedup.install(strict=True)
    restart()
    counters.clear()
    torch.compile(function)(ramp(8, device))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


TWINS = {
    "a list": lambda t: torch._foreach_add([t], 1)[0],
    "a view of a copy": lambda t: t.cumsum(0).clone().view(2, 4),
}


@pytest.mark.parametrize("twin", TWINS)
def test_two_results_of_a_training_graph_are_computed_alike(twin, device, installed):
    def program(x, state):
        return x.sin(), TWINS[twin](state), TWINS[twin](state)

    def results(function):
        _, first, second = function(ramp(8, device).requires_grad_(), ramp(8, device))
        first.add_(1)
        return first, second

    torch.testing.assert_close(results(torch.compile(program)), results(program))
