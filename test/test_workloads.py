"""The benchmark's models at a small depth, and the timing script itself."""

import gc
import json
import subprocess
import sys

import pytest
import torch
import triton
from cases import STATIC, blocks, launch_tuned, module, ramp
from support import ROOT, start_cold

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.memo import Memo


def memos():
    return [thing for thing in gc.get_objects() if type(thing) is Memo]


def compile_workload(name, layers, device, *, execute=False):
    from workloads import WORKLOADS

    model, inputs = WORKLOADS[name].build(device, torch.float16, layers=layers)
    compiled = torch.compile(lambda x: model(x), mode="reduce-overhead", fullgraph=True)
    with testing.record(execute=execute) as seen, torch.no_grad():
        output = compiled(inputs[0][:16]).clone()
    return seen, output


@pytest.mark.parametrize(
    ("name", "definitions", "analyses", "benchmarks"),
    [("decoder", 4, 4, 36), ("scalars", 4, 6, 36), ("factory", 4, 4, 36), ("liger", 3, 3, 0)],
)
def test_counts(name, definitions, analyses, benchmarks, device, installed):
    seen, _ = compile_workload(name, 3, device)
    assert (seen.definitions, len(seen.benchmarks)) == ([definitions], benchmarks)
    assert 0 < seen.analyses <= analyses


def test_liger_gives_stocks_numbers(device):
    _, stock = compile_workload("liger", 1, device, execute=True)
    start_cold()
    inductor_dedup.install(strict=True)
    _, ours = compile_workload("liger", 1, device, execute=True)
    assert stock.isfinite().all() and torch.equal(ours, stock)


def serve(way, layers, device, *, execute=False):
    from sample import compiled
    from workloads import WORKLOADS

    start_cold()
    model, inputs = WORKLOADS[f"vllm-{way}"].build(device, torch.float16, layers=layers)
    run = compiled(model, way, regional=False, edited=False)
    inputs = [inputs[0][:tokens].clone() for tokens in (2, 3)]
    torch._dynamo.mark_dynamic(inputs[0], 0)
    with testing.record(execute=execute) as seen, torch.no_grad():
        return seen, torch.cat([run(x) for x in inputs])


@pytest.mark.parametrize(("way", "definitions"), [("graph", [3]), ("split", [2, 2])])
def test_vllms_ways_give_stocks_numbers_for_any_token_count(way, definitions, device):
    _, stock = serve(way, 1, device, execute=True)
    inductor_dedup.install(strict=True)
    seen, ours = serve(way, 1, device, execute=True)
    assert stock.isfinite().all() and torch.equal(ours, stock)
    assert seen.definitions == definitions
    assert seen.modules[0].count("def partition_") == (2 if way == "graph" else 0)


@pytest.mark.parametrize(("disable", "pieces"), [((), 4), ("aot_key", 5)])
def test_identical_pieces_are_compiled_once(disable, pieces, device):
    inductor_dedup.install(strict=True, disable=disable)
    assert len(serve("split", 4, device)[0].modules) == pieces


def test_ten_times_the_layers_is_no_more_kernel_work(device, installed, tmp_path, monkeypatch):
    source = """
        @triton.jit
        def shift(x, out, n, amount, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, mask=at < n) + amount, mask=at < n)
    """
    ours = str(ROOT / "inductor_dedup")

    def work(layers):
        start_cold()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / str(layers)))
        kernels = [
            triton.autotune(blocks(16, 32), ["n"])(module(source).shift) for _ in range(layers)
        ]
        calls = []

        def fn(x):
            for kernel in kernels:
                x = launch_tuned(kernel, x, 0.5)
            return x

        def count(frame, event, argument):
            if frame.f_code.co_filename.startswith(ours):
                calls.append(None)

        x = ramp(50, device)
        with testing.record() as seen:
            sys.settrace(count)
            try:
                got = torch.compile(fn, **STATIC)(x)
            finally:
                sys.settrace(None)
        torch.testing.assert_close(got, x + layers / 2)
        gc.collect()
        held = sum(len(memo._entries) for memo in memos())
        counts = (seen.analyses, seen.definitions, seen.built("shift"), len(seen.benchmarks))
        return counts, len(calls), held

    small, large = work(2), work(20)
    assert small[0] == large[0] == (1, [1], 2, 2)
    assert large[1] <= 10 * small[1]  # calls of our own functions
    assert large[2] == small[2]  # entries in our memos


def test_the_agreement_check_can_fail():
    from cold_compile import TOLERANCE, relative_error

    x = torch.arange(1.0, 9.0)
    assert relative_error([x, x], [x, x]) == 0
    assert relative_error([x, x.flip(0)], [x, x]) > TOLERANCE
    assert relative_error([x, x * torch.nan], [x, x]) > TOLERANCE


@pytest.mark.slow
def test_the_timing_script(tmp_path):
    script, results = ROOT / "benchmarks" / "cold_compile.py", tmp_path / "results.json"
    command = [sys.executable, script, "liger:stock,dedup", "--layers=1", "--json", results]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    stock, dedup = json.loads(results.read_text())["rows"]
    assert (dedup["definitions"], dedup["analyses"], dedup["cubins"], dedup["error"]) == (
        3,
        3,
        3,
        0,
    )
    assert stock["analyses"] >= 16
    assert dedup["speedup"] == pytest.approx(stock["seconds"] / dedup["seconds"])
    assert min(dedup["phases"].values()) >= 0
    assert ("stand-in" in done.stdout) != torch.cuda.is_available()
