"""Launches that stock refuses or drops."""

import types

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, blocks, launch, launch_tuned, ramp, scale
from support import TORCH

import inductor_dedup
from inductor_dedup import testing


@triton.jit
def cap(x, out, n, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.minimum(tl.load(x + at, mask=at < n), LIMIT), mask=at < n)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_constexpr_object_is_passed_and_guarded(installed, device, dynamic):
    settings, x = types.SimpleNamespace(), ramp(50, device)
    compiled = torch.compile(
        lambda x: launch(cap, x, LIMIT=settings.limit), fullgraph=True, dynamic=dynamic
    )
    for limit in (1.5, 0.5):
        settings.limit = tl.constexpr(limit)
        torch.testing.assert_close(compiled(x), x.clamp(max=limit))


def test_a_constexpr_object_made_in_the_graph(installed, device):
    x = ramp(50, device)
    got = torch.compile(lambda x: launch(cap, x, tl.constexpr(2)), **STATIC)(x)
    torch.testing.assert_close(got, x.clamp(max=2))


@triton.jit
def with_defaults(x, out, n, gain=3, KIND: tl.constexpr = tl.float32, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n).to(KIND) * gain, mask=at < n)


@pytest.mark.parametrize(
    "kernel", [with_defaults, triton.autotune(blocks(8, 16), [])(with_defaults)]
)
def test_arguments_left_at_their_defaults(installed, device, kernel):
    x = ramp(50, device)
    torch.testing.assert_close(torch.compile(lambda x: launch_tuned(kernel, x), **STATIC)(x), 3 * x)


def pruned_twice(device):
    prune = {"early_config_prune": lambda configs, named, **_: configs[:-1]}
    tuned = triton.autotune(blocks(16, 32, 64), key=["n"], prune_configs_by=prune)(scale)
    x = ramp(50, device)
    with testing.record() as seen:
        got = torch.compile(lambda x: launch_tuned(tuned, launch_tuned(tuned, x, 3), 3), **STATIC)(
            x
        )
    torch.testing.assert_close(got, 9 * x)
    return seen


def test_a_pruned_autotuner_launched_twice(installed, device):
    seen = pruned_twice(device)
    assert seen.definitions == [1]
    assert [each.config["BLOCK"] for each in seen.benchmarks] == [16, 32]


@pytest.mark.skipif(TORCH >= (2, 12), reason="a later torch may trace it")
def test_switched_off_it_is_refused(device):
    inductor_dedup.install(strict=True, disable="launches")
    with pytest.raises(Exception, match="already tracked"):
        pruned_twice(device)


@pytest.mark.skipif(TORCH >= (2, 14), reason="a later torch refuses the keyword")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_launch_whose_analysis_fails_is_kept(installed, device, in_place):
    def fn(x):
        y = x + 1
        out = y if in_place else torch.zeros_like(x)
        scale[(1,)](y, out, 32, 3, BLOCK=32, waves_per_eu=2)  # which the analysis does not know
        return out + 1

    x = ramp(32, device)
    torch.testing.assert_close(torch.compile(fn, **STATIC)(x), 3 * x + 4)
    assert "scale" in "".join(inductor_dedup.report().advice)
