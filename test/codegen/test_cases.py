"""Every hard case gives the right numbers from the right number of definitions."""

import pytest
import torch
from cases import CASES, launch, module, ramp
from support import TORCH, run_case


def assert_holds(case):
    seen = run_case(case)
    assert seen.definitions
    if case.definitions is not None:
        assert set(seen.definitions) == {case.definitions}


@pytest.mark.parametrize("name", CASES)
def test_case(name, device, installed):
    assert_holds(CASES[name](device))


@pytest.mark.parametrize(
    "name",
    ["same_name_other_body", "layer_scalar_outside_key", "both_cond_branches", "factory_copies"],
)
@pytest.mark.parametrize("setting", ["autotune_at_compile_time", "unique_user_kernel_names"])
def test_case_under_inductor_setting(name, setting, device, installed):
    if TORCH < (2, 10) and (name, setting) == ("both_cond_branches", "autotune_at_compile_time"):
        pytest.skip("stock cannot tune inside torch.cond at compile time on this torch")
    with torch._inductor.config.patch({f"triton.{setting}": True}):
        assert_holds(CASES[name](device))


def test_the_stand_in_reads_a_constexpr_annotation_in_quotes(device):
    source = """
        @triton.jit
        def double(x, out, n, BLOCK: "tl.constexpr"):
            at = tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at) * 2.0)
    """
    x = ramp(32, device)
    torch.testing.assert_close(launch(module(source).double, x), 2 * x)
