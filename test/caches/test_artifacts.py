"""An artifact is whole, even if everything in it was reused from an earlier graph."""

import tempfile

import pytest
import torch
from cases import CASES, ramp
from processes import program
from stacks import WIDTH, check, pieces, stack, through
from support import BY_SIZE, TORCH, model, prefer, restart, run_case, run_tuned, start_cold, winner
from torch._inductor import compile_fx

import inductor_dedup
from inductor_dedup import testing

NO_WORK = [0, 0, [32]]  # cubins, benchmarks, and the block that was launched


class Model(torch.nn.Module):
    def forward(self, x):
        return model(x)


@pytest.fixture
def x(device, installed):
    """An input whose kernel an earlier graph has built and tuned."""
    run_tuned(BY_SIZE, ramp(100, device), renumbered=True)
    torch.compiler._cache.CacheArtifactManager.clear()
    return ramp(100, device)


def assert_runs_with_no_work(call, x):
    with testing.record(timing=prefer(64)) as seen:
        torch.testing.assert_close(call(x), 3 * x + 3)
    assert (seen.built("scale"), seen.benchmarks, winner(seen)) == (0, [], 32)


def load_elsewhere(kind, path, plug_in):
    empty = tempfile.mkdtemp(dir=path.parent)
    caches = {"TORCHINDUCTOR_CACHE_DIR": empty, "TRITON_CACHE_DIR": f"{empty}/triton"}
    return program("load_artifact", kind, path, plug_in, env=caches)


def test_mega_cache_hits_with_the_plug_in_and_misses_safely_without(x, tmp_path):
    assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
    (bundle := tmp_path / "bundle").write_bytes(torch.compiler.save_cache_artifacts()[0])
    assert load_elsewhere("mega-cache", bundle, "with") == NO_WORK
    assert load_elsewhere("mega-cache", bundle, "without")[1:] == [3, [64]]


@pytest.mark.parametrize("from_cache", [False, True])
@pytest.mark.parametrize("at_compile_time", [False, True])
def test_mega_cache_is_whole_however_it_was_made(
    at_compile_time, from_cache, x, tmp_path, monkeypatch
):
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": at_compile_time}):
        for _ in range(1 + from_cache):
            restart()
            torch.compiler._cache.CacheArtifactManager.clear()
            assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
        bundle, _ = torch.compiler.save_cache_artifacts()
        start_cold()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
        torch.compiler.load_cache_artifacts(bundle)
        assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
    assert inductor_dedup.report().graphs_from_cache == 1 + from_cache


@pytest.mark.parametrize("form", ["binary", "unpacked"])
def test_standalone_compile_runs_without_the_package(form, x, tmp_path):
    def backend(gm, inputs):
        artifact = torch._inductor.standalone_compile(gm, inputs, dynamic_shapes="from_graph")
        artifact.save(path=str(tmp_path / "artifact"), format=form)
        return artifact

    assert_runs_with_no_work(torch.compile(model, backend=backend, dynamic=False), x)
    assert load_elsewhere(form, tmp_path / "artifact", "without") == NO_WORK


def test_standalone_compile_of_shared_layers_runs_without_the_package(device, installed, tmp_path):
    layers, given = stack(device), []

    def backend(gm, inputs):
        artifact = torch._inductor.standalone_compile(gm, inputs, dynamic_shapes="from_graph")
        artifact.save(path=str(tmp_path / "artifact"))
        return lambda *args: given.append(args) or artifact(*args)

    check(layers, backend=backend, mode=None)
    assert pieces() == ((6, 1) if TORCH >= (2, 10) else (0, 0))
    x = next(each for each in given[0] if each.shape == (4, WIDTH))
    with testing.record(), torch.no_grad():
        torch.save((given[0], through(layers)(x)), tmp_path / "artifact.pt")
    assert load_elsewhere("binary", tmp_path / "artifact", "without") == [
        0,
        0,
        [None] * 6,
    ]  # no config


@pytest.mark.gpu
def test_aotinductor_runs_without_the_package(x, tmp_path):
    exported, package = torch.export.export(Model(), (x,), strict=True), tmp_path / "model.pt2"
    with testing.record() as seen:
        torch._inductor.aoti_compile_and_package(exported, package_path=str(package))
    assert (seen.built("scale"), seen.benchmarks) == (0, [])
    assert load_elsewhere("aoti", package, "without") == [0, 0, []]  # C++ launches it


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer_scalar_outside_key", "two_single_config_autotuners"])
def test_cpp_wrapper_gives_the_right_numbers(name, device, installed):
    run_case(CASES[name](device), mode=None, options={"cpp_wrapper": True})


@pytest.fixture
def fx_subprocess(monkeypatch):
    monkeypatch.setattr(compile_fx, "fx_compile_mode", compile_fx.FxCompileMode.SUBPROCESS)


def test_subprocess_fx_compilation_leaves_kernels_to_this_process(x, fx_subprocess):
    assert_runs_with_no_work(torch.compile(model, dynamic=False), x)
    assert run_case(CASES["factory_copies"](x.device.type)).definitions == [1]


@pytest.mark.skipif(TORCH >= (2, 11), reason="stock keeps them here too")
def test_stock_loses_its_kernels_in_the_subprocess(device, fx_subprocess):
    with pytest.raises(Exception, match=r"get_kernel|triton_kernel_wrapper"):
        run_case(CASES["factory_copies"](device))
