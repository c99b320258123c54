"""Which launches share a tuning, and what is compiled once a winner is known."""

import pytest
import torch
from cases import STATIC, launch_tuned, ramp
from support import BY_NOTHING, BY_SIZE, restart, run_tuned, winner

import inductor_dedup
from inductor_dedup import testing


@pytest.mark.parametrize("at_compile_time", [False, True])
@pytest.mark.parametrize(("disable", "retuned", "block"), [((), False, 32), ("tune", True, 64)])
def test_a_second_graph_uses_the_first_ones_winner(
    disable, retuned, block, at_compile_time, device
):
    inductor_dedup.install(strict=True, disable=disable)
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": at_compile_time}):
        first = run_tuned(BY_SIZE, ramp(100, device))
        second = run_tuned(BY_SIZE, ramp(100, device), renumbered=True, block=64, gain=3.0)
    # Stock benchmarks twice when it tunes at compile time without workers.
    assert (len(first.benchmarks) in ((3, 6) if disable else (3,)), winner(first)) == (True, 32)
    assert (len(second.benchmarks), winner(second)) == (len(first.benchmarks) * retuned, block)


def test_only_a_known_winner_is_compiled(device, installed, tmp_path, monkeypatch):
    run_tuned(BY_SIZE, ramp(100, device))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    assert run_tuned(BY_SIZE, ramp(100, device), renumbered=True).built("scale") == 1


def test_a_winner_from_an_earlier_process_is_shared_too(device, installed):
    run_tuned(BY_SIZE, ramp(100, device))
    restart()
    assert run_tuned(BY_SIZE, ramp(100, device), gain=5.0).benchmarks == []
    assert run_tuned(BY_SIZE, ramp(100, device), renumbered=True).benchmarks == []


def test_equal_texts_do_not_share_a_winner_between_sizes(device, installed):
    # 98 and 100 give the same grids and the same signature, so stock's texts are equal.
    assert winner(run_tuned(BY_NOTHING, ramp(100, device))) == 32
    assert winner(run_tuned(BY_NOTHING, ramp(98, device), block=64)) == 64


def test_other_shapes_with_the_same_integers_tune_again(device, installed):
    run_tuned(BY_SIZE, ramp(100, device))
    assert len(run_tuned(BY_SIZE, ramp(100, device).view(10, 10)).benchmarks) == 3


def test_the_key_rule_carries_a_winner_to_other_sizes(device, no_cubins):
    inductor_dedup.install(strict=True, tuning="key")
    first = run_tuned(BY_NOTHING, ramp(100, device))
    second = run_tuned(BY_NOTHING, ramp(256, device), block=64)  # a multiple of 16: other binaries
    assert (first.built("scale"), len(first.benchmarks)) == (3, 3)
    assert (second.built("scale"), len(second.benchmarks), winner(second)) == (1, 0, 32)
    assert inductor_dedup.report().kernels[0].tunings == 1


@pytest.mark.parametrize("change", ["key", "dtype"])
def test_the_key_rule_tunes_again_as_eager_triton_would(change, device):
    inductor_dedup.install(strict=True, tuning="key")
    run_tuned(BY_SIZE, ramp(100, device))
    x = ramp(200, device) if change == "key" else ramp(100, device).half()
    assert len(run_tuned(BY_SIZE, x).benchmarks) == 3


@pytest.mark.parametrize(("rule", "benchmarks"), [("size", 6), ("key", 3)])
def test_two_sizes_in_one_graph(rule, benchmarks, device):
    def fn(short, long):
        return launch_tuned(BY_NOTHING, short, 2.0), launch_tuned(BY_NOTHING, long, 2.0)

    inductor_dedup.install(strict=True, tuning=rule)
    short, long = ramp(20, device), ramp(150, device)
    with testing.record() as seen:
        torch.testing.assert_close(torch.compile(fn, **STATIC)(short, long), (2 * short, 2 * long))
    assert (seen.definitions, len(seen.benchmarks)) == ([2], benchmarks)


@pytest.mark.parametrize("setting", [{"cache_key_tag": "other"}, {"force_disable_caches": True}])
def test_winners_honour_torchs_cache_settings(setting, device, installed):
    run_tuned(BY_SIZE, ramp(100, device))
    with torch.compiler.config.patch(setting):
        assert len(run_tuned(BY_SIZE, ramp(100, device), renumbered=True).benchmarks) == 3


@pytest.mark.parametrize(("second_size", "benchmarks"), [(100, 0), (300, 3)])
def test_symbolic_sizes_count_by_their_hints(second_size, benchmarks, device, installed):
    def first(x):
        return launch_tuned(BY_SIZE, x, 2.0)

    def second(y):
        return launch_tuned(BY_SIZE, y + 1, 3.0)

    torch.compile(first, dynamic=True)(ramp(100, device))
    with testing.record() as seen:
        y = ramp(second_size, device)
        torch.testing.assert_close(torch.compile(second, dynamic=True)(y), 3 * y + 3)
    assert len(seen.benchmarks) == benchmarks


def test_a_size_that_depends_on_data_is_tuned_as_stock_does(device, installed):
    def fn(x, count):
        n = count.item()
        torch._check(n > 0)
        return launch_tuned(BY_SIZE, x.new_ones(n), 2.0)

    with torch._dynamo.config.patch(capture_scalar_outputs=True), testing.record() as seen:
        got = torch.compile(fn, fullgraph=True)(ramp(4, device), torch.tensor(70, device=device))
    torch.testing.assert_close(got, torch.full((70,), 2.0, device=device))
    assert "dedup_tuning" not in seen.modules[0]
