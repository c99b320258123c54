"""An edit to a kernel behind a `triton_op` is seen, however the op finds that kernel."""

import itertools

import pytest
import torch
from cases import STATIC, module, ramp
from support import restart
from torch._dynamo.utils import counters

import inductor_dedup

SOURCE = """
import torch
from torch.library import triton_op, wrap_triton

@triton.jit
def step(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * {gain}, mask=at < n)

class Registry:
    kernels = {{"default": step}}

    def pick(self):
        return self.kernels["default"]

@triton_op("stale::{name}", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x)
    wrap_triton({lookup})[(2,)](x, out, 50, BLOCK=32)
    return out

@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n), mask=at < n)

@triton_op("stale::{name}_outer", mutates_args=())
def outer(x: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x)
    wrap_triton(copy)[(2,)](x, out, 50, BLOCK=32)
    return out

outer.register_autograd(lambda ctx, grad: op(grad.contiguous()))
{more}
"""
NAMES = (f"op{number}" for number in itertools.count())


def gains_and_hits(device, lookup, *, backward=False, more=""):
    """Compiles as three runs would: the second has the same kernel, the third an edited one."""
    name, gains, hits = next(NAMES), [], []
    for gain in (2.0, 2.0, 5.0):
        module(SOURCE.format(name=name, gain=gain, lookup=lookup, more=more))
        op = getattr(torch.ops.stale, f"{name}_outer" if backward else name).default
        restart()
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        counters.clear()
        x = ramp(50, device).requires_grad_(backward)
        result = torch.compile(lambda x, op=op: op(x) + 0, **STATIC)(x)
        ratio = torch.autograd.grad(result.sum(), x)[0] if backward else result / x
        gains.append(ratio.median().item())
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    return gains, hits


@pytest.mark.parametrize("lookup", ["step", "Registry().pick()", "globals()['st' + 'ep']"])
def test_an_edit_misses_and_no_edit_hits(installed, device, lookup):
    assert gains_and_hits(device, lookup) == ([2, 2, 5], [0, 1, 0])


def test_an_op_that_only_the_backward_formula_calls(installed, device):
    assert gains_and_hits(device, "step", backward=True) == ([2, 2, 5], [0, 1, 0])


def test_an_op_whose_body_we_cannot_run_always_misses(installed, device):
    more = "op.register_fake(lambda x: torch.empty_like(x))"
    assert gains_and_hits(device, "Registry().pick()", more=more) == ([2, 2, 5], [0, 0, 0])


def test_switched_off_the_kernel_is_stale(device):
    inductor_dedup.install(strict=True, disable="op_keys")
    assert gains_and_hits(device, "Registry().pick()") == ([2, 2, 2], [0, 1, 1])
