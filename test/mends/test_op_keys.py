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

def directly(kernel, grad, **more):
    out = torch.zeros_like(grad)
    wrap_triton(kernel)[(2,)](grad.contiguous(), out, 50, BLOCK=32, **more)
    return out

{more}
"""
NAMES = (f"op{number}" for number in itertools.count())


def gains_and_hits(device, lookup, *, backward=False, more=""):
    """Compiles as three runs would: the second has the same kernel, the third an edited one."""
    name, gains, hits = next(NAMES), [], []
    for gain in (2.0, 2.0, 5.0):
        module(
            SOURCE.format(
                name=name, gain=gain, lookup=lookup, more=more.format(name=name, gain=gain)
            )
        )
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


@pytest.mark.parametrize("lookup", ["step", "Registry().pick()"])
def test_an_edit_misses_and_no_edit_hits(installed, device, lookup):
    assert gains_and_hits(device, lookup) == ([2, 2, 5], [0, 1, 0])


def test_a_body_that_computes_a_name_always_misses(installed, device):
    assert gains_and_hits(device, "globals()['st' + 'ep']") == ([2, 2, 5], [0, 0, 0])


FORMULA = "outer.register_autograd(lambda ctx, grad: {})"
BY_A_SETTING = """
@triton.jit
def times(x, out, n, GAIN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * GAIN, mask=at < n)

SETTINGS = dict(gain={gain})
outer.register_autograd(lambda ctx, grad: directly(times, grad, GAIN=SETTINGS["gain"]))
"""
FORMULAS = {
    "an op": "",
    "an op by name": FORMULA.format("torch.ops.stale.{name}(grad.contiguous())"),
    "a method": FORMULA.format("directly(Registry().pick(), grad)"),
    "a setting": BY_A_SETTING,
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_kernel_that_only_the_backward_formula_launches(installed, device, formula):
    found = gains_and_hits(device, "step", backward=True, more=FORMULAS[formula])
    assert found == ([2, 2, 5], [0, 1, 0])


def test_a_formula_that_computes_its_kernels_name_always_misses(installed, device):
    more = FORMULA.format("directly(globals()[''.join(['st', 'ep'])], grad)")
    assert gains_and_hits(device, "step", backward=True, more=more) == ([2, 2, 5], [0, 0, 0])


def test_a_formula_that_asks_about_the_ranks_always_misses(installed, device):
    more = FORMULA.format("op(grad.contiguous()) / (1 + torch.distributed.is_initialized())")
    assert gains_and_hits(device, "step", backward=True, more=more) == ([2, 2, 5], [0, 0, 0])


COUNTED = """
def formula(ctx, grad):
    print("formula")
    return op(grad.contiguous())

outer.register_autograd(formula, setup_context=lambda ctx, inputs, output: print("setup"))
Registry.pick = lambda self: print("body") or step
"""


def without_gradients(op, x):
    with torch.no_grad():
        return op(x) + 1


PROGRAMS = {
    "inference": without_gradients,
    "unused gradient": lambda op, x: op(x).detach() * x,
    "training": lambda op, x: op(x) + 1,
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_users_code_runs_as_often_as_in_stock(device, program, capsys):
    def printed_on_a_miss_and_a_hit():
        name = next(NAMES)
        source = SOURCE.format(name=name, gain=2.0, lookup="Registry().pick()", more=COUNTED)
        ops = module(source)
        printed = []
        for _ in range(2):
            restart()
            torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
            compiled = torch.compile(lambda x: PROGRAMS[program](ops.outer, ops.op(x.detach()) + x))
            result = compiled(ramp(50, device).requires_grad_())
            if result.requires_grad:
                result.sum().backward()
            printed.append(capsys.readouterr().out.split())
        return printed

    stocks = printed_on_a_miss_and_a_hit()
    inductor_dedup.install(strict=True)
    ours = printed_on_a_miss_and_a_hit()
    assert ours == stocks
    assert [each.count("formula") for each in ours] == [program == "training", 0]


def test_an_op_whose_body_we_cannot_run_always_misses(installed, device):
    more = "op.register_fake(lambda x: torch.empty_like(x))"
    assert gains_and_hits(device, "Registry().pick()", more=more) == ([2, 2, 5], [0, 0, 0])


def test_switched_off_the_kernel_is_stale(device):
    inductor_dedup.install(strict=True, disable="op_keys")
    assert gains_and_hits(device, "Registry().pick()") == ([2, 2, 2], [0, 1, 1])


def test_an_op_in_a_nested_region_still_hits(installed, device):
    op = module(SOURCE.format(name=next(NAMES), gain=2.0, lookup="step", more="")).op
    x = ramp(50, device)
    region = torch.compiler.nested_compile_region(lambda x: op(x))
    for hits in (0, 1):
        restart()
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        counters.clear()
        compiled = torch.compile(lambda x: region(x) + 0)
        torch.testing.assert_close(compiled(x), 2 * x)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
