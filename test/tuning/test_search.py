"""How much is timed and built: the race between configs, and `search="quick"`."""

import collections
import math

import pytest
import torch
import triton
from cases import STATIC, launch_tuned, ramp, scale
from support import autotuned, copy_of_scale, restart, run_eagerly
from triton.backends.nvidia.driver import CudaDriver

import inductor_dedup
from inductor_dedup import SettingsError, testing
from inductor_dedup.tuning import timing


def run_compiled(kernel, x, timing):
    with testing.record(timing=timing) as seen:
        got = torch.compile(lambda x: launch_tuned(kernel, x, 2.0), **STATIC)(x)
    torch.testing.assert_close(got, 2 * x)
    return seen


@pytest.mark.parametrize("run", [run_eagerly, run_compiled])
@pytest.mark.parametrize(
    ("disable", "times_timed"), [((), [1, 2, 3, 3]), ("timing", [1, 1, 1, 1])], ids=str
)
def test_the_time_goes_to_the_close_ones(run, disable, times_timed, device):
    inductor_dedup.install(strict=True, disable=disable)
    times = {8: 2.0, 16: 1.1, 32: 1.0, 64: 1.01}
    seen = run(autotuned(*times), ramp(100, device), timing=lambda _, c: times[c["BLOCK"]])
    counts = collections.Counter(launch.config["BLOCK"] for launch in seen.timings)
    assert ([counts[block] for block in times], len(seen.benchmarks)) == (times_timed, 4)
    assert seen.launches[-1].config["BLOCK"] == 32


@pytest.mark.parametrize("run", [run_eagerly, run_compiled])
def test_a_first_timing_is_short(run, device, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    def benchmark(fn, rep, quantiles=None, **more):
        lengths.append(rep)
        return [len(lengths)] * 3 if quantiles else len(lengths)

    lengths = []
    # On the class: on an instance, older pytest leaves a copy that hides later patches of this.
    monkeypatch.setattr(CudaDriver, "get_benchmarker", lambda _: benchmark)
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmark)
    if "benchmark" in vars(benchmarker):  # the stand-in's, in place of torch's dispatch
        monkeypatch.setattr(benchmarker, "benchmark", lambda **k: benchmarker.benchmark_gpu(**k))
    inductor_dedup.install(strict=True)
    kernel, x = autotuned(), ramp(100, device)

    def fn(x):  # with no kernel of Inductor's own
        kernel[(8,)](x, out := torch.empty_like(x), 100, 2.0)
        return out

    (fn if run is run_eagerly else torch.compile(fn))(x)
    inductor_dedup.uninstall()
    assert lengths == [timing.FIRST_MILLISECONDS] * 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, [2, 2, 2, 8, 8, 8, 40, 40, 40]), ({"rep": 7}, [7] * 3), ({"warmup": 1}, [100] * 3)],
    ids=["no length", "rep", "warmup"],
)
def test_a_wrapper_of_tritons_benchmark_is_brief_unless_it_names_a_length(
    given, expected, device, monkeypatch
):
    """fla wraps the driver's benchmark in this way, to clean up after it."""

    def benchmark(fn, warmup=25, rep=100, quantiles=None):
        lengths.append(rep)
        return [1.0] * 3

    def do_bench(fn, quantiles):
        wrapped.append(fn)
        return triton.runtime.driver.active.get_benchmarker()(fn, quantiles=quantiles, **given)

    lengths, wrapped = [], []
    monkeypatch.setattr(CudaDriver, "get_benchmarker", lambda _: benchmark)
    inductor_dedup.install(strict=True)
    launch_tuned(autotuned(do_bench=do_bench), ramp(100, device), 2.0)
    assert triton.runtime.driver.active.get_benchmarker() is benchmark
    inductor_dedup.uninstall()
    assert (lengths, len(wrapped)) == (expected, len(expected))


def test_a_leader_that_was_lucky_loses_to_one_that_was_dropped():
    true = {"lucky": 2.0, "also lucky": 2.0, "steady": 1.5, "broken": math.inf}
    times = timing.settle({**true, "lucky": 1.0, "also lucky": 1.1}, lambda config, _: true[config])
    assert times == true


@pytest.mark.parametrize("run", [run_eagerly, run_compiled])
def test_a_busy_moment_does_not_cost_the_best_config_its_place(run, device, installed):
    times, timed = {8: 2.0, 16: 1.5, 32: 1.0, 64: 1.1}, []

    def timing(_, config):
        timed.append(config["BLOCK"])
        return times[config["BLOCK"]] * (3 if len(timed) in (5, 6) else 1)  # the second round

    seen = run(autotuned(*times), ramp(100, device), timing=timing)
    assert (seen.launches[-1].config["BLOCK"], sorted(timed[4:])) == (32, [32, 32, 64, 64])


GRID = [
    triton.Config({"BLOCK": block}, num_warps=warps)
    for block in (8, 16, 32, 64)
    for warps in (1, 2, 4, 8)
]


def bowl(block, warps):
    """Timings that fall towards one config."""
    return lambda _, c: (
        1 + abs(math.log2(c["BLOCK"] / block)) + abs(math.log2(c["num_warps"] / warps)) / 2
    )


@pytest.fixture
def searching(root, device):
    def searching(run, n, best):
        restart()
        kernel = triton.autotune(GRID, ["n"])(copy_of_scale())
        seen = run(kernel, ramp(n, device), timing=bowl(*best))
        config = seen.launches[-1].config
        return seen.built("scale"), len(seen.benchmarks), (config["BLOCK"], config["num_warps"])

    inductor_dedup.install(search="quick")
    return searching


def test_a_quick_search_tries_a_part_and_a_full_one_does_not_trust_it(searching):
    built, timed, winner = searching(run_eagerly, 100, (32, 4))
    assert (built, timed, winner) == (6, 6, (32, 4))
    assert searching(run_eagerly, 100, (8, 8)) == (0, 0, (32, 4))
    inductor_dedup.install(search="full")
    assert searching(run_eagerly, 100, (8, 8)) == (10, 16, (8, 8))
    inductor_dedup.install(search="quick")
    assert searching(run_eagerly, 100, (32, 2)) == (0, 0, (8, 8))


@pytest.mark.parametrize("run", [run_eagerly, run_compiled])
def test_it_starts_from_the_winner_of_the_nearest_problem(run, searching):
    inductor_dedup.install(search="full")
    searching(run_eagerly, 18, (8, 1))
    searching(run_eagerly, 500, (64, 8))
    searching(run_eagerly, 450, (64, 8))
    inductor_dedup.install(search="quick")
    _, timed, winner = searching(run, 400, (64, 4))
    assert timed <= 6 and winner == (64, 4)
    assert searching(run, 400, (8, 1)) == (0, 0, (64, 4))


def test_a_quick_search_goes_on_until_a_config_can_run(device, installed):
    @triton.jit
    def picky(x, out, n, gain, BLOCK: triton.language.constexpr):
        triton.language.static_assert(BLOCK == 256)
        scale(x, out, n, gain, BLOCK)

    inductor_dedup.install(search="quick")
    seen = run_eagerly(autotuned(2, 4, 8, 16, 32, 64, 128, 256, function=picky), ramp(100, device))
    assert seen.launches[-1].config["BLOCK"] == 256


@pytest.mark.parametrize(
    ("name", "value"), [("search", "fast"), ("workers", "-1"), ("workers", "2.5"), ("workers", "x")]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"INDUCTOR_DEDUP_{name.upper()}", value)
    with pytest.raises(SettingsError, match=f"^INDUCTOR_DEDUP_{name.upper()} must be"):
        inductor_dedup.install()
