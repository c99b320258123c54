"""Stacks of small layers on real kernels, and one way to compare a compiled stack with eager."""

import re
from collections import Counter

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from cases import STATIC, split
from support import start_cold
from torch import nn

import inductor_dedup
from inductor_dedup import testing
from verify.calls import differences, recording_calls

WIDTH = 16


@triton.jit
def bend(x, out, n, gain, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * gain + SHIFT, mask=at < n)


def run_bend(x, gain=0.5, shift=0.25, kernel=bend, out=None):
    out = torch.empty_like(x) if out is None else out
    kernel[((x.numel() + 255) // 256,)](x, out, x.numel(), gain, shift, 256)
    return out


class Bend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return run_bend(x, gain)

    @staticmethod
    def backward(ctx, grad):
        return run_bend(grad.contiguous(), ctx.gain, 0.0), None


class Layer(nn.Module):
    """A kernel, two matmuls with `middle` between them, and a residual: five operations."""

    def __init__(self, middle=torch.tanh, first=None):
        super().__init__()
        self.middle, self.first = middle, first or (lambda x: Bend.apply(x, 0.5))
        self.up, self.down = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 8) for _ in range(2))

    def forward(self, x):
        return x + F.linear(self.middle(F.linear(self.first(x), self.up)), self.down)


def with_split(x):
    """For `middle`: an op that no CUDA graph may hold."""
    return split(x).tanh()


def attend(x):
    heads = x.view(1, -1, 2, WIDTH // 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)


def stack(device, layer=lambda index: Layer(), depth=6):
    torch.manual_seed(0)
    return nn.ModuleList(map(layer, range(depth))).to(device)


def through(layers):
    def fn(x):
        for layer in layers:
            x = layer(x)
        return x

    return fn


def results(fn, layers, rows, *, train):
    """The output, what the input and the buffers hold afterwards, and every gradient.

    With more than four rows, their number is dynamic.
    """
    torch.compiler.cudagraph_mark_step_begin()
    torch.manual_seed(rows)
    saved = [buffer.clone() for buffer in layers.buffers()]
    x = (
        torch.randn(rows, getattr(layers, "width", WIDTH))
        .to(next(layers.parameters()))
        .requires_grad_(train)
    )
    if rows > 4:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    with torch.set_grad_enabled(train):
        out = fn(x)
    found = [out, x, *layers.buffers()]
    if train:
        leaves = [x, *(p for p in layers.parameters() if p.requires_grad)]
        found += torch.autograd.grad(out.float().square().mean(), leaves, allow_unused=True)
    found = [each if each is None else each.detach().clone() for each in found]
    for buffer, before in zip(layers.buffers(), saved, strict=True):
        buffer.copy_(before)
    return found


def check(layers, *, train=False, rows=(4,), fn=None, tolerance=1e-4, **settings):
    """Compiles a stack and compares it with eager. Returns the recording."""
    fn = fn or through(layers)
    with testing.record():
        expected = [results(fn, layers, count, train=train) for count in rows]
    compiled = torch.compile(fn, **{**STATIC, **settings})
    with testing.record() as seen:
        got = [results(compiled, layers, count, train=train) for count in rows]
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    return seen


def as_products(calls):
    """The calls, with each `addmm` counted as the `mm` of its last three operands."""
    return Counter(
        re.sub(r"addmm.out\(.*?\]\[.*?\], ", "mm.out(", call) for call in calls.elements()
    )


def check_calls(layers, seen_as=Counter, **settings):
    """As `check`. Libraries and user kernels must also be called as they are without sharing."""
    with torch._inductor.config.patch(shape_padding=False):  # which a benchmark would decide
        with recording_calls() as ours:
            seen = check(layers, **settings)
        start_cold()
        inductor_dedup.install(disable="layers")
        with recording_calls() as whole:
            check(layers, **settings)
    assert not (found := differences(seen_as(whole), seen_as(ours))), "\n".join(found)
    return seen


def pieces():
    """How many were found, and how many compiled."""
    counts = inductor_dedup.report().layers
    return counts.get("found", 0), counts.get("compiled", 0)


def kept_apart():
    return inductor_dedup.report().layers_kept_apart
