"""The tracing shortcuts do less work, and leave graphs, guards and code as they were."""

import collections
import re
import sys

import pytest
import torch
import triton
import triton.language as tl
from cases import CASES, STATIC, Case, blocks, launch, ramp, scale
from support import TORCH, run_case, stable, start_cold
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._inductor import pattern_matcher

import inductor_dedup

TUNED = triton.autotune(blocks(8, 16, 32, 64), key=["n"])(scale)
DIVISOR = 1


def from_meta(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def grid_kinds(x, n):
    """One launch for each way of writing a grid."""
    outs, sizes, calls = [], (n, 1), []

    def branching(meta):
        return (n,) if meta["BLOCK"] > 16 else (triton.cdiv(n, meta["BLOCK"]),)

    def counting(meta):
        calls.append(1)
        return (triton.cdiv(n, meta["BLOCK"]) + len(calls),)

    for grid in (
        lambda meta: (triton.cdiv(n, meta["BLOCK"]),),
        lambda meta: (max((sizes[0] - 1) // meta["BLOCK"] + 1, 1), sizes[1]),
        lambda meta: (triton.next_power_of_2(triton.cdiv(n, meta["BLOCK"])),),
        lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),),
        lambda meta: (triton.cdiv(n, meta["BLOCK"] // DIVISOR),),
        from_meta,
        branching,
        counting,
    ):
        out = torch.zeros_like(x)
        TUNED[grid](x, out, n, 2.0)
        outs.append(out)
    return outs


def traced(fn, *args, dynamic=False):
    """The graph that Dynamo captures, and its guards."""
    graphs, guards = [], []

    def backend(gm, inputs):
        graphs.append(re.sub(r"_idx = \d+", "", gm.code))
        return lambda *_: [None] * len(gm.graph.output_node().args[0])

    def keep(entries):
        guards.extend(
            sorted({(re.sub(r"___\d+", "", entry.name), entry.guard_type) for entry in entries})
        )
        return [True] * len(entries)

    torch.compiler.reset()
    options = {"guard_filter_fn": keep}
    torch._dynamo.optimize(backend, nopython=True, dynamic=dynamic, **options)(fn)(*args)
    assert graphs and guards
    return graphs, guards


@pytest.fixture
def inlined(monkeypatch):
    """How often Dynamo traces into each function."""
    counts, stock = collections.Counter(), InliningInstructionTranslator.inline_call_

    def inline_call(translator):
        counts[translator.f_code.co_name] += 1
        return stock(translator)

    monkeypatch.setattr(InliningInstructionTranslator, "inline_call_", inline_call)
    return counts


def test_graph_and_guards_are_stocks(device):
    stock = traced(grid_kinds, ramp(100, device), 100)
    inductor_dedup.install(strict=True)
    assert traced(grid_kinds, ramp(100, device), 100) == stock


def three_launches(x):
    n = x.numel()
    for _ in range(3):
        out = torch.zeros_like(x)
        TUNED[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, 2.0)
        x = out
    return x


def test_symbolic_graph_and_guards_are_stocks(device):
    stock = traced(three_launches, ramp(100, device), dynamic=True)
    inductor_dedup.install(strict=True)
    assert traced(three_launches, ramp(100, device), dynamic=True) == stock


@pytest.mark.parametrize(
    ("disable", "grids", "cdivs"),
    [((), 3, 1), ("cdiv", 3, 3), ("grids", 12, 1), ("trace", 12, 12)],
)
def test_functions_traced(disable, grids, cdivs, device, inlined):
    inductor_dedup.install(strict=True, disable=disable)
    traced(three_launches, ramp(100, device))
    assert (inlined["<lambda>"], inlined["cdiv"]) == (grids, cdivs)


def test_a_changed_size_still_recompiles(device, installed):
    def fn(x, n):
        out = torch.zeros_like(x)
        TUNED[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, 128, 2.0)
        return out

    def reference(x, n):
        return 2 * x * (torch.arange(128, device=device) < n)

    case = Case(fn, reference, [(ramp(128, device), n) for n in (64, 128)], 1, STATIC)
    assert run_case(case).definitions == [1, 1]


def strided_input(device):
    """Inductor would lay `y` out otherwise, were it not told the layout that eager mode has."""

    def fn(x):
        y = (x.t() + 1).contiguous()
        return launch(scale, y, 2.0), launch(scale, x.t() * 2, 3.0)

    return Case(
        fn, lambda x: (2 * x.t() + 2, 6 * x.t()), [(ramp(60, device).view(6, 10),)], 1, STATIC
    )


def written_views(device):
    """Launches of dynamic size write a transpose, a view with an offset and one with gaps."""

    @triton.jit
    def bump_first(x):
        tl.store(x, tl.load(x) + 100.0)

    def views(y):
        gaps = y[:, :2] if TORCH >= (2, 15) else y  # earlier, stock gets it wrong
        offset = y[1:] if TORCH >= (2, 11) else y  # earlier, stock fails on the stand-in
        return y.t(), offset, gaps, y

    def fn(x):
        copies = [x + i for i in range(4)]
        for i, copy in enumerate(copies):
            bump_first[(1,)](view := views(copy)[i])
            copies[i] = view * 2
        return copies

    def reference(x):
        copies = [views(x + i)[i] for i in range(4)]
        for copy in copies:
            copy[0, 0] += 100
        return [copy * 2 for copy in copies]

    inputs = [(ramp(rows * 5, device).view(rows, 5).clone(),) for rows in (4, 7)]
    return Case(fn, reference, inputs, None, {"fullgraph": True, "dynamic": True})


@pytest.mark.parametrize(
    "build",
    [
        strided_input,
        written_views,
        *map(CASES.get, ["in_place_chain", "dynamic_shapes", "both_cond_branches"]),
    ],
)
def test_decomposing_directly_gives_the_same_code(build, device):
    case = build(device)
    inductor_dedup.install(strict=True, disable="trace")
    retraced = run_case(case).modules
    start_cold()
    inductor_dedup.install(disable=())
    assert list(map(stable, run_case(case).modules)) == list(map(stable, retraced))


@pytest.mark.parametrize(("disable", "cloned"), [((), False), ("decompose", True)])
def test_a_fake_tensor_of_dynamic_size_is_not_cloned(disable, cloned, device, monkeypatch):
    lengths, stock = [], torch._prims_common.compute_required_storage_length

    def length(*args):
        lengths.append(sys._getframe(1).f_code.co_name)
        return stock(*args)

    inductor_dedup.install(strict=True, disable=disable)
    monkeypatch.setattr(torch._prims_common, "compute_required_storage_length", length)
    run_case(CASES["dynamic_shapes"](device))
    assert ("clone_preserve_strides" in lengths) == cloned


@pytest.mark.parametrize(("disable", "retraced"), [((), False), ("decompose", True)])
def test_launches_that_clone_nothing_are_not_retraced(disable, retraced, device, monkeypatch):
    traces, stock = [], pattern_matcher.fwd_only

    def fwd_only(fn, *args, **kwargs):
        traces.append(getattr(fn, "__name__", ""))
        return stock(fn, *args, **kwargs)

    inductor_dedup.install(strict=True, disable=disable)
    # A process's first compile registers Inductor's patterns, which would keep the spy for good.
    run_case(CASES["factory_copies"](device))
    start_cold()
    monkeypatch.setattr(pattern_matcher, "fwd_only", fwd_only)
    run_case(CASES["factory_copies"](device))
    assert traces.count("decomp") == (4 if retraced else 0)
