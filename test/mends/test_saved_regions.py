"""What a `nested_compile_region` saves has eager's memory, and nothing else is put there."""

import pytest
import torch
from cases import ramp
from overwrites import check, gradient, in_a_checkpoint, saved_beside
from support import TORCH, restart

import inductor_dedup

pytestmark = pytest.mark.usefixtures("no_padding")


@pytest.fixture
def no_padding():
    with torch._inductor.config.patch(shape_padding=False):  # which fails in a region, in stock
        yield


REGIONS = {  # by what each saves
    "its operands": lambda x, state: (x * state).sin(),
    "a view of an operand": lambda x, state: (x.view(-1, 2) @ state[:4].view(2, 2).t()).flatten(),
    "its result": lambda x, state: (x * state).cumsum(0).tanh(),
    "its result's base": lambda x, state: (x * state).view(2, -1).cumsum(0).tanh().flatten(),
    "more than its result": lambda x, state: torch.cat([state, x]).cumsum(0).tanh()[8:],
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("saved", REGIONS)
def test_what_a_region_saves_is_not_reused_also_after_stocks_run(saved, dynamic, device):
    region = torch.compiler.nested_compile_region(REGIONS[saved])

    def program(x, state):
        for _ in range(3):
            x = (region(region(x.exp(), state), state) / 2).cumsum(0).cos().cumsum(0) / 8
        return x

    def gradient_of(function):
        return gradient(function, device, write=lambda _: None)

    gradient_of(torch.compile(program, dynamic=dynamic))
    restart()
    inductor_dedup.install(strict=True)
    check(gradient_of, torch.compile(program, dynamic=dynamic), program, rtol=1e-3, atol=1e-7)


def test_a_region_may_restride_an_operand_that_has_an_offset(device, installed):
    region = torch.compiler.nested_compile_region(lambda x, y: x @ y.as_strided((2, 2), (1, 2)))

    def program(x, state):
        return region(x.view(4, 2), state[4:])

    check(lambda f: gradient(f, device, lambda _: None), torch.compile(program), program)


@torch.library.custom_op("saved_regions::exp", mutates_args=())
def opaque_exp(x: torch.Tensor) -> torch.Tensor:
    """A graph saves its result, which it cannot compute again."""
    return x.exp()


opaque_exp.register_fake(lambda x: torch.empty_like(x))
opaque_exp.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)

RESULTS = {  # each is in memory that eager mode saves
    "the saved tensor": lambda y: y.tanh(),
    "a view of it": lambda y: y.view(-1, 2).exp().t().t().flatten(),
    "a part of it": lambda y: opaque_exp(y.repeat(2))[8:],
    "a part of a part": lambda y: opaque_exp(y.repeat(2)).view(2, -1)[1],
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("result", RESULTS)
def test_a_result_that_eager_saves_is_read_anew(result, dynamic, device, installed):
    region = torch.compiler.nested_compile_region(lambda x, y: RESULTS[result](x * y / 4))

    def program(x, state):
        return region(region(region(x, state), state), state)

    def gradient_of(function):
        result = function(x := ramp(8, device).requires_grad_(), ramp(8, device))
        result.data.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(program, dynamic=dynamic), program)


def test_a_saved_result_is_not_copied(device, installed):
    region = torch.compiler.nested_compile_region(lambda x: x.tanh())
    result = torch.compile(lambda x: region(x))(ramp(8, device).requires_grad_())
    assert saved_beside(result) == []


def test_a_result_that_eager_does_not_save_may_be_overwritten(device, installed):
    region = torch.compiler.nested_compile_region(lambda x: (y := x.cumsum(0), (2 * y).sin()))

    def program(x):
        return region(region(x)[1])

    def gradient_of(function):
        kept, result = function(x := ramp(8, device).requires_grad_())
        kept.data.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(program), program)


def test_each_call_saves_the_result_of_the_one_before(device, installed):
    region = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight.t()).tanh())

    def program(x, weight):
        first = region(x, weight)
        return first[1:].sum() + region(region(first, weight), weight).sum()

    def gradients(function):
        inputs = [ramp(16, device).view(4, 4).div(4).requires_grad_() for _ in "xw"]
        return torch.autograd.grad(function(*inputs), inputs)

    check(gradients, torch.compile(program, dynamic=True), program)


@pytest.mark.skipif(TORCH < (2, 10), reason="stock cannot compile it")
def test_an_operand_that_eager_saves_in_a_region_within_another_is_read_anew(device, installed):
    inner = torch.compiler.nested_compile_region(lambda x: x.sin())
    outer = torch.compiler.nested_compile_region(lambda x: inner(x).cumsum(0))

    def gradient_of(function):
        result = function(x := ramp(8, device).requires_grad_())
        x.data.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(lambda x: outer(x)), outer)


@pytest.mark.parametrize("overwritten", [0, 1], ids=["its input", "its result"])
def test_a_checkpoints_result_is_saved_and_not_computed_again(overwritten, device, installed):
    region = torch.compiler.nested_compile_region(lambda x, y: x * y)

    def program(x, weight):
        square = in_a_checkpoint(lambda x: x @ x, x)
        return region(square, weight) + region(square, 2 * weight), square

    def gradient_of(function):
        x, weight = (ramp(4, device).view(2, 2).clone().requires_grad_() for _ in "xw")
        result, square = function(x, weight)
        (x, square)[overwritten].data.add_(1)
        return torch.autograd.grad(result.sum(), weight)

    check(gradient_of, torch.compile(program), program)


def test_every_other_call_is_in_a_checkpoint(device, installed):
    region = torch.compiler.nested_compile_region(lambda x, y: (x * y).cumsum(0).sin() * x)

    def program(x, state):
        for _ in range(2):
            x = region(in_a_checkpoint(region, x, state), state)
        return x

    check(lambda f: gradient(f, device, lambda _: None), torch.compile(program), program)
