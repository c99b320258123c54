"""What a tuning leaves in the tensors, by `reset_to_zero` and `restore_value` or by accident."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, blocks, module, ramp
from support import restart

import inductor_dedup
from inductor_dedup import testing

SOURCE = """
    @triton.jit
    def accumulate({parameters}):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total + at % 4, tl.load(x + at * step, mask=at < n), mask=at < n)
        if extra is not None:
            tl.atomic_add(extra + at % 4, 1.0, mask=at < n)
"""
ORDERS = [
    "n, EVEN, total, x, extra, step, BLOCK",
    "BLOCK, EVEN, extra, step, total, x, n",
    "x, BLOCK, total, EVEN, n, step, extra",
]


def accumulating(order, declared, *, rebuilt):
    parameters = (f"{p}: tl.constexpr" if p.isupper() else p for p in order.split(", "))
    kernel = module(SOURCE.format(parameters=", ".join(parameters))).accumulate
    if rebuilt:
        kernel = triton.heuristics({"EVEN": lambda args: args["n"] % 32 == 0})(kernel)
    tuned = triton.autotune(blocks(16, 32), key=["n"], **{declared: ["extra", "total"]})(kernel)
    return tuned, {} if rebuilt else {"EVEN": False}


@pytest.mark.parametrize("declared", ["reset_to_zero", "restore_value"])
@pytest.mark.parametrize(
    ("order", "rebuilt", "with_extra"),
    [(order, i % 2 == 0, i % 3 == 0) for i, order in enumerate(ORDERS * 2)],
)
def test_every_order_and_kind_of_argument(declared, order, rebuilt, with_extra, device, installed):
    tuned, more = accumulating(order, declared, rebuilt=rebuilt)
    start = 0.0 if declared == "reset_to_zero" else 100.0

    def fn(x, total, extra):
        def grid(meta):
            return (triton.cdiv(40, meta["BLOCK"]),)

        tuned[grid](x=x, total=total, extra=extra if with_extra else None, n=40, step=1, **more)

    x, total, extra = ramp(40, device), *(torch.full((4,), start, device=device) for _ in "ab")
    with testing.record() as seen:
        torch.compile(fn, **STATIC)(x, total, extra)
    assert len(seen.benchmarks) == 2
    torch.testing.assert_close(x, ramp(40, device))
    torch.testing.assert_close(total, x.view(-1, 4).sum(0) + start)
    assert extra.tolist() == [start + 10 * with_extra] * 4


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_grid_with_more_symbols_than_the_kernel_has_constexprs(rebuilt, device, installed):
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]

    @triton.autotune(configs, key=[], reset_to_zero=["total"])
    @triton.jit
    def count(total):
        tl.atomic_add(total, 1.0)

    def fn(x):
        total = x.new_zeros(1)
        count[x.shape[0], x.shape[1]](total, **({"num_stages": 2} if rebuilt else {}))
        return total

    assert torch.compile(fn, dynamic=True)(torch.ones(3, 5, device=device)).item() == 15


@triton.jit
def add_into(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at % 4, tl.load(x + at, mask=at < n), mask=at < n)


def add_ones(shapes, total, **declared):
    """A new run that adds 16 to each element of `total` for each shape. Returns its tunings."""
    restart()
    tuned = triton.autotune(blocks(16, 32), key=["n"], **declared)(add_into)

    def fn(x, total):
        tuned[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](x, total, 64)

    with testing.record() as seen:
        for shape in shapes:
            torch.compile(fn, **STATIC)(torch.ones(shape, device=total.device), total)
    return len(seen.benchmarks) // 2


ADDED_BY = {
    "another shape": ({}, {}, (8, 8)),
    "another shape, with the tune stage off": ({}, {"disable": "tune"}, (8, 8)),
    "a refresh": ({}, {"records": "refresh"}, (4, 16)),
    "installing over stock's cache": (None, {}, (4, 16)),
}


@pytest.mark.parametrize(
    ("reason", "declared"),
    list(itertools.product(ADDED_BY, [{"reset_to_zero": ["total"]}, {}])),
    ids=str,
)
def test_a_tuning_that_stock_would_not_run_keeps_a_running_total(reason, declared, device):
    before, after, shape = ADDED_BY[reason]
    if before is not None:
        inductor_dedup.install(strict=True, **before)
    add_ones([(4, 16)], torch.zeros(4, device=device), **declared)
    inductor_dedup.install(strict=True, **after)
    total = torch.full((4,), 5.0, device=device)
    assert (add_ones([shape], total, **declared), total.tolist()) == (1, [21.0] * 4)


def test_a_shipped_record_counts_as_the_first_tuning(root, device, tmp_path):
    add_ones([(4, 16)], torch.zeros(4, device=device), reset_to_zero=["total"])
    (root / "inductor").rename(tmp_path / "gone")
    total = torch.zeros(4, device=device)
    assert add_ones([(4, 16), (8, 8)], total, reset_to_zero=["total"]) == 1
    assert total.tolist() == [32.0] * 4


def test_the_first_tuning_resets_as_stocks_does(device, installed):
    total = torch.full((4,), 5.0, device=device)
    assert (add_ones([(4, 16)], total, reset_to_zero=["total"]), total.tolist()) == (1, [16.0] * 4)
