"""The types of scalar arguments, in the signature and in the mutation analysis."""

import logging
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, ramp
from support import TORCH

import inductor_dedup


@triton.jit
def describe(out, value):
    """Stores the width of `value`, whether it is a float, and a number that depends on it."""
    tl.store(out, value.dtype.primitive_bitwidth)
    tl.store(out + 1, 1 if value.dtype.is_floating() else 0)
    tl.store(out + 2, value * 64 if value.dtype.is_floating() else value >> 30)


def described(make, device, kernel=describe, **options):
    def fn(x):
        out = x.new_zeros(3, dtype=torch.int64)
        kernel[(1,)](out, make(x))
        return out

    return torch.compile(fn, **{**STATIC, **options})(ramp(8, device)).tolist()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.25, [32, 1, 16]),
        (2**31 - 1, [32, 0, 1]),
        (2**32 + 7, [64, 0, 4]),
        (-(2**33), [64, 0, -8]),
    ],
)
def test_a_literal(installed, device, value, expected):
    assert described(lambda x: value, device) == expected


def test_a_float_computed_from_a_size(installed, device):
    assert described(lambda x: 1 / x.shape[0], device, dynamic=True) == [32, 1, 8]


def test_a_float_read_from_a_tensor(installed, device):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert described(lambda x: x[2].item(), device) == [32, 1, 4]


@triton.jit
def annotated(out, value: tl.int64):
    describe(out, value << 32)


def test_an_annotation_sets_the_type(installed, device):
    assert described(lambda x: 3, device, annotated) == [64, 0, 12]


def test_switched_off_an_annotation_is_ignored(device):
    inductor_dedup.install(strict=True, disable="scalars")
    assert described(lambda x: 3, device, annotated)[0] != 64


@triton.jit
def gate(x, gain, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * gain.to(tl.float32), mask=at < n)


@pytest.mark.parametrize("mended", [True, False])
def test_a_method_of_a_scalar_does_not_defeat_the_analysis(device, mended):
    inductor_dedup.install(strict=True, disable=[] if mended else ["scalars"])

    def fn(x):
        out = torch.empty_like(x)
        gate[(1,)](x, 0.5, out, 20, BLOCK=32)
        return out

    x, log = ramp(20, device), logging.getLogger("torch._dynamo")
    with mock.patch.object(log, "handle") as logged:
        got = torch.compile(fn, **STATIC)(x)
    assert torch.equal(got, x / 2) or not mended  # torch 2.9 then drops the launch
    gave_up = any("assuming every input" in call.args[0].msg for call in logged.mock_calls)
    assert gave_up == (not mended and TORCH < (2, 12))


@triton.jit
def fill_if_long(n, out, BLOCK: tl.constexpr):
    if n > 4:
        tl.store(out + tl.arange(0, BLOCK), 7.0)


def test_a_store_that_depends_on_a_dynamic_size_is_seen(installed, device):
    def fn(x):
        out = x.new_zeros(4)
        fill_if_long[(1,)](x.shape[0], out, BLOCK=4)
        return out + 1

    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    assert [compiled(ramp(n, device))[0].item() for n in (9, 3)] == [8, 1]
