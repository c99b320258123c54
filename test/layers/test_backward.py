"""A shared layer's backward pass may write, keep or hand on tensors as an unshared one does."""

import pytest
import torch
from cases import STATIC, split
from stacks import (
    WIDTH,
    Bend,
    Layer,
    check,
    check_calls,
    kept_apart,
    pieces,
    run_bend,
    stack,
    through,
)
from support import TORCH
from torch import nn

import inductor_dedup
from inductor_dedup import testing

pytestmark = pytest.mark.usefixtures("installed")
PADDED = 1030  # Inductor pads rows of this length, so the layer's calls are written out
WRITES_INPUT = "a repeated layer: it writes one of its inputs"


def weight(rows=WIDTH, columns=WIDTH):
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5 / 2)


class Ending(nn.Module):
    """Two matmuls and a residual, and then the autograd function `last`."""

    def __init__(self, last, inner=WIDTH):
        super().__init__()
        self.last = last
        self.up = weight(WIDTH, inner)
        self.down = weight(inner, WIDTH)
        self.register_buffer("ones", torch.ones(4, WIDTH))

    def forward(self, x, *more):
        return self.last.apply(x + (x @ self.up).tanh() @ self.down, *more)


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := run_bend(x))
        return result

    @staticmethod
    def backward(ctx, grad):
        return run_bend(grad * ctx.saved_tensors[0])


def test_a_saved_result_that_the_user_holds_a_view_of_is_not_reused(device):
    layers = stack(device, lambda _: Ending(SavesItsResult, PADDED))
    check(layers, train=True, fn=lambda x: through(layers)(x).view(2, 2, WIDTH))


class AddsToScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scratch):
        ctx.save_for_backward(scratch)
        return run_bend(x)

    @staticmethod
    def backward(ctx, grad):
        return run_bend(ctx.saved_tensors[0].add_(grad)), None


@pytest.mark.parametrize(
    "scratch",
    [lambda layer: torch.zeros_like(layer.ones), lambda layer: layer.ones.clone()],
    ids=["zeros, which are merged", "a clone, which is dropped"],
)
def test_a_backward_pass_that_writes_a_tensor_from_outside(device, scratch):
    layers = stack(device, lambda _: Ending(AddsToScratch))

    def fn(x):
        scratches = list(map(scratch, layers))
        x = Bend.apply(x, 0.5)
        for layer, own in zip(layers, scratches, strict=True):
            x = layer(x, own)
        return x * 2

    check(layers, train=True, fn=fn)
    assert pieces() == (0, 0) and WRITES_INPUT in kept_apart()


class OverwritesItsInput(torch.autograd.Function):
    """As Liger's SwiGLU, which leaves a gradient in the tensor that it saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return run_bend(x)

    @staticmethod
    def backward(ctx, grad):
        return run_bend(grad.contiguous(), 0.5, 0.0, out=ctx.saved_tensors[0])


def test_a_kernel_that_overwrites_the_layers_saved_input(device):
    def fn(x):
        x = x @ layers[0].up
        for layer in layers:
            x = split(Bend.apply(OverwritesItsInput.apply(x) @ layer.up, 0.5) @ layer.down)
        return x

    layers = stack(device)
    check(layers, train=True, fn=fn)
    assert kept_apart()[WRITES_INPUT] == 6


@torch.library.custom_op("backward::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


class HalvesAView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return run_bend(x)

    @staticmethod
    def backward(ctx, grad):
        halve(grad.view(8, 8))
        return grad * 1.5


@torch.library.custom_op("backward::restride", mutates_args=())
def restride(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


restride.register_fake(torch.empty_like)
restride.register_autograd(
    lambda ctx, grad: grad.as_strided(grad.shape, grad.stride(), grad.storage_offset()) * 1.5
)


class TakesAView:
    @staticmethod
    def apply(x):
        return restride(Bend.apply(x, 0.5))


@pytest.mark.parametrize(
    ("last", "why"),
    [
        (HalvesAView, WRITES_INPUT),
        (TakesAView, "the whole graph: it depends on where a tensor lies in memory"),
    ],
    ids=["written", "viewed"],
)
def test_a_gradient_that_starts_in_the_middle_of_its_storage(device, last, why):
    layers = stack(device, lambda _: Ending(last, PADDED))
    check(layers, train=True, fn=lambda x: torch.cat([x, through(layers)(x)]) @ layers[0].up)
    assert list(kept_apart()) == [why]


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(weight() for _ in range(3))

    def forward(self, hidden, total):
        up, down, side = self.weights
        following = Bend.apply((hidden @ up).tanh() @ down, 0.5)
        return following, Bend.apply(hidden, 0.5) @ side + total


def test_a_gradient_with_gaps_is_handed_on_with_them(device):
    inductor_dedup.install(layers="all")
    layers = stack(device, lambda _: TwoStreams())

    def fn(x):
        hidden = Bend.apply(x, 0.5)
        total = Bend.apply(x * 2, 0.5)
        for layer in layers:
            hidden, total = layer(hidden, total)
        return torch.cat([Bend.apply(hidden, 0.5), total], 1)

    check_calls(layers, train=True, fn=fn)


class KeepsAnAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return run_bend(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None


@pytest.mark.skipif(TORCH < (2, 11), reason="stock refuses it too")
def test_a_tensor_kept_on_ctx_may_change_before_the_backward_pass(device):
    def gradient(run):
        x = torch.ones(4, WIDTH, device=device, requires_grad=True)
        with testing.record():
            gain.fill_(1)
            out = run(x)
            gain.fill_(2)
            return torch.autograd.grad(out.sum(), x)

    gain = torch.ones(WIDTH, device=device)
    fn = through(stack(device, lambda _: Layer(first=lambda x: KeepsAnAttribute.apply(x, gain))))
    torch.testing.assert_close(gradient(torch.compile(fn, **STATIC)), gradient(fn))
    assert pieces() == (6, 1)
