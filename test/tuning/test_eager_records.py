"""Launches outside Inductor keep their winners in the store, under the same rules."""

import json
import shutil
import warnings

import pytest
import torch
import triton
import triton.language as tl
from cases import launch_tuned, ramp, scale
from support import (
    FLAG,
    autotuned,
    copy_of_scale,
    record_files,
    restart,
    run_eagerly,
    tuned_and_winner,
)

import inductor_dedup
from inductor_dedup import FallbackWarning, MissingRecordError, testing


@pytest.fixture
def new_run(root, device):
    def new_run(n=100, block=32, **declared):
        restart()
        kernel = autotuned(function=copy_of_scale(), **declared)
        return run_eagerly(kernel, ramp(n, device), block=block)

    return new_run


def test_with_only_the_records_kept_only_the_winner_is_built(new_run, root):
    first = new_run()
    shutil.rmtree(root / "triton")
    second = new_run(block=64)
    assert (first.built("scale"), *tuned_and_winner(first)) == (3, 3, 32)
    assert (second.built("scale"), *tuned_and_winner(second)) == (1, 0, 32)
    assert [launch.eager for launch in first.benchmarks + second.launches] == [True] * 4


@pytest.mark.parametrize("off", ["eager", "tune", "flag", "uninstall"])
def test_switched_off_it_tunes_as_stock_does(off, new_run, root):
    new_run()
    if off == "uninstall":
        inductor_dedup.uninstall()
    elif off == "flag":
        setattr(torch._inductor.config, FLAG, False)
    else:
        inductor_dedup.install(disable=off)
    seen = new_run(block=64)
    assert (len(seen.timings), *tuned_and_winner(seen)) == (3, 3, 64)


def test_copies_of_a_kernel_tune_once(device, installed):
    seen = [run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device)) for _ in range(3)]
    assert [tuned_and_winner(each) for each in seen] == [(3, 32), (0, 32), (0, 32)]
    (kernel,) = inductor_dedup.report().kernels
    assert (kernel.name, kernel.eager, kernel.tunings) == ("scale", True, 1)
    assert {b.config["BLOCK"]: b.won for b in kernel.binaries} == {
        "16": False,
        "32": True,
        "64": False,
    }
    assert "\nscale (eager) " in str(inductor_dedup.report())


def test_a_kernel_without_configs_is_in_the_report_too(device, installed):
    copy_of_scale()[(1,)](x := ramp(8, device), x, 8, 2.0, BLOCK=8)
    (kernel,) = json.loads(inductor_dedup.report().to_json())["kernels"]
    assert (kernel["eager"], kernel["tunings"]) == (True, 0)
    assert [(b["config"]["BLOCK"], b["won"]) for b in kernel["binaries"]] == [("8", True)]


@pytest.mark.parametrize(
    ("rule", "declared", "expected"),
    [("size", {}, (3, 64)), ("key", {}, (0, 32)), ("size", {"cache_results": True}, (0, 32))],
)
def test_a_size_outside_the_authors_key(rule, declared, expected, new_run, root):
    inductor_dedup.install(tuning=rule)
    new_run(100, key=[], **declared)
    shutil.rmtree(root / "triton")
    assert tuned_and_winner(new_run(200, block=64, key=[], **declared)) == expected
    assert tuned_and_winner(new_run(300, block=16, key=["n"], **declared)) == (3, 16)


@pytest.mark.parametrize("made", ["before install", "after install"])
@pytest.mark.parametrize("authors", [False, True])
def test_a_hosts_cache_autotuning_is_not_the_authors_choice(
    authors, made, root, device, monkeypatch
):
    def run(n, block):
        inductor_dedup.uninstall()
        if made == "before install":
            kernel = autotuned(key=[], cache_results=authors)
        inductor_dedup.install(strict=True, cache_dir=root)
        if made == "after install":
            kernel = autotuned(key=[], cache_results=authors)
        return tuned_and_winner(run_eagerly(kernel, ramp(n, device), block=block))

    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "1")
    assert run(100, 32) == (3, 32)
    assert run(200, 64) == (0, 32)  # Triton's own file, as in stock
    shutil.rmtree(root / "triton")
    assert run(300, 64) == ((0, 32) if authors and made == "after install" else (3, 64))


def test_a_winner_with_too_many_threads_is_tuned_afresh_for_every_key(root, device, monkeypatch):
    def winners():
        restart()
        configs = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (8, 4)]
        kernel = triton.autotune(configs, ["n"])(copy_of_scale())
        seen = [run_eagerly(kernel, ramp(n, device)) for n in (64, 128)]  # one binary serves both
        return [each.launches[-1].config["num_warps"] for each in seen]

    inductor_dedup.install(tuning="key")
    assert winners() == [8, 8]
    utils = triton.runtime.driver.active.utils
    load = utils.load_binary
    monkeypatch.setattr(utils, "load_binary", lambda *args: (*load(*args)[:4], 128))
    assert winners() == [4, 4]


