"""Every stage on this release of torch, and the features that only some releases have."""

import sys

import pytest
import torch
import triton
from cases import CASES, STATIC, Case, blocks, launch_tuned, module, ramp, scale
from support import BY_SIZE, TORCH, run_case, run_tuned, winner

import inductor_dedup
from inductor_dedup.stages import STAGES


def test_every_stage_is_active_unless_torch_does_the_same(installed):
    needless = ["shapes"] * (TORCH >= (2, 16))
    needless += ["stack"] if sys.version_info < (3, 11) else []
    expected = {**dict.fromkeys(STAGES, "on"), **dict.fromkeys(needless, "needless")}
    assert inductor_dedup.report().stages == expected


@pytest.mark.skipif(TORCH < (2, 12), reason="no epilogue fusion")
def test_fused_epilogues_stay_apart(device, installed):
    def doubled(x):
        out = torch.empty_like(x)
        scale[(2,)](x, out, 64, 2.0, BLOCK=32)
        return out

    def fn(x, y, z):
        return doubled(x).relu(), doubled(y).neg(), doubled(z)

    inputs = [tuple(ramp(64, device) + i for i in range(3))]
    case = Case(fn, lambda x, y, z: (2 * x.relu(), -2 * y, 2 * z), inputs, 3, STATIC)
    with torch._inductor.config.patch(epilogue_fusion_user_defined_triton_kernel=True):
        assert run_case(case).definitions == [3]


@pytest.mark.skipif(TORCH < (2, 12), reason="no epilogue fusion")
def test_copies_with_one_epilogue_are_one_kernel(device, installed):
    source = """
        @triton.jit
        def double(x, out, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at) * 2.0)
    """
    kernels = module(source).double, module(source).double

    def fn(*xs):
        outs = [torch.empty_like(x) for x in xs]
        for kernel, x, out in zip(kernels, xs, outs, strict=True):
            kernel[(1,)](x, out, BLOCK=64)
        return [out.relu() for out in outs]

    inputs = [(ramp(64, device), -ramp(64, device))]
    case = Case(fn, lambda *xs: [2 * x.relu() for x in xs], inputs, 1, STATIC)
    with torch._inductor.config.patch(epilogue_fusion_user_defined_triton_kernel=True):
        seen = run_case(case)
    assert seen.definitions == [1] and "triton_poi" not in seen.modules[0]


@pytest.mark.parametrize(("configs", "benchmarks"), [(1, 0), (2, 4)])
def test_launch_options_keep_kernels_apart(configs, benchmarks, device, installed, no_cubins):
    source = """
        @triton.jit
        def affine(x, out, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, mask=at < n) * 3.0 + 1.0, mask=at < n)
    """
    tuned = triton.autotune(blocks(16, 32)[:configs], ["n"])
    launches = [(tuned(module(source).affine), fused) for fused in (True, False, True, False)]

    def fn(x):
        for kernel, fused in launches:
            x = launch_tuned(kernel, x, enable_fp_fusion=fused)
        return x

    seen = run_case(Case(fn, lambda x: 81 * x + 40, [(ramp(50, device),)], 2, STATIC))
    assert (seen.definitions, seen.built("affine")) == ([2], 2 * configs)
    assert len(seen.benchmarks) == benchmarks
    (kernel,) = inductor_dedup.report().kernels
    assert sorted("fma." in b.ptx for b in kernel.binaries if b.won) == [False, True]


@pytest.mark.parametrize(
    "name",
    ["factory_copies", "layer_scalar_outside_key", "own_name_in_a_string", "same_name_other_body"],
)
def test_unique_user_kernel_names(name, device, installed):
    case = CASES[name](device)
    with torch._inductor.config.patch({"triton.unique_user_kernel_names": True}):
        seen = run_case(case)
    assert seen.definitions == [case.definitions]
    assert {launch.kernel.rpartition("_")[2] for launch in seen.launches} <= {"0", "1"}


@pytest.mark.parametrize(
    "setting", ["triton.unique_user_kernel_names", "coordinate_descent_tuning", "max_autotune"]
)
def test_a_winner_reaches_a_second_graph_under(setting, device, installed):
    with torch._inductor.config.patch({setting: True}):
        first = run_tuned(BY_SIZE, ramp(100, device))
        second = run_tuned(BY_SIZE, ramp(100, device), renumbered=True, block=64)
    assert (len(first.benchmarks), len(second.benchmarks), winner(second)) == (3, 0, 32)


@pytest.mark.skipif(
    not hasattr(torch.compiler.config, "compile_on_one_rank"), reason="no compile_on_one_rank"
)
def test_a_graph_that_names_no_device(device, installed):
    no_harness = torch._inductor.config.patch(benchmark_harness=False)  # it looks for a real GPU
    with torch.compiler.config.patch(compile_on_one_rank=True), no_harness:
        first = run_tuned(BY_SIZE, ramp(100, device))
        second = run_tuned(BY_SIZE, ramp(100, device), renumbered=True, block=64)
    assert "index=None" in first.modules[0]
    assert (len(first.benchmarks), len(second.benchmarks), winner(second)) == (3, 0, 32)
