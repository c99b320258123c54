"""Seeded pairs of launches that differ in one thing, or in nothing that matters."""

import dataclasses
import random

import pytest
import torch
import triton
from cases import PARTITIONED, STATIC, Case, blocks, module, ramp, split
from support import run_case

SOURCE = """
    BIAS = tl.constexpr({bias})

    @triton.jit
    def helper(v):
        return v * {factor}

    @triton.jit
    def kernel(x, out, extra, n, gain, ADD: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        v = helper(tl.load(x + at, mask=at < n).to(tl.float32)) * gain {operator} BIAS + ADD
        if extra is not None:
            v += tl.load(extra + at, mask=at < n)
        tl.store(out + at, v, mask=at < n)
"""
CHOICES = {
    "operator": ["+", "-"],
    "bias": [0.5, 2.0, 2],
    "factor": [2.0, -3.0],
    "add": [1, 1.0, 4],
    "extra": [False, True],
    "dtype": [torch.float32, torch.float16],
    "configs": [(16,), (64,), (16, 32), (32, 64)],
    "num_warps": [None, 1, 2],
    "n": [40, 50, 48],
    "gain": [0.5, 2.0, -1.0],
    "key": [("n",), ("n", "gain"), ()],
    "copy": [0, 1],
}
Launch = dataclasses.make_dataclass("Launch", CHOICES, frozen=True)


def expected_definitions(a, b, changed):
    tuned = len(a.configs) > 1
    if changed == "gain":
        return 2 if tuned and "gain" in a.key else 1
    if changed == "n":
        return 2 if tuned or (a.n % 16 == 0) != (b.n % 16 == 0) else 1
    if changed == "key":  # integers count whatever the key says
        return 2 if tuned and ("gain" in a.key) != ("gain" in b.key) else 1
    return 1 if changed == "copy" else 2


def launcher(spec, modules):
    text = SOURCE.format(**vars(spec))
    if (text, spec.copy) not in modules:
        modules[text, spec.copy] = module(text)
    kernel = triton.autotune(blocks(*spec.configs), key=list(spec.key))(
        modules[text, spec.copy].kernel
    )
    options = {"num_warps": spec.num_warps} if spec.num_warps else {}
    n, gain, add, extra = spec.n, spec.gain, spec.add, spec.extra

    def run(x, y):
        out = torch.zeros_like(y)
        arguments = (x, out, y if extra else None, n, gain, add)
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](*arguments, **options)
        return out

    return run


def reference(spec, x, y):
    bias = spec.bias if spec.operator == "+" else -spec.bias
    return x.float() * spec.factor * spec.gain + bias + spec.add + (y if spec.extra else 0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("changed", CHOICES)
def test_pair(changed, seed, device, installed):
    draw = random.Random(f"{changed} {seed}")
    a = Launch(**{name: draw.choice(values) for name, values in CHOICES.items()})
    others = [value for value in CHOICES[changed] if repr(value) != repr(getattr(a, changed))]
    b = dataclasses.replace(a, **{changed: draw.choice(others)})
    modules = {}
    first, second = launcher(a, modules), launcher(b, modules)

    def fn(xa, ya, xb, yb):
        return split(first(xa, ya)), second(split(xb), yb)

    def plain(xa, ya, xb, yb):
        return reference(a, xa, ya), reference(b, xb, yb)

    inputs = [t for s in (a, b) for t in (ramp(s.n, device).to(s.dtype), ramp(s.n, device) + 1)]
    seen = run_case(Case(fn, plain, [tuple(inputs)], None, draw.choice([STATIC, PARTITIONED])))
    assert seen.definitions == [expected_definitions(a, b, changed)], (a, b)
