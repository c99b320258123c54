"""Definitions: where they go, what is left as stock has it, and what tracing must not lose."""

import ast
import re

import pytest
import torch
import triton
import triton.language as tl
from cases import CASES, STATIC, Case, blocks, launch, launch_tuned, module, ramp, scale
from support import FLAG, TORCH, run_case, stable, start_cold

import inductor_dedup
from inductor_dedup.tracing import declarations

STOCK_IS_WRONG = ["two_single_config_autotuners", "only_num_warps_differs"]
if TORCH < (2, 10):
    STOCK_IS_WRONG += ["same_name_other_body", "constexpr_in_each_cond_branch"]


@pytest.mark.parametrize("name", STOCK_IS_WRONG)
def test_without_the_stage_these_cases_are_wrong(name, device):
    inductor_dedup.install(strict=True, disable="define")
    with pytest.raises(AssertionError, match="not close"):
        run_case(CASES[name](device))


@pytest.mark.parametrize("name", ["factory_copies", "float_outside_a_key_that_tracing_drops"])
def test_without_the_stage_these_cases_repeat(name, device):
    inductor_dedup.install(strict=True, disable="define")
    assert run_case(CASES[name](device)).definitions[0] >= 3


def test_every_partition_calls_one_definition_at_module_scope(device, installed):
    tree = ast.parse(run_case(CASES["many_partitions"](device)).modules[0])
    bound = [n.name for n in tree.body if isinstance(n, ast.FunctionDef)]
    bound += [ast.unparse(n.targets[0]) for n in tree.body if isinstance(n, ast.Assign)]
    assert [name for name in bound if name.startswith("scale")] == ["scale_0"]
    partitions = [n for n in tree.body if getattr(n, "name", "").startswith("partition_")]
    calls = [re.findall(r"(scale\w*)\.run\(", ast.unparse(p)) for p in partitions]
    assert [names for names in calls if names] == [["scale_0"]] * 6


@pytest.mark.parametrize(
    "name",
    ["callee_two_levels_down", "stride_one_sixteen_or_other", "constexpr_picks_written_pointer"],
)
def test_code_is_stocks_when_there_is_nothing_to_do(name, device):
    case = CASES[name](device)
    stock = run_case(case).modules
    start_cold()
    inductor_dedup.install(strict=True)
    assert list(map(stable, run_case(case).modules)) == list(map(stable, stock))


def test_code_is_stocks_when_the_flag_is_off(device):
    case = CASES["layer_scalar_outside_key"](device)
    stock = run_case(case).modules
    start_cold()
    inductor_dedup.install(strict=True)
    with torch._inductor.config.patch({FLAG: False}):
        assert list(map(stable, run_case(case).modules)) == list(map(stable, stock))


def test_a_key_lost_before_install_keeps_floats_apart(device, installed, monkeypatch):
    # As for a program that was traced earlier: the rebuilt autotuner is all there is to see.
    class Forgetful(dict):
        def __setitem__(self, key, value):
            pass

    monkeypatch.setattr(declarations, "_rebuilt", Forgetful())
    assert run_case(CASES["float_outside_a_key_that_tracing_drops"](device)).definitions == [3]


def test_an_empty_key_is_not_a_lost_one(device, installed):
    tuned = triton.autotune(blocks(16, 32), key=[])(scale)

    def fn(x):
        return launch_tuned(tuned, launch_tuned(tuned, x, 2.0, num_warps=2), 3.0, num_warps=2)

    assert run_case(Case(fn, lambda x: 6 * x, [(ramp(50, device),)], 1, STATIC)).definitions == [1]


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr, EXTRA: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at % 4, tl.load(x + at, mask=at < n), mask=at < n)


def accumulating_case(rebuilt_by, declared, device):
    kernel, options, arguments = accumulate, {declared: ["total"]}, {"EXTRA": 0}
    if rebuilt_by == "heuristics":
        kernel, arguments = triton.heuristics({"EXTRA": lambda args: 0})(kernel), {}
    elif rebuilt_by == "pruning":
        options["prune_configs_by"] = {"early_config_prune": lambda configs, *_, **__: configs[:2]}
    else:
        arguments["num_warps"] = 2
    tuned = triton.autotune(blocks(16, 32, 64), key=["n"], **options)(kernel)
    start = 100.0 if declared == "restore_value" else 0.0

    def fn(x):
        total = x.new_full((4,), start)
        tuned[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, total, 40, **arguments)
        return total

    return Case(fn, lambda x: x.view(-1, 4).sum(0) + start, [(ramp(40, device),)], 1, STATIC)


@pytest.mark.parametrize("declared", ["restore_value", "reset_to_zero"])
@pytest.mark.parametrize("rebuilt_by", ["heuristics", "pruning", "num_warps"])
def test_the_authors_declaration_survives_tracing(rebuilt_by, declared, device, installed):
    assert run_case(accumulating_case(rebuilt_by, declared, device)).definitions == [1]


@pytest.mark.skipif(TORCH >= (2, 16), reason="stock keeps them")
def test_stock_loses_the_declaration(device):
    with pytest.raises(AssertionError, match="not close"):
        run_case(accumulating_case("heuristics", "restore_value", device))


def test_a_kernel_that_reads_something_indescribable_is_unique(device, installed):
    source = """
        class Offset(int):
            pass

        OFFSET = tl.constexpr(Offset(2))

        @triton.jit
        def apply(x, out, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, mask=at < n) + OFFSET, mask=at < n)
    """
    first, second = module(source).apply, module(source).apply

    def fn(x):
        return launch(first, launch(second, launch(first, x)))

    assert run_case(Case(fn, lambda x: x + 6, [(ramp(50, device),)], 2, STATIC)).definitions == [2]
    reasons = [kernel.unique_because for kernel in inductor_dedup.report().kernels]
    assert reasons == ["OFFSET: a value of type Offset"] * 2
