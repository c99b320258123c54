"""A fault of ours falls back to stock with one warning; a user's error is stock's."""

import fcntl
import functools
import warnings

import pytest
import torch
import triton
from cases import CASES, STATIC, blocks, launch_tuned, ramp, scale
from processes import python
from support import FLAG, run_case, start_cold
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import codecache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

import inductor_dedup
from inductor_dedup import FallbackWarning, UnsupportedTorchError
from inductor_dedup.building import inductor_pool
from inductor_dedup.store import records
from inductor_dedup.support import machine
from inductor_dedup.tracing import analysis_calls, graphs, grids, sites
from inductor_dedup.values import text_edits


@pytest.fixture
def fallbacks():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is FallbackWarning]


@pytest.fixture
def unknown_define(monkeypatch):
    """A torch whose define has gained a parameter."""
    stock = PythonWrapperCodegen.define_user_defined_triton_kernel

    def define(self, kernel, configs, kwargs, restore_value_args, reset_to_zero_args, grids,
               epilogue_fusion=..., launch_kwargs=..., novelty=None):  # fmt: skip
        later = [value for value in (epilogue_fusion, launch_kwargs) if value is not ...]
        return stock(
            self, kernel, configs, kwargs, restore_value_args, reset_to_zero_args, grids, *later
        )

    monkeypatch.setattr(PythonWrapperCodegen, "define_user_defined_triton_kernel", define)


def test_an_unknown_seam_is_left_to_stock(device, unknown_define, fallbacks):
    inductor_dedup.install()
    inductor_dedup.install()
    seen = run_case(CASES["factory_copies"](device))
    assert (seen.definitions, seen.analyses) == ([4], 1)
    (warning,) = fallbacks()
    assert "define, tune, compile, names, scalars, layers fell back" in warning
    assert "novelty" in warning
    inductor_dedup.report(clear=True)
    report = inductor_dedup.report()
    assert (report.stages["define"], report.stages["analyse"]) == ("stock", "on")
    assert "define fell back to stock: UnsupportedTorchError" in str(report)


def test_strict_raises_and_changes_nothing(unknown_define, fallbacks):
    with pytest.raises(UnsupportedTorchError, match="novelty"):
        inductor_dedup.install(strict=True)
    assert not inductor_dedup.is_installed()
    assert not hasattr(torch._inductor.config, FLAG)
    inductor_dedup.install()
    with pytest.raises(UnsupportedTorchError, match="novelty"):
        inductor_dedup.install(strict=True)
    assert inductor_dedup.report().stages["analyse"] == "on"
    assert len(fallbacks()) == 1


def test_without_its_cache_keys_no_stage_runs(device, monkeypatch, fallbacks):
    with monkeypatch.context() as patch:
        patch.delattr(codecache, "FxGraphHashDetails")
        inductor_dedup.install()
    assert set(inductor_dedup.report().stages.values()) == {"stock"}
    assert run_case(CASES["factory_copies"](device), options={FLAG: True}).definitions == [4]
    assert len(fallbacks()) == 1


def broken(*args, **kwargs):
    raise OSError("no space left on device")


@pytest.mark.parametrize(
    ("stage", "owner", "name"),
    [
        ("analyse", analysis_calls.AnalysisCall, "identity"),
        ("define", sites.Site, "tuned_for"),
        ("define", text_edits, "check"),
        ("define", text_edits, "with_tuning"),
        ("tune", machine, "gpu_runtime"),
        ("store", records.Store, "offer"),
        ("store", fcntl, "flock"),
        ("compile", inductor_pool, "usable"),
        ("grids", grids, "_as_python"),
        ("keys", graphs, "kernels_inside_ops"),
    ],
)
def test_a_fault_while_compiling_warns_once(stage, owner, name, device, monkeypatch, fallbacks):
    inductor_dedup.install()
    monkeypatch.setattr(owner, name, broken)
    run_case(CASES["layer_scalar_outside_key"](device))
    run_case(CASES["same_name_other_body"](device))
    (warning,) = fallbacks()
    assert f"{stage} fell back" in warning
    assert inductor_dedup.report().fallbacks == {stage: "OSError: no space left on device"}


def test_strict_raises_a_fault_while_compiling(device, installed, monkeypatch):
    monkeypatch.setattr(text_edits, "check", broken)
    with pytest.raises(Exception, match="no space left"):
        run_case(CASES["factory_copies"](device))


@pytest.mark.parametrize("bad_block", [0, 24])  # in the grid function; in the compiler
def test_a_users_error_is_stocks(bad_block, device, fallbacks):
    tuned = triton.autotune(blocks(16, bad_block), key=[])(scale)

    def fn(x):
        return launch_tuned(tuned, x, 2.0)

    def error():
        start_cold()
        with pytest.raises(Exception) as caught:
            torch.compile(fn, **STATIC)(ramp(50, device))
        return caught.type, str(caught.value)

    stock = error()
    inductor_dedup.install()
    assert error() == stock
    assert fallbacks() == []


def test_another_librarys_later_patch_survives_uninstall(device, installed):
    owner, calls = triton_kernel_wrap.TritonHOPifier, []
    inductor_dedup.uninstall()
    stock = owner.call_triton_kernel
    inductor_dedup.install(strict=True)
    ours = owner.call_triton_kernel

    @functools.wraps(ours)
    def theirs(*args, **kwargs):
        calls.append(1)
        return ours(*args, **kwargs)

    owner.call_triton_kernel = theirs
    try:
        inductor_dedup.uninstall()
        assert run_case(CASES["factory_copies"](device)).definitions == [4]
        assert len(calls) == 4
    finally:
        owner.call_triton_kernel = stock


def test_without_triton_there_is_one_warning_and_a_flag(tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None
        import torch, inductor_dedup
        inductor_dedup.install()
        torch.compile(abs, options={"dedup_user_triton_kernels": True})
        print(*set(inductor_dedup.report().stages.values()))
    """
    done = python(code, folder=tmp_path, fresh=True)
    assert (done.stdout, done.stderr.count("fell back to stock PyTorch (")) == ("stock\n", 1)


def test_no_name_of_torchs_is_first_looked_up_in_a_compile(tmp_path):
    """A missing name would end that compile, and `doctor` could not have told of it."""
    code = """
        import pkgutil, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        from cases import ramp
        from stacks import check, pieces, stack
        from support import autotuned, run_eagerly, run_stored

        paths = []
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda path: paths.append(path) or resolve(path)
        inductor_dedup.install(strict=True)
        with testing.record():  # which looks up names of its own
            early = set(paths)
        check(stack(device), train=True)
        run_stored(device)
        run_eagerly(autotuned(), ramp(100, device))
        print(pieces(), len(early) > 100, [p for p in set(paths) - early if ":" in p])
    """
    assert python(code, folder=tmp_path).stdout == "(6, 1) True []\n"
