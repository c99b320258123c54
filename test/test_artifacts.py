"""An artifact is whole, even if everything in it was reused from an earlier graph."""

import pytest
import torch
from cases import launch_tuned, ramp
from support import start_cold
from test_tune import BY_SIZE, prefer, run, winner

import inductor_dedup
from inductor_dedup import testing


def model(x):
    return launch_tuned(BY_SIZE, x + 1, 3.0)


def forget_everything(tmp_path, monkeypatch):
    start_cold()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))


def assert_runs_with_no_work(call, x):
    with testing.record(timing=prefer(64)) as seen:
        torch.testing.assert_close(call(x), 3 * x + 3)
    assert (seen.built("scale"), seen.benchmarks, winner(seen)) == (0, [], 32)


@pytest.mark.parametrize("at_compile_time", [False, True])
def test_mega_cache(at_compile_time, device, installed, tmp_path, monkeypatch):
    x = ramp(100, device)
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": at_compile_time}):
        run(BY_SIZE, x, renumbered=True)
        torch.compiler._cache.CacheArtifactManager.clear()
        assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
        bundle, _ = torch.compiler.save_cache_artifacts()
        forget_everything(tmp_path, monkeypatch)
        torch.compiler.load_cache_artifacts(bundle)
        assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
    assert inductor_dedup.report().graphs_from_cache == 1


def test_standalone_compile_runs_without_the_plug_in(device, installed, tmp_path, monkeypatch):
    x, path = ramp(100, device), str(tmp_path / "artifact")

    def backend(gm, inputs):
        artifact = torch._inductor.standalone_compile(gm, inputs, dynamic_shapes="from_graph")
        artifact.save(path=path)
        return artifact

    run(BY_SIZE, x, renumbered=True)
    assert_runs_with_no_work(torch.compile(model, backend=backend, dynamic=False), x)
    inductor_dedup.uninstall()
    forget_everything(tmp_path, monkeypatch)
    assert_runs_with_no_work(lambda x: torch._inductor.CompiledArtifact.load(path=path)(x)[0], x)