@pytest.mark.parametrize("declared", [{}, {"cache_results": True}], ids=str)
@pytest.mark.parametrize(("mode", "kept"), [("skip", 32), ("refresh", 64)])
def test_tuning_afresh_overrides_tritons_own_cache_too(mode, kept, declared, new_run):
    new_run(**declared)
    inductor_dedup.install(records=mode)
    assert tuned_and_winner(new_run(block=64, **declared)) == (3, 64)
    inductor_dedup.install(records="use")
    assert tuned_and_winner(new_run(block=16, **declared)) == (0, kept)


@pytest.mark.parametrize("declared", [{}, {"cache_results": True}], ids=str)
def test_an_edited_record_wins(declared, new_run, root):
    new_run(**declared)
    (path,) = record_files(root)
    path.write_text(json.dumps({**json.loads(path.read_text()), "winner": {"BLOCK": 16}}))
    assert tuned_and_winner(new_run(**declared)) == (0, 16)


def test_a_winner_in_tritons_own_cache_is_recorded(new_run, root):
    inductor_dedup.install(disable="eager")
    new_run(cache_results=True)
    inductor_dedup.install(disable=())
    assert tuned_and_winner(new_run(block=64, cache_results=True)) == (0, 32)
    assert json.loads(record_files(root)[0].read_text())["winner"]["BLOCK"] == 32


def test_pin_warns_once_and_pin_all_raises(new_run, root):
    new_run(100)
    inductor_dedup.install(records="pin")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcomes = [tuned_and_winner(new_run(n, block=64)) for n in (100, 200, 300)]
    (warning,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert "cannot pin scale, an eager launch" in warning and "'n': '200'" in warning
    assert (outcomes, len(record_files(root))) == ([(0, 32), (3, 64), (3, 64)], 1)
    inductor_dedup.install(records="pin-all", strict=False)
    assert tuned_and_winner(new_run(100)) == (0, 32)
    with pytest.raises(MissingRecordError, match=r"'pin-all' cannot pin scale.*'n': '200'"):
        new_run(200)


def test_pin_all_pins_compiled_kernels_too(root, device):
    inductor_dedup.install(records="pin-all")
    kernel = autotuned()
    with pytest.raises(Exception, match="cannot pin scale"):
        torch.compile(lambda x: launch_tuned(kernel, x, 2.0))(ramp(100, device))


def test_a_winner_that_other_constexprs_rule_out_is_tuned_afresh(root, device):
    @triton.jit
    def bounded(x, out, n, gain, BLOCK: tl.constexpr, MOST: tl.constexpr):
        tl.static_assert(BLOCK <= MOST)
        scale(x, out, n, gain, BLOCK)

    inductor_dedup.install(tuning="key")
    seen = [
        run_eagerly(autotuned(function=bounded), ramp(100, device), timing=by_size, MOST=most)
        for by_size in [lambda kernel, config: 1 / config["BLOCK"]]
        for most in (64, 32, 128)
    ]
    assert list(map(tuned_and_winner, seen)) == [(3, 64), (2, 32), (0, 64)]


@triton.jit
def add_into(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at % 4, tl.load(x + at, mask=at < n), mask=at < n)


@pytest.mark.parametrize(
    ("declared", "mode", "totals", "tunings"),
    [
        ({"reset_to_zero": ["total"]}, "use", [16, 16], [3, 0]),  # stock resets in each process
        ({"restore_value": ["total"]}, "use", [21, 21], [3, 0]),
        ({"reset_to_zero": ["total"], "cache_results": True}, "use", [16, 16], [3, 0]),
        ({"reset_to_zero": ["total"], "cache_results": True}, "refresh", [16, 16], [3, 3]),
    ],
)
def test_every_start_leaves_the_tensors_as_stocks_first_does(
    declared, mode, totals, tunings, root, device
):
    def two_runs():
        for _ in range(2):
            restart()
            kernel = autotuned(function=triton.jit(add_into.fn), **declared)
            total, x = torch.full((4,), 5.0, device=device), torch.ones(64, device=device)
            with testing.record() as seen:
                kernel[lambda meta: (64 // meta["BLOCK"],)](x, total, 64)
            yield total[0].item(), len(seen.benchmarks)

    inductor_dedup.install(records=mode)
    assert list(two_runs()) == list(zip(totals, tunings, strict=True))
    inductor_dedup.install(disable="eager")
    shutil.rmtree(root / "triton")
    assert next(two_runs())[0] == totals[0]
