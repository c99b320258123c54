"""What does and does not hit in the FX-graph and AOTAutograd caches."""

import pytest
import triton
from cases import CASES, STATIC, Case, blocks, launch, launch_tuned, module, ramp, scale
from support import FLAG, restart, run_case
from torch._dynamo.utils import counters
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

import inductor_dedup
from inductor_dedup.stages import keys


def hits(case, *, same_indices=True, **compile_kwargs):
    """Hits in (AOTAutograd's, Inductor's) cache when `case` is compiled as if by a new process."""
    restart()
    if same_indices:
        kernel_side_table.reset_table()
    else:
        kernel_side_table.add_constant_args({})
    counters.clear()
    run_case(case, **compile_kwargs)
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]


HIT, MISS = (1, 1), (0, 0)


def test_keys_are_stocks_only_when_the_flag_is_off(device):
    case = CASES["factory_copies"](device)
    assert hits(case) == MISS
    inductor_dedup.install(strict=True)
    assert hits(case, options={FLAG: False}) == HIT
    assert hits(case) == MISS
    assert hits(case) == HIT
    inductor_dedup.uninstall()
    assert hits(case) == HIT


def test_our_settings_and_source_are_in_the_keys(device, installed, monkeypatch):
    case = CASES["factory_copies"](device)
    assert hits(case) == MISS
    inductor_dedup.install(tuning="key")
    assert hits(case) == MISS
    inductor_dedup.install(disable="define")
    assert hits(case) == MISS
    inductor_dedup.install(tuning="size", disable=())
    assert hits(case) == HIT
    monkeypatch.setattr(keys, "_own_source", lambda: "the next release")
    assert hits(case) == MISS


def tuned_case(device, sizes=(16, 32), **declared):
    tuned = triton.autotune(blocks(*sizes), **{"key": ["n"], **declared})(scale)

    def fn(x):
        return launch_tuned(tuned, x, 2.0)

    return Case(fn, lambda x: 2 * x, [(ramp(16, device),)], 1, STATIC)


@pytest.mark.parametrize(
    "edit",
    [
        {"key": ["gain"]},
        {"restore_value": ["out"]},
        {"reset_to_zero": ["out"]},
        {"sizes": (32, 16)},
    ],
)
def test_editing_the_declaration_misses(edit, device, installed):
    assert hits(tuned_case(device)) == MISS
    assert hits(tuned_case(device)) == HIT
    assert hits(tuned_case(device, **edit)) == MISS


def test_editing_the_key_of_a_kernel_inside_a_triton_op_misses(device, installed):
    ops = module("""
        import torch
        from cases import blocks, scale

        tuned = triton.autotune(blocks(16, 32), key=["n"])(scale)

        @torch.library.triton_op("cache_keys::doubled", mutates_args=())
        def doubled(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            torch.library.wrap_triton(tuned)[(1,)](x, out, 16, 2.0)
            return out
    """)
    case = Case(lambda x: ops.doubled(x), lambda x: 2 * x, [(ramp(16, device),)], 1, STATIC)
    assert (hits(case), hits(case)) == (MISS, HIT)
    ops.tuned.keys = ["gain"]
    assert hits(case) == MISS


@pytest.mark.parametrize(("disable", "expected"), [((), HIT), ("aot_key", (0, 1))])
def test_identical_inference_graphs_share_a_key(disable, expected, device):
    inductor_dedup.install(strict=True, disable=disable)
    assert hits(CASES["factory_copies"](device)) == MISS
    assert hits(CASES["factory_copies"](device), same_indices=False) == expected


def test_graphs_that_differ_only_in_the_side_table_do_not(device, installed):
    for gain in (2.0, 3.0, 3):
        scope = {"launch": launch, "scale": scale}
        fn = eval(f"lambda x: launch(scale, x, {gain})", scope)
        case = Case(fn, lambda x, gain=gain: gain * x, [(ramp(50, device),)], 1, STATIC)
        assert hits(case, same_indices=False) == MISS


def test_training_graphs_keep_their_indices(device, installed):
    case = CASES["forward_and_backward"](device)
    assert hits(case) == MISS
    assert hits(case, same_indices=False) == (0, 2)
