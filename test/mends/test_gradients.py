"""A graph keeps every gradient, and its backward pass spares the inputs."""

import pytest
import torch
from cases import STATIC, Double, launch, ramp, scale
from support import TORCH

import inductor_dedup

kept = []
RESULTS = {
    "a view": lambda y: y.view(2, 4),
    "a tensor written in place": lambda y: y.view(2, 4).clone().mul_(1),
    "a tensor that was contiguous already": lambda y: y.view(2, 4).clone().contiguous(),
    "a view, and a closure holds its base": lambda y: (lambda: y.view(2, 4))(),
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


class Holder:
    pass


KEEPERS = ("a global list", *(f"the caller's {it}" for it in ("list", "set", "object", "variable")))


def keeping(where, result):
    """Its Function stores a tensor that shares memory with the result. It has no launch."""

    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, keep):
            y = 2 * x
            keep(y)
            return result(y)

        @staticmethod
        def backward(ctx, upstream):
            return 2 * upstream.reshape(8), None

    def fn(x):
        mine, members, holder, variable = [], set(), Holder(), None

        def keep(y):
            nonlocal variable
            if where == "the caller's object":
                holder.y = y
            elif where == "the caller's variable":
                variable = y
            elif where == "the caller's set":
                members.add(y)
            else:
                (kept if where == "a global list" else mine).append(y)

        hidden = Keeping.apply(x.sin(), keep)
        stored = [*kept, *mine, *members, getattr(holder, "y", variable)][0]
        return hidden[1:], hidden, stored

    return fn


@pytest.mark.skipif(TORCH != (2, 11), reason="other releases refuse it")
@pytest.mark.parametrize("result", [lambda y: y.view(4, 2), lambda y: y.mul_(1)])
@pytest.mark.parametrize("where", KEEPERS)
def test_a_side_effect_may_keep_an_alias_of_the_result(where, result, device, installed):
    def step(run):
        kept.clear()
        x = ramp(8, device).requires_grad_()
        part, whole, stored = run(x)
        loss = part.sum() + 2 * whole.sum() + 3 * stored.sum()
        return stored, torch.autograd.grad(loss, x)

    fn = keeping(where, result)
    torch.testing.assert_close(step(torch.compile(fn, **STATIC)), step(fn))


@pytest.mark.skipif(TORCH != (2, 11), reason="only that release loses it")
def test_switched_off_the_gradient_is_lost(device):
    inductor_dedup.install(disable="launches")
    got, _ = gradient_through(RESULTS["a view"], device)
    assert not got.any()


@pytest.mark.parametrize("is_on", [True, False])
def test_the_backward_pass_does_not_overwrite_a_written_input(is_on, device):
    def fn(x, written, read):
        written.add_(1)
        return Double.apply(x * read)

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


@pytest.mark.parametrize("function", [Double, Filled])
def test_two_views_of_a_result_both_have_their_gradients(function, device, installed):
    def fn(x):
        y = function.apply(x.sin())
        return y[:16], y[16:]

    x = ramp(32, device).requires_grad_()
    first, second = torch.compile(fn, **STATIC)(x)
    (first.sum() + second.sum() + x.sum()).backward()
    torch.testing.assert_close(x.grad, 2 * x.cos() + 1)


def test_a_function_before_the_first_launch_has_its_gradient(device, installed):
    def fn(x):
        return Double.apply(Filled.apply(x.sin()))

    x = ramp(32, device).requires_grad_()
    torch.compile(fn, **STATIC)(x).sum().backward()
    torch.testing.assert_close(x.grad, 4 * x.cos())


@torch.library.custom_op("gradients::fill_doubled", mutates_args=["out"])
def fill_doubled(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(launch(scale, x, 2.0))


class BehindAnOp(Double):
    """Tracing meets no launch in it."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        fill_doubled(x, out)
        ctx.save_for_backward(out)
        return out.view(4, 8)

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream.reshape(32) + 0 * ctx.saved_tensors[0]


@pytest.mark.parametrize("is_on", [True, False])
def test_a_function_whose_kernel_is_behind_an_op_has_its_gradient(is_on, device):
    def fn(x):
        y = BehindAnOp.apply(x.sin())
        return y[:2], y

    inductor_dedup.install(strict=True, disable=() if is_on else "launches")
    x = ramp(32, device).requires_grad_()
    part, whole = torch.compile(fn, **STATIC)(x)
    (0 * part.sum() + whole.sum() + x.sum()).backward()
    assert torch.allclose(x.grad, 2 * x.cos() + 1) == (is_on or TORCH != (2, 11))


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale[(1,)](x, x, x.numel(), 2.0, BLOCK=8)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0]


class InPlaceAndMore(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1, InPlace.forward(ctx, x)

    @staticmethod
    def backward(ctx, other, upstream):
        return other + upstream * ctx.saved_tensors[0]


AFTER_A_MARK = {
    "the result": lambda y: InPlace.apply(y).sin(),
    "the argument": lambda y: InPlaceAndMore.apply(y)[0] * y,
    "both": lambda y: InPlace.apply(y) * y,
    "an earlier view": lambda y: (y[:4], InPlace.apply(y))[0] * 3,
    "the base": lambda y: InPlace.apply(y[4:]).sum() * y,
}


def after_a_mark(use, device, *, is_an_input=False, **compiling):
    """A loss and its gradient. It is compiled if there are arguments for that."""
    run = (lambda fn: torch.compile(fn, **compiling)) if compiling else (lambda fn: fn)
    x = ramp(8, device).requires_grad_()
    if is_an_input:
        loss = run(AFTER_A_MARK[use])(y := x * 2).sum() + y.sum()
    else:
        loss = run(lambda x: AFTER_A_MARK[use](x * 2))(x).sum()
    return loss, torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("use", AFTER_A_MARK)
def test_a_tensor_that_is_marked_dirty(use, device, installed):
    torch.testing.assert_close(after_a_mark(use, device, **STATIC), after_a_mark(use, device))


@pytest.mark.parametrize("use", AFTER_A_MARK)
def test_an_input_of_the_graph_that_is_marked_dirty(use, device, installed):
    got = after_a_mark(use, device, is_an_input=True, dynamic=False)
    torch.testing.assert_close(got, after_a_mark(use, device, is_an_input=True))


def test_under_fullgraph_that_is_an_error(device, installed):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="marks an input of the graph dirty"):
        after_a_mark("both", device, is_an_input=True, **STATIC)


def test_switched_off_the_mark_is_lost(device):
    inductor_dedup.install(disable="launches")
    _, got = after_a_mark("both", device, is_an_input=True, **STATIC)
    assert not torch.allclose(got, after_a_mark("both", device, is_an_input=True)[1])
