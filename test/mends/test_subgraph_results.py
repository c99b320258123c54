"""A region, a branch or a loop may give a slice, or one tensor twice. So may its backward pass."""

import pytest
import torch
from cases import ramp
from overwrites import bump, check
from support import restart

import inductor_dedup


def joined(x, y):
    return torch.cat([y, x]).cumsum(0)


SLICES = {
    "a slice": lambda x, y: joined(x, y)[8:],
    "one that is not aligned": lambda x, y: joined(x, y)[1:9],
    "a view of a copy of one": lambda x, y: joined(x, y).view(4, 4)[2:].clone().view(8),
    "a chunk": lambda x, y: joined(x, y).chunk(2)[1],
}


def as_a_region(body):
    """Called twice, since newer releases write out a region that is called once."""
    region = torch.compiler.nested_compile_region(lambda x, y: body(x, y))
    return lambda x, y: (region(x, y) + region(x / 1.0, y)) / 2


def as_a_branch(body):
    return lambda x, y: torch.cond(x.sum() < 99, body, lambda x, y: body(y, x), (x, y))


def as_a_loop(body):
    return lambda x, y: torch.while_loop(
        lambda turn, _: turn < 1, lambda turn, x: (turn + 1, body(x, y)), (x.new_zeros(()), x)
    )[1]


def program_of(block):
    return lambda x, y: (block(x.exp(), y.cumsum(0) / 8) / 8).sin().cumsum(0)


def check_results(compiled, eager, device, *, trains=False):
    def outcome(function):
        inputs = [(ramp(8, device) / each).requires_grad_(trains) for each in (2, 3)]
        result = function(*inputs)
        return result, trains and torch.autograd.grad(result.sum(), inputs)

    check(outcome, compiled, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrapped", [as_a_region, as_a_branch, as_a_loop])
@pytest.mark.parametrize("body", SLICES)
def test_a_result_with_an_offset(body, wrapped, device, installed):
    compiled = torch.compile(program_of(wrapped(SLICES[body])), fullgraph=True)
    check_results(compiled, program_of(SLICES[body]), device)


def test_stocks_wrong_graph_is_not_taken_from_the_cache(device):
    body = SLICES["a slice"]
    program = program_of(as_a_branch(body))
    with pytest.raises(AssertionError, match="not close"):
        check_results(torch.compile(program), program_of(body), device)
    restart()
    inductor_dedup.install(strict=True)
    check_results(torch.compile(program), program_of(body), device)


GRADIENTS = {
    "slices": lambda x, y: joined(x, y).sin().view(2, -1).sum(0),
    "one tensor twice": lambda x, y: (x + y).sin(),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("body", GRADIENTS)
def test_a_regions_gradients_are(body, dynamic, device, installed):
    program = program_of(as_a_region(GRADIENTS[body]))
    check_results(torch.compile(program, dynamic=dynamic), program, device, trains=True)


@torch.library.custom_op("subgraph_results::double", mutates_args=["target"])
def double(target: torch.Tensor) -> None:
    target.mul_(2)


LONG_SLICES = {
    "a slice": lambda x, y: joined(joined(x, y), y)[8:],
    "a copy of one": lambda x, y: joined(joined(x, y), y)[8:].clone(),
    "one of a cheap value": lambda x, y: (2 * joined(joined(x, y), y))[8:],
}


@pytest.mark.parametrize("write", [bump, double], ids=["a kernel", "a custom op"])
@pytest.mark.parametrize("body", LONG_SLICES)
def test_a_view_of_a_regions_result_is_written(body, write, device, installed):
    region = torch.compiler.nested_compile_region(LONG_SLICES[body])

    def program(x, y):
        first, second = region(x, y), region(y, x)
        write(first[4:12])
        old = second.clone()
        write(second[:8])
        return torch.stack([first, second, old])

    check_results(torch.compile(program, fullgraph=True), program, device)


def test_a_view_of_a_result_with_gaps_is_written(device, installed):
    region = torch.compiler.nested_compile_region(lambda x, y: joined(x, y).view(4, 4)[:, 1:3])

    def program(x, y):
        first, second = region(x, y), region(y, x)
        double(first[1:])
        return first + second

    check_results(torch.compile(program, fullgraph=True), program, device)


def restrided(*place):
    region = torch.compiler.nested_compile_region(SLICES["one that is not aligned"])
    return lambda x, y: region(x, y).sum() + region(y, x).as_strided(*place)


def test_such_a_result_may_be_given_other_strides(device, installed):
    program = restrided((2, 3), (1, 2))
    check_results(torch.compile(program, fullgraph=True), program, device)


@pytest.mark.parametrize("place", [((4,), (1,), 2), ((12,), (1,))], ids=["an offset", "past it"])
def test_what_lies_beside_such_a_result_is_refused(place, device, installed):
    with pytest.raises(RuntimeError, match="take the slice outside"):
        torch.compile(restrided(*place))(ramp(8, device), ramp(8, device))


def test_the_region_itself_may_read_there(device, installed):
    block = as_a_region(lambda x, y: joined(x, y).as_strided((8,), (1,), 4))
    check_results(torch.compile(program_of(block), fullgraph=True), program_of(block), device)
