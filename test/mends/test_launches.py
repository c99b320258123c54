"""Launches that Dynamo used to refuse, and those that we can only warn about."""

import types
import warnings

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


class Clearing(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        args[1].zero_()
        return super().run(*args, **kwargs)


class ClearingElsewhere(triton.runtime.Autotuner):
    def prepare(self, named):
        for name in self.keys:
            named[name].fill_(0)

    def run(self, *args, **kwargs):
        self.prepare(dict(zip(self.arg_names, args, strict=False)))
        return super().run(*args, **kwargs)


class Doubling(triton.runtime.Autotuner):
    def run(self, x, *args, **kwargs):
        return super().run(x * 2, *args, **kwargs)


class Remembering(triton.runtime.Autotuner):
    """Chooses a config from its own notes, as kernel libraries do."""

    def recall(self, key, named):
        self.cache[key] = self.configs[len(named) % len(self.configs)]

    def run(self, *args, **kwargs):
        key = tuple(str(getattr(each, "dtype", each)) for each in args)
        if key not in self.cache:
            self.recall(key, dict(zip(self.arg_names, args, strict=False)))
        return super().run(*args, **kwargs)


def warnings_for(kind, device):
    tuned = kind(scale, scale.arg_names, blocks(32), [], None, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(lambda x: launch_tuned(tuned, launch_tuned(tuned, x, 2), 2))
        compiled(ramp(50, device))
    return [str(w.message) for w in caught if w.category is inductor_dedup.MiscompileWarning]


@pytest.mark.parametrize("kind", [Clearing, ClearingElsewhere, Doubling])
def test_a_run_that_changes_arguments_is_named_once(installed, device, kind):
    (message,) = warnings_for(kind, device)
    assert "scale" in message and f"{kind.__name__}.run" in message
    report = inductor_dedup.report()
    assert list(report.to_dict()["hazards"]) == ["scale"]
    assert f"scale may be miscompiled: a compiled graph never calls {kind.__name__}" in str(report)


def test_a_run_that_only_picks_a_config_is_not(installed, device):
    assert warnings_for(Remembering, device) == []
    assert inductor_dedup.report().hazards == {}


def test_switched_off_nothing_is_named(device):
    inductor_dedup.install(strict=True, disable="hazards")
    assert warnings_for(Clearing, device) == []
