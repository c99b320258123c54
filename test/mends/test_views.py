"""Kernels that write views, aliases and tensors of which a copy was taken."""

import contextlib
import os
import random

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, ramp
from support import FLAG, stable, start_cold

import inductor_dedup
from inductor_dedup import testing


@triton.jit(do_not_specialize=["rows", "columns", "down", "across", "other_down", "other_across"])
def bump_some(first, second, rows, columns, down, across, other_down, other_across):
    """Adds to two in three elements of `first`, and then doubles every other one of `second`."""
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    inside = (row < rows) & (column < columns)
    at, chosen = first + row * down + column * across, inside & ((row + column) % 3 != 0)
    tl.store(at, tl.load(at, mask=chosen) + 100, mask=chosen)
    tl.debug_barrier()
    if second is not None:
        at, chosen = second + row * other_down + column * other_across, inside & (column % 2 == 0)
        tl.store(at, tl.load(at, mask=chosen) * 2, mask=chosen)


def bump(first, second=None):
    other = first if second is None else second
    bump_some[(1,)](first, second, *first.shape, *first.stride(), *other.stride(), num_warps=1)


def bump_in_torch(first, second=None):
    row, column = (torch.arange(n, device=first.device) for n in first.shape)
    first += 100 * ((row[:, None] + column) % 3 != 0)
    if second is not None:
        second[:, ::2] *= 2


def check(program, *inputs, **options):
    """Compares the results, and all that the inputs lie in, with those of plain torch."""
    compiled = torch.compile(lambda *args: program(bump, *args), **{**STATIC, **options})
    with testing.record() as seen:
        for make in inputs:
            ours, theirs = make(), make()
            got, expected = compiled(*ours), program(bump_in_torch, *theirs)
            torch.testing.assert_close(got, expected)
            torch.testing.assert_close(
                *([t._base if t._is_view() else t for t in each] for each in (ours, theirs))
            )
    return seen


def grid(device, rows=8, columns=12):
    return ramp(rows * columns, device).view(rows, columns).clone()


def draw_view(rng, rows, columns):
    """A function from a matrix of at least 8 by 8 to a `rows` by `columns` view of it."""
    down, across, turned = rng.choice([1, 2]), rng.choice([1, 1, 2]), rng.random() < 0.3
    top, left = rng.randrange(2), rng.randrange(2)
    from_the_end = rng.random() < 0.4  # so that its offset depends on the sizes

    def view(base):
        base = base.t() if turned else base
        start = base.shape[0] - rows * down if from_the_end else top
        return base[start : start + rows * down : down, left : left + columns * across : across]

    return view


@pytest.mark.parametrize("seed", range(int(os.environ.get("VIEWS", "10"))))
def test_all_of_the_base_is_as_in_eager_mode(installed, device, seed):
    rng = random.Random(seed)
    shape = rng.randint(2, 3), rng.randint(2, 3)
    launches = [[draw_view(rng, *shape) for _ in range(rng.randint(1, 2))] for _ in range(2)]
    dynamic, origin = seed % 2 == 1, ["temporary", "input", "part of an input"][seed % 3]
    keeps_copy, returns_view = rng.random() < 0.5, rng.random() < 0.3

    def program(write, x):
        base = x * 2 if origin == "temporary" else x
        before = base.clone() if keeps_copy else None
        for views in launches:
            write(*[view(base) for view in views])
        return (launches[0][0](base) if returns_view else base + 1), before

    def given(rows, columns):
        if origin == "part of an input":
            return lambda: [grid(device, rows + 2, columns + 4)[2:, 4:]]
        return lambda: [grid(device, rows, columns)]

    check(program, given(9, 12), *[given(11, 14)] * dynamic, dynamic=dynamic)


def chunks(write, x):
    scores = torch.full_like(x, 7.0)
    for start in range(0, 8, 4):
        part = scores[start : start + 4, :8]
        write(part)
        scores[start : start + 4, :8] = part
    return scores


def one_tensor_twice(write, x):
    out = x[:, :8] * 2
    write(out, out)
    return out


def detached_part(write, x):
    y = x * 2
    write(y[2:6, 1:5].detach())
    return y


def split_in_three(write, x):
    q, k, v = (x * 2).split(4, dim=1)
    write(q, k)
    return q + k + v


def copy_of_a_part(write, x):
    y = x[2:, 4:].clone()
    write(y)
    return y


def equal_buffers_stay_two(write, x):
    first, second = x.new_ones(4, 4), x.new_ones(4, 4)
    write(first, second)
    return first - second


def in_a_branch(write, x):
    def branch(x):
        y = x * 2
        write(y[1:5, 2:6], y[2:6, 3:7])
        return y

    return torch.cond(x.sum() > 0, branch, lambda x: x * 3, (x,))


PROGRAMS = [chunks, one_tensor_twice, detached_part, split_in_three, copy_of_a_part]


