"""Seeded stacks of a random layer, in which one layer differs in one step: they match eager,
and libraries are called as they are without sharing.

More seeds: STACKS=200 pytest test_random_stacks.py
"""

import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from cases import split
from stacks import WIDTH, Bend, as_products, attend, check_calls, pieces, run_bend, stack
from torch import nn

HALF = WIDTH // 2
PIECES = {3: (5, 1), 22: (4, 1), 36: (8, 3)}  # found and compiled, by seed


def overwritten(a):
    copy = a.clone()
    run_bend(copy.view(-1)[: a.numel() // 2], out=copy.view(-1)[a.numel() // 2 :])
    return copy


def in_place(a, b):
    product = a * 0.5
    product[:, :HALF] += b[:, HALF:]
    return product


# Each makes a tensor from two earlier ones of its layer, and a weight.
STEPS = {
    "kernel": lambda a, b, w: Bend.apply(a.contiguous(), 0.5),
    "other kernel": lambda a, b, w: Bend.apply(a.contiguous(), 0.25),
    "matmul": lambda a, b, w: a @ w,
    "linear": lambda a, b, w: F.linear(a, w, w[0]),
    "sum": lambda a, b, w: 0.5 * (a + b),
    "gate": lambda a, b, w: a * b.sigmoid(),
    "norm": lambda a, b, w: F.layer_norm(a, [WIDTH], w[1]),
    "cat": lambda a, b, w: torch.cat([a[:, HALF:], b[:, :HALF]], 1),
    "view": lambda a, b, w: a.reshape(-1, 2, HALF).flatten(1),
    "same": lambda a, b, w: a,
    "copy": lambda a, b, w: a.clone(),
    "detached": lambda a, b, w: a + b.detach(),
    "transposed": lambda a, b, w: (w @ a.t()).t(),
    "broadcast": lambda a, b, w: a.mean(0).expand_as(b),
    "largest": lambda a, b, w: a - b.max(1, keepdim=True).values,
    "in place": lambda a, b, w: in_place(a, b),
    "attention": lambda a, b, w: attend(a.contiguous()),
    "partition": lambda a, b, w: split(a.contiguous().t()).t(),
    "overwritten": lambda a, b, w: overwritten(a.contiguous().detach()) + b,
}


class Drawn(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, nn.Parameter(torch.randn(WIDTH, WIDTH) / 6)

    def forward(self, x, y):
        values = [y, x]
        for name, other in self.program:
            values.append(STEPS[name](values[-1], values[other], self.weight))
        return values[-1], values[len(values) // 2]


def run(seed, device):
    rng = random.Random(seed)
    names = [*rng.choices(list(STEPS), k=rng.randint(4, 7)), "kernel", "matmul", "kernel"]
    rng.shuffle(names)
    usual = [(name, rng.randint(0, index + 1)) for index, name in enumerate(names)]
    odd, where, at = list(usual), rng.randrange(7), rng.randrange(len(usual))
    odd[at] = rng.choice(list(STEPS)), rng.randint(0, at + 1)
    layers = stack(device, lambda i: Drawn(tuple(odd if i == where else usual)), depth=7)

    def fn(x):
        y = x
        for layer in layers:
            x, y = layer(x, y)
        return x + y

    settings = {"train": rng.random() < 0.5, "rows": [rng.choice([4, 4, 6])], "dynamic": None}
    # A call inside a CUDA graph's replay cannot be watched.
    mode = rng.choice([None, "reduce-overhead" if device == "cpu" else None])
    # Three gradients may be summed in another order, which decides whether a matmul adds one.
    seen_as = as_products if settings["train"] else Counter
    check_calls(layers, seen_as, fn=fn, tolerance=2e-3, mode=mode, **settings)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STACKS", 0))) or PIECES)
def test_a_random_stack(seed, device, installed):
    run(seed, device)
    if seed in PIECES:
        assert pieces() == PIECES[seed]
