"""`search="first"`: a record's winner or else one config, with no tuning and nothing written."""

import pytest
import torch
import triton
from cases import STATIC, ramp
from support import (
    autotuned,
    copy_of_scale,
    record_files,
    restart,
    run_eagerly,
    run_tuned,
    square,
    tuned_and_winner,
)

import inductor_dedup
from inductor_dedup import SettingsError, testing


@pytest.fixture(params=["eager", "compiled"])
def run(request, device):
    def run(search, size=100, block=32):
        restart()
        inductor_dedup.install(search=search)
        kernel = autotuned(64, 16, 32, 128, function=copy_of_scale(), cache_results=True)
        return (run_eagerly if request.param == "eager" else run_tuned)(
            kernel, ramp(size, device), block=block
        )

    return run


def test_one_config_is_built_and_nothing_is_kept(run, root, no_cubins):
    seen = run("first")
    assert tuned_and_winner(seen) == (0, 16) and seen.built("scale") == 1
    assert not record_files(root) and not list(root.rglob("*.best_config"))
    assert tuned_and_winner(run("full")) == (4, 32)


@pytest.mark.parametrize("search", ["full", "quick"])
def test_a_record_is_used(search, run, root):
    _, winner = tuned_and_winner(run(search, block=64))
    assert winner != 16
    assert tuned_and_winner(run("first")) == (0, winner)
    assert tuned_and_winner(run("first", size=200)) == (0, winner)  # as the nearest
    assert len(record_files(root)) == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_config_that_does_not_fit_is_passed_over(is_compiled, root, device):
    inductor_dedup.install(search="first")
    configs = [triton.Config({}, num_stages=s, num_warps=w) for s, w in ((8, 4), (2, 8), (3, 8))]
    kernel = triton.autotune(configs, key=[])(square)

    def fn(a):
        out = a.new_empty(64, 64, dtype=torch.float32)
        kernel[(1,)](a, out, 512, 256)
        return out

    with testing.record() as seen:
        run = torch.compile(fn, **STATIC) if is_compiled else fn
        assert run(torch.ones(64, 512, device=device).half()).unique().tolist() == [512]
    assert not seen.benchmarks
    assert seen.launches[-1].config["num_stages"] == 2
    assert not record_files(root)


def test_it_cannot_refresh():
    with pytest.raises(SettingsError, match="never tunes"):
        inductor_dedup.install(search="first", records="refresh")
