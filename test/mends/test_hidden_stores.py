"""A store counts, whichever way its pointer takes through the kernel."""

import pytest
import sympy
import torch
import triton
import triton.language as tl
from cases import ramp
from torch._higher_order_ops import triton_kernel_wrap as hops

import inductor_dedup


@triton.jit
def after_an_early_return(first, second, n):
    p = second + tl.arange(0, 8)
    if tl.num_programs(0) < n:
        if tl.program_id(0) > 100:
            return
        p += tl.program_id(0) * 8
    tl.store(p, tl.load(first + tl.arange(0, 8)))


@triton.jit
def swapped_by_for(first, second, n):
    p, q = first + tl.arange(0, 8), second + tl.arange(0, 8)
    for _ in range(n):
        tl.store(p, tl.load(p) + 1)
        p, q = q, p


@triton.jit
def swapped_by_while(first, second, n):
    p, q, trips = first + tl.arange(0, 8), second + tl.arange(0, 8), 0
    while trips < n:
        tl.store(p, tl.load(p) + 1)
        p, q, trips = q, p, trips + 1


@triton.jit
def swapped_in_a_helper(first, second, n):
    swapped_by_for(first, second, n)


@triton.jit
def kept_by_a_loop_without_trips(first, second, n):
    p = second
    for _ in range(tl.program_id(0) * n):
        p = first
    tl.store(p + tl.arange(0, 8), 3.0)


@triton.jit
def swapped_as_integers(first, second, n):
    p, q = first.to(tl.int64), second.to(tl.int64)
    for _ in range(n):
        tl.store(p.to(tl.pointer_type(tl.float32)) + tl.arange(0, 8), 3.0)
        p, q = q, p


@triton.jit
def advance(p, q):
    return p + 1, q + 1


@triton.jit
def advanced_by_a_helper(first, second, n):
    for _ in range(n):
        tl.store(second, tl.load(first))
        first, second = advance(first, second)


@triton.jit
def both_after_early_returns(first, second, n):
    if tl.num_programs(0) < n:
        if tl.program_id(0) > 100:
            return
        first += 1
    if tl.num_programs(1) < n:
        if tl.program_id(1) > 100:
            return
        second += 1
    tl.store(second, tl.load(first))


@triton.jit
def reduced_by_a_descriptor(first, second, n):
    target = tl.make_tensor_descriptor(second, [2, 4], [4, 1], [2, 4])
    target.atomic_add([0, 0], tl.load(first + tl.arange(0, 8)).reshape(2, 4))


@triton.jit
def plus(pointer, total):
    return total + tl.load(pointer)


@triton.jit
def only_advanced(first, second, n):
    p, total = first + tl.arange(0, 8), tl.zeros([8], tl.float32)
    for i in range(n):
        total = plus(p, total)
        if i % 2:
            p += 1
        else:
            p = first + tl.arange(0, 8)
    while n > 0:
        total += tl.load(p)
        p, n = p + 1, n - 1
    tl.store(second + tl.arange(0, 8), total)


@triton.jit
def swapped_but_only_read(first, second, n):
    p, q, total = first, first + 1, 0.0
    for _ in range(n):
        total = plus(p, total)
        p, q = q, second
    tl.store(second, total + tl.load(p))


@triton.jit
def twice(x):
    return x + x


def written(kernel, device, n=4):
    """What torch says that a launch writes."""
    with torch._subclasses.FakeTensorMode():
        tensors = {name: torch.empty(8, device=device) for name in ("first", "second")}
    table = hops.kernel_side_table
    indices = table.add_kernel(kernel), table.add_constant_args({"n": n})
    return sorted(hops.get_mutated_tensors(*indices, tensors, {}))


HIDDEN = [
    after_an_early_return,
    swapped_by_for,
    swapped_by_while,
    swapped_in_a_helper,
    swapped_as_integers,
    kept_by_a_loop_without_trips,
]


@pytest.mark.parametrize("kernel", HIDDEN, ids=lambda kernel: kernel.__name__)
def test_a_graph_sees_the_write_that_stock_misses(kernel, device):
    def program(x):
        first, second = 2 * x, 3 * x
        before = second + 1
        kernel[(1,)](first, second, 4)
        return first + 1, second + 1, before

    assert "second" not in written(kernel, device)
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(torch.compile(program)(ramp(8, device)), program(ramp(8, device)))


@pytest.mark.parametrize("kernel", HIDDEN, ids=lambda kernel: kernel.__name__)
def test_a_backward_pass_is_kept_from_it(kernel, device, installed):
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    result = torch.compile(lambda x, state: state.sin() * x)(x, state)
    kernel[(1,)](-ramp(8, device), state, 4)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], ramp(8, device).sin())


@pytest.mark.parametrize(
    "kernel",
    [
        after_an_early_return,
        reduced_by_a_descriptor,
        only_advanced,
        swapped_but_only_read,
        advanced_by_a_helper,
        both_after_early_returns,
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_a_tensor_that_is_only_read_does_not_count(kernel, device, installed):
    assert written(kernel, device) == ["second"]


def test_a_failed_analysis_does_not_spoil_the_next(device, installed):
    @triton.jit
    def mapped(n, first, second):
        tl.store(second, tl.map_elementwise(twice, tl.load(first + tl.arange(0, 8))).sum() + n)

    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    result = torch.compile(lambda x, state: state.sin() * x)(x, state)
    assert written(mapped, device, n=sympy.Symbol("n")) == ["first", "second"]
    swapped_by_for[(1,)](state, -ramp(8, device), 1)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], ramp(8, device).sin())
