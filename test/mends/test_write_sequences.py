"""Seeded programs write and copy their inputs in any order. All is then overwritten once more.

`WRITES=500` tries more of them.
"""

import os
import random

import pytest
import torch
from cases import ramp
from overwrites import bump


@torch.library.custom_op("write_sequences::mix", mutates_args=["target"])
def mix(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    target.mul_(0.5).add_(source)
    return source + 1


mix.register_fake(lambda target, source: torch.empty_like(source))


def first_two(like):
    return torch.arange(2, device=like.device)


WRITES = [
    lambda a, b: bump(a),
    lambda a, b: bump(a.view(2, 4)),
    lambda a, b: mix(a, 2 * b),
    lambda a, b: a.index_put_([first_two(a)], b[2:4] + 1),
    lambda a, b: a.index_add_(0, first_two(a), 2 * b[:2]),
    lambda a, b: a[:2].copy_(2 * b[2:4]),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a.copy_(b),
    lambda a, b: a.add_(1),
    lambda a, b: torch._foreach_add_([a], 1),
]
READS = [
    lambda a: a.clone(),
    lambda a: a.clone().clone(),
    lambda a: a.view(2, 4).clone().view(8),
    lambda a: torch.cat([a]),
    lambda a: a * 1,
    lambda a: a + a.new_zeros(8),
    lambda a: a.cumsum(0),
    lambda a: a.sin(),
    lambda a: a.index_copy(0, first_two(a), a[2:4].sin()),
    lambda a: a.slice_scatter(a[2:4].sin(), 0, 0, 2),
    lambda a: torch._foreach_add([a], 1)[0],
]


def program_of(rng):
    """Each step is a kind, a function and the places of two tensors."""
    steps, tensors = [], 2
    for _ in range(rng.randint(4, 8)):
        kind = rng.choice(["write", "write", "keep", "multiply"])
        function = rng.choice(WRITES if kind == "write" else READS)
        steps.append((kind, function, rng.choice([0, *range(tensors)]), rng.randrange(tensors)))
        tensors += kind == "keep"

    def program(x, *inputs):
        held, product = list(inputs), 2 * x
        for kind, function, a, b in steps:
            if kind == "write":
                function(held[a], held[b])
            elif kind == "keep":
                held.append(function(held[a]))
            else:
                shape = (2, 4) if b % 2 else (8,)
                product = (product.view(shape) * function(held[a]).view(shape)).view(8)
        return product, held[2:]

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("WRITES", "12"))))
def test_every_tensor_and_the_gradient_are_eagers(seed, device, installed):
    def outcome(function):
        x = ramp(8, device).requires_grad_(seed % 2 == 0)
        inputs = [ramp(8, device) + 1, ramp(8, device) / 2]
        product, kept = function(x, *inputs)
        for shift, tensor in enumerate([*inputs, *kept], 1):
            tensor.data.add_(shift)
        gradient = torch.autograd.grad(product.sum(), x) if x.requires_grad else ()
        return product, gradient, inputs, kept

    program = program_of(random.Random(seed))
    torch.testing.assert_close(outcome(torch.compile(program, fullgraph=True)), outcome(program))
