"""A graph with a launch keeps every gradient, and its backward pass spares the inputs."""

import pytest
import torch
from cases import STATIC, launch, ramp, scale
from support import TORCH

import inductor_dedup

kept = []
RESULTS = {
    "a view": lambda y: y.view(2, 4),
    "a tensor written in place": lambda y: y.view(2, 4).clone().mul_(1),
    "a tensor that was contiguous already": lambda y: y.view(2, 4).clone().contiguous(),
    "a view, with other tensors kept": lambda y: kept.append(y + 1) or y.view(2, 4),
}


def gradient_through(result, device):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return result(launch(scale, x.view(-1), 2.0))

        @staticmethod
        def backward(ctx, upstream):
            return launch(scale, upstream.contiguous().view(-1), 2.0).view(2, 4)

    def fn(x):
        hidden = Doubling.apply(x.sin())
        return hidden[:, 1:], hidden

    x = ramp(8, device).view(2, 4).requires_grad_()
    part, whole = torch.compile(fn, **STATIC)(x)
    loss = part.sum() + 2 * whole.sum()
    got = torch.autograd.grad(loss, x)[0] if loss.requires_grad else torch.zeros_like(x)
    return got, 2 * x.detach().cos() * torch.tensor([2, 3, 3, 3], device=device)


@pytest.mark.parametrize("result", RESULTS)
def test_a_functions_result_has_its_gradient(result, device, installed):
    if "kept" in result and TORCH < (2, 11):
        pytest.skip("Dynamo allows no side effect in a Function")
    torch.testing.assert_close(*gradient_through(RESULTS[result], device))


@pytest.mark.skipif(TORCH != (2, 11), reason="later releases refuse it")
def test_a_side_effect_may_keep_the_base_of_the_result(device, installed):
    gradient_through(lambda y: kept.append(y) or y.view(2, 4), device)
    torch.testing.assert_close(kept[-1], 2 * ramp(8, device).sin())


@pytest.mark.skipif(TORCH != (2, 11), reason="only that release loses it")
def test_switched_off_the_gradient_is_lost(device):
    inductor_dedup.install(disable="launches")
    got, _ = gradient_through(RESULTS["a view"], device)
    assert not got.any()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(scale, x, 2.0)

    @staticmethod
    def backward(ctx, upstream):
        return launch(scale, upstream.contiguous(), 2.0)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_backward_pass_does_not_overwrite_a_written_input(is_on, device):
    def fn(x, written, read):
        written.add_(1)
        return Doubled.apply(x * read)

    inductor_dedup.install(strict=True, disable=() if is_on else "views")
    x, base = ramp(32, device).requires_grad_(), ramp(64, device)
    wanted = torch.cat([base[:32] + 1, base[32:]])
    torch.compile(fn, **STATIC)(x, base[:32], base[:32]).sum().backward()
    torch.testing.assert_close(x.grad, 2 * wanted[:32])
    assert torch.equal(base, wanted) == is_on


class Filled(torch.autograd.Function):
    """It writes a new tensor in place, as a launch does."""

    @staticmethod
    def forward(ctx, x):
        return torch.zeros_like(x).add_(2 * x)

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


@pytest.mark.parametrize("function", [Doubled, Filled])
def test_two_views_of_a_result_both_have_their_gradients(function, device, installed):
    if function is Filled and TORCH == (2, 11):
        pytest.skip("stock loses this gradient, and the graph has no launch")

    def fn(x):
        y = function.apply(x.sin())
        return y[:16], y[16:]

    x = ramp(32, device).requires_grad_()
    first, second = torch.compile(fn, **STATIC)(x)
    (first.sum() + second.sum() + x.sum()).backward()
    torch.testing.assert_close(x.grad, 2 * x.cos() + 1)


def test_a_function_before_the_first_launch_has_its_gradient(device, installed):
    def fn(x):
        return Doubled.apply(Filled.apply(x.sin()))

    x = ramp(32, device).requires_grad_()
    torch.compile(fn, **STATIC)(x).sum().backward()
    torch.testing.assert_close(x.grad, 4 * x.cos())
