"""Sharing layers changes nothing in what cuBLAS, cuDNN and user kernels are given."""

import pytest
import torch
import torch.nn.functional as F
from cases import split
from stacks import WIDTH, Bend, Layer, attend, check_calls, kept_apart, pieces, run_bend, stack
from torch import nn

import inductor_dedup

pytestmark = pytest.mark.usefixtures("installed")
OTHER_LAYOUT = "a repeated layer: a cut would change the strides that a library is given"
OTHER_MATMUL = "a repeated layer: a cut would change whether a matmul does the addition after it"


def weight(rows=WIDTH, columns=WIDTH):
    return nn.Parameter(torch.randn(rows, columns) / columns**0.5 / 2)


class PostNorm(nn.Module):
    """Its only barrier is attention, so a piece ends in attention's transposed result."""

    def __init__(self, width=WIDTH, heads=2):
        super().__init__()
        self.heads = heads
        self.weights = nn.ParameterList(weight(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        *projections, out = self.weights
        x = x.unflatten(0, (2, -1))
        q, k, v = ((x @ w).unflatten(-1, (self.heads, -1)).transpose(1, 2) for w in projections)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.norm(x + mixed.transpose(1, 2).flatten(2) @ out).flatten(0, 1)


def after_a_kernel(layers):
    def fn(x):
        x = Bend.apply(x, 0.5)
        for layer in layers:
            x = layer(x)
        return x[:, ::2]

    return fn


def test_attentions_gradient_keeps_its_layout(device):
    layers = stack(device, lambda _: PostNorm())
    check_calls(layers, train=True, fn=after_a_kernel(layers), tolerance=1e-3)
    assert pieces() == (4, 1)


@pytest.mark.gpu
def test_cudnn_attention_gets_the_right_gradients(device):
    """Torch 2.11's keeps the first layout that it sees for a shape, and misreads any other."""
    layers = stack(device, lambda _: PostNorm(width=512, heads=4))
    fn = after_a_kernel(layers)
    x = torch.randn(512, 512, device=device)
    direction = torch.randn(512, 256, device=device)

    def gradients(run, x):
        return torch.autograd.grad((run(x) * direction).mean(), list(layers.parameters()))

    wanted = gradients(fn, x)
    layers.bfloat16()
    for run in (torch.compile(fn), fn):
        for got, right in zip(gradients(run, x.bfloat16()), wanted, strict=True):
            assert (got - right).norm() < 0.05 * right.norm()
    assert pieces() == (4, 1)


def test_a_gradient_that_arrives_in_another_layout_than_its_tensor_has(device):
    class Turned(Layer):
        def forward(self, x):
            inner = Bend.apply(x.contiguous(), 0.5) @ self.up
            return (self.down @ split(inner.tanh() @ self.down).t()).t().sin()

    layers = stack(device, lambda _: Turned(), depth=7)
    check_calls(layers, train=True)
    assert pieces() == (6, 1)


class Wide(nn.Module):
    """A tensor with long rows is read by a matmul, and saved for another."""

    def __init__(self, inner):
        super().__init__()
        self.up = weight(inner, WIDTH)
        self.down = weight(WIDTH, inner)

    def forward(self, x):
        return x + F.linear(F.linear(Bend.apply(x, 0.5), self.up).tanh(), self.down)


@pytest.mark.parametrize(
    ("inner", "train", "shared"), [(1030, True, 0), (1030, False, 6), (1056, True, 6)]
)
def test_rows_that_inductor_pads(device, inner, train, shared):
    check_calls(stack(device, lambda _: Wide(inner)), train=train)
    assert pieces()[0] == shared
    assert kept_apart() == ({} if shared else {OTHER_LAYOUT: 12})


class Parallel(nn.Module):
    """`early` is made before the layer's kernels, and `late` reads it after them."""

    def __init__(self, early, late):
        super().__init__()
        self.early = early
        self.late = late
        self.weights = nn.ParameterList(weight() for _ in range(3))

    def forward(self, x):
        first, second, third = self.weights
        early = self.early(x, first)
        middle = split(run_bend(x) @ second)
        return self.late(early, run_bend(run_bend(middle) @ second), third)


ACROSS_A_CUT = {
    "an order that suits its kernel": (
        lambda x, w: (w @ x.t()).t().contiguous().sin(),
        lambda early, other, w: early @ w + other,
        OTHER_LAYOUT,
    ),
    "a transposed tensor, viewed": (
        lambda x, w: (w @ x.t()).t().sin(),
        lambda early, other, w: (w @ early.t()).t().contiguous() + other,
        OTHER_LAYOUT,
    ),
    "an input of cat": (
        lambda x, w: x @ w,
        lambda early, other, w: torch.cat([early, other], 1) @ torch.cat([w, w]),
        OTHER_LAYOUT,
    ),
    "an addition that a matmul does": (
        lambda x, w: x @ w,
        lambda early, other, w: early + other,
        OTHER_MATMUL,
    ),
    "a bias that its readers add": (
        lambda x, w: F.linear(x, w, w[0]),
        lambda early, other, w: early * other,
        OTHER_MATMUL,
    ),
}


@pytest.mark.parametrize("case", ACROSS_A_CUT)
def test_a_cut_that_a_library_would_notice_is_not_made(device, case):
    early, late, why = ACROSS_A_CUT[case]
    inductor_dedup.install(layers="all")
    check_calls(stack(device, lambda _: Parallel(early, late), depth=7))
    assert why in kept_apart()


def test_a_plain_tensor_may_cross_a_cut_to_a_matmul(device):
    layers = stack(device, lambda _: Parallel(lambda x, w: x.sin(), lambda a, b, w: a @ w + b), 7)
    check_calls(layers)
    assert pieces() == (6, 1)


def test_checkpointed_attention(device):
    layers = stack(device, lambda _: Layer(attend))

    def fn(x):
        for layer in layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x

    check_calls(layers, train=True, fn=fn)
    assert pieces() == (6, 1)