@pytest.mark.parametrize("program", [*PROGRAMS, equal_buffers_stay_two, in_a_branch])
def test_a_program_from_the_field(installed, device, program):
    check(program, lambda: [grid(device)])


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["triton.cudagraphs", "cpp_wrapper"])
def test_replayed_and_from_cpp(installed, device, option):
    def program(write, x):
        return split_in_three(write, x) + chunks(write, x)[:, :4]

    check(program, *[lambda: [grid(device)]] * 3, options={option: True})


def test_in_inference_mode(installed, device):
    with torch.inference_mode():
        check(chunks, lambda: [grid(device)])


def test_two_inputs_that_overlap(installed, device):
    def inputs():
        base = grid(device)
        return [base[1:5, 2:6], base[1:5, 3:7]]

    check(lambda write, a, b: write(a, b), inputs)


def test_a_copy_that_is_stored_in_another_input(installed, device):
    def program(write, state, history):
        history.copy_(state)
        write(state)

    check(program, lambda: [grid(device, 4, 4), torch.zeros(4, 4, device=device)])


def test_a_part_of_an_input_is_written_where_it_lies(installed, device):
    seen = check(lambda write, cache: write(cache[2:6, 4:8]), lambda: [grid(device)])
    assert "empty_strided_cuda(" not in seen.modules[0]
    assert seen.modules[0].count(".run(") == 1


@triton.jit
def shift(old, new, n):
    for i in range(1, n):
        tl.store(new + i, tl.load(old + i - 1))
        tl.debug_barrier()


@pytest.mark.parametrize("is_input", [True, False])
def test_a_kernel_reads_the_copy_that_it_is_given(installed, device, is_input):
    def fn(x):
        state = x if is_input else x + 0.5
        shift[(1,)](state.clone(), state, 12, num_warps=1)
        return state * 2

    x = ramp(12, device)
    expected = 2 * (torch.cat([x[:1], x[:-1]]) + (0 if is_input else 0.5))
    torch.testing.assert_close(torch.compile(fn, **STATIC)(x), expected)


def test_a_kernel_reads_its_own_stores_through_an_alias(installed, device):
    def fn(x):
        state = x + 1
        shift[(1,)](state[2:], state[2:], 10, num_warps=1)
        return state

    x = ramp(12, device)
    expected = torch.cat([x[:2], x[2].expand(10)]) + 1
    torch.testing.assert_close(torch.compile(fn, **STATIC)(x), expected)


def test_a_store_into_the_padding_behind_a_view(installed, device):
    def fn(x):
        padded = x * 2
        shift[(1,)](x, padded[:11], 12, num_warps=1)
        return padded + 1

    x = ramp(12, device)
    torch.testing.assert_close(torch.compile(fn, **STATIC)(x), torch.cat([2 * x[:1], x[:-1]]) + 1)


def test_views_written_in_forward_and_backward(installed, device):
    def program(write):
        class Bumped(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x * 2
                write(y[1:5, 2:6], y[2:6, 3:7])
                ctx.save_for_backward(y)
                return y * y

            @staticmethod
            def backward(ctx, grad):
                result = grad * ctx.saved_tensors[0]
                write(result[4:, 4:8])
                return result

        return lambda x: Bumped.apply(x).sum()

    x = grid(device).requires_grad_()
    losses = torch.compile(program(bump), **STATIC)(x), program(bump_in_torch)(x)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in losses))


def test_a_copy_that_the_backward_graph_reads(installed, device):
    def program(write, weight, state):
        product = weight * state.clone()
        write(state)
        return product.sum()

    gradients = []
    for run in (torch.compile(lambda *a: program(bump, *a)), lambda *a: program(bump_in_torch, *a)):
        weight = grid(device, 4, 4).requires_grad_()
        gradients.append(torch.autograd.grad(run(weight, grid(device, 4, 4)), weight))
    torch.testing.assert_close(*gradients)


def test_an_offset_that_depends_on_data(installed, device):
    def program(write, x, start):
        y, top = x * 2, start.item()
        torch._check(top >= 0)
        torch._check(top <= 4)
        write(y.narrow(0, top, 4)[:, 2:6])
        return y

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(program, *(lambda n=n: [grid(device), torch.tensor(n)] for n in (1, 3)))


def test_switched_off_two_pointers_come_apart(device):
    inductor_dedup.install(strict=True, disable="views")
    with pytest.raises(AssertionError, match="not close"):
        check(one_tensor_twice, lambda: [grid(device)])


def test_a_whole_tensor_gets_stocks_code(installed, device):
    def program(write, x):
        y = x[:4, :8] * 2
        write(y.view(8, 4))
        return y

    ours = check(program, lambda: [grid(device)])
    start_cold()
    stock = check(program, lambda: [grid(device)], options={FLAG: False})
    assert stable(ours.modules[0]) == stable(stock.modules[0])


@pytest.mark.parametrize("mended", [True, False])
def test_removing_dead_code_leaves_a_branchs_launch(device, mended):
    inductor_dedup.install(strict=True, disable=() if mended else "views")
    lost = pytest.raises(AssertionError, match="not close")
    with torch._inductor.config.patch(dce=True), contextlib.nullcontext() if mended else lost:
        check(in_a_branch, lambda: [grid(device)])
