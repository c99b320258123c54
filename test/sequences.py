"""Seeded sequences of compiles in which one thing changes from each step to the next.

As a program: `sequences.py FOLDER PART SEED...` runs the first or second part of each sequence.
"""

import dataclasses
import json
import os
import random
import sys
from pathlib import Path

import torch
import triton
from cases import blocks, module, ramp
from support import restart
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codecache import PyCodeCache

import inductor_dedup
from inductor_dedup import testing

SOURCE = """
    import torch

    BIAS = tl.constexpr({bias})
    GAIN = {gain}

    @triton.jit
    def accumulate(x, total, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total + at % 4, tl.load(x + at, mask=at < n), mask=at < n)

    @triton.jit
    def highest({parameters}):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_max(peak + at % 4, tl.load(x + at, mask=at < n).to(tl.int32) + BIAS, mask=at < n)

    @triton.jit
    def bump(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 100.0)

    @torch.library.triton_op("sequences::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        out = x * GAIN
        torch.library.wrap_triton(bump)[(1,)](out, BLOCK=64)
        return out
"""
CHOICES = {
    "autocast": [None, torch.float16, torch.bfloat16],
    "grad": ["no_grad", "enable_grad", "inference_mode"],
    "aliasing": ["apart", "same", "overlapping"],
    "layout": [(8, 8), (4, 16), "transposed"],
    "bias": [1, 2],
    "gain": [2.0, 3.0],
    "order": ["x, peak, n, EVEN, BLOCK", "n, EVEN, peak, x, BLOCK", "BLOCK, EVEN, peak, n, x"],
    "setting": [{}, {"tuning": "key"}, {"records": "refresh"}, {"disable": "tune"}],
}
Step = dataclasses.make_dataclass("Step", CHOICES, frozen=True)
DEFAULTS = {"tuning": "size", "records": "use", "disable": ()}


def draw(seed):
    """A first step, then one for each other value of the thing that the seed names.

    Number 0 starts from the plainest program, so that no fault hides another.
    """
    (changed, number), rng = seed.split(), random.Random(seed)
    choose = rng.choice if int(number) else lambda values: values[0]
    first = Step(**{name: choose(values) for name, values in CHOICES.items()})
    others = [value for value in CHOICES[changed] if value != getattr(first, changed)]
    rng.shuffle(others)
    return [first, *(dataclasses.replace(first, **{changed: value}) for value in others)]


def inputs_of(step, device):
    memory = ramp(128, device) * 32
    shape = (8, 8) if step.layout == "transposed" else step.layout
    x = memory[:64].view(shape)
    y = {"apart": memory[64:].clone(), "same": x, "overlapping": memory[32:96]}[step.aliasing]
    y = y if step.aliasing == "same" else y.view(shape)
    return memory, (x.t() if step.layout == "transposed" else x), y


def programs_of(step):
    """The program with kernels, and the same in plain torch."""
    parameters = (f"{p}: tl.constexpr" if p.isupper() else p for p in step.order.split(", "))
    kernels = module(SOURCE.format(**vars(step), parameters=", ".join(parameters)))
    bump, highest = kernels.bump, triton.heuristics({"EVEN": lambda args: True})(kernels.highest)
    highest = triton.autotune(blocks(16, 32), ["n"], reset_to_zero=["peak"])(highest)
    accumulate = triton.autotune(blocks(16, 32), ["n"], reset_to_zero=["total"])(kernels.accumulate)

    def grid(meta):
        return (triton.cdiv(64, meta["BLOCK"]),)

    def with_kernels(x, y, total):
        bump[(1,)](x, BLOCK=64)
        accumulate[grid](y, total, 64)
        highest[grid](x=y, peak=(peak := torch.zeros_like(total, dtype=torch.int32)), n=64)
        return (torch.ops.sequences.scaled(x) @ y.t()).float(), peak

    def plain(x, y, total):
        x.add_(100)
        total.add_(y.reshape(16, 4).sum(0))
        peak = y.reshape(16, 4).amax(0).int() + step.bias
        return ((x * step.gain + 100) @ y.t()).float(), peak

    return with_kernels, plain


def outcome(fn, step, total):
    """The output, and all that the inputs hold afterwards."""
    memory, x, y = inputs_of(step, total.device)
    autocast = torch.autocast(total.device.type, step.autocast, enabled=bool(step.autocast))
    with getattr(torch, step.grad)(), autocast:
        product, peak = fn(x, y, total)
    return {"product": product, "peak": peak, "x": memory, "y": y, "total": total}


def mistakes(steps, device, *, plug_in, first_run=True):
    """Each tensor that a step got wrong. A running total goes from one step to the next."""
    restart()
    kernel_side_table.reset_table()
    if not first_run:  # no two runs of a program number their launches alike
        kernel_side_table.add_constant_args({})
    inductor_dedup.uninstall()
    total, found = torch.full((4,), 0.0 if first_run else 7.0, device=device), []
    for step in steps:
        PyCodeCache.cache_clear()  # or, without workers, stock tunes each text again
        if plug_in:
            inductor_dedup.install(strict=True, **{**DEFAULTS, **step.setting})
        with_kernels, plain = programs_of(step)
        expected = outcome(plain, step, total.clone())
        got = outcome(torch.compile(with_kernels, dynamic=False), step, total.clone())
        wrong = (n for n in got if not torch.allclose(got[n], expected[n], rtol=0.01))
        found += [f"{name} in {step}" for name in wrong]
        total = expected["total"]
    return found


def main(folder, part, plug_in, *seeds):
    device, found = testing.enable(), {}
    for seed in seeds:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, plug_in, seed))
        steps = draw(seed)[:1] if part == "first" else draw(seed)[1:]
        found[seed] = mistakes(steps, device, plug_in=plug_in == "with", first_run=part == "first")
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
