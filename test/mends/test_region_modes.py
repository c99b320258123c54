"""Each call of a `nested_compile_region` runs in its own grad and autocast modes."""

import pytest
import torch
from cases import ramp
from overwrites import check

NOT_THE_DEFAULT = {"cpu": torch.float16, "cuda": torch.bfloat16}
MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "autocast": lambda device: torch.autocast(device, NOT_THE_DEFAULT[device]),
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


BODIES = {"plain": lambda x, y: x @ y, "a Function": lambda x, y: Reverse.apply(x) @ y}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "last"])
@pytest.mark.parametrize("mode", MODES)
@torch._inductor.config.patch(shape_padding=False)  # which fails in a region, in stock
def test_one_call_is_under(mode, is_first, body, device, installed):
    region = torch.compiler.nested_compile_region(BODIES[body])
    kind = torch.device(device).type

    def program(x, y):
        plain = None if is_first else region(x, y)
        with MODES[mode](kind):
            other = region(x, y)
        return Reverse.apply(region(x, y) if is_first else plain), other

    def outcome(function):
        inputs = [(8 * ramp(4, device)).round().view(2, 2).requires_grad_() for _ in "xy"]
        plain, other = function(*inputs)
        return plain, other, torch.autograd.grad(plain.sum() + other.sum(), inputs)

    check(outcome, torch.compile(program, fullgraph=True), program)
