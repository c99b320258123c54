"""The benchmark's models at a small depth, and the timing script itself."""

import gc
import json
import os
import select
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import triton
from cases import STATIC, blocks, launch_tuned, module, ramp
from processes import ROOT, python
from support import start_cold

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.support.memo import Memo


def memos():
    return [thing for thing in gc.get_objects() if type(thing) is Memo]


def compile_workload(name, layers, device, *, execute=False):
    from workloads.synthetic import WORKLOADS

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
    from workloads.synthetic import WORKLOADS

    start_cold()
    model, inputs = WORKLOADS[f"vllm-{way}"].build(device, torch.float16, layers=layers)
    run = compiled(model, way, {"regional": False, "edited": False, "cudagraphs": True})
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


@pytest.mark.parametrize(("disable", "fragments"), [((), 4), ("aot_key", 5)])
def test_identical_fragments_are_compiled_once(disable, fragments, device):
    inductor_dedup.install(strict=True, disable=disable)
    assert len(serve("split", 4, device)[0].modules) == fragments


def test_ten_times_the_layers_is_no_more_kernel_work(device, installed, tmp_path, monkeypatch):
    source = """
        @triton.jit
        def shift(x, out, n, amount, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, mask=at < n) + amount, mask=at < n)
    """
    ours = str(ROOT / "inductor_dedup")
    earlier = list(memos())  # held, or those of other tests could be freed between the two counts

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
        held = sum(len(memo._entries) for memo in {*earlier, *memos()})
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


def time_script(folder, *arguments):
    """What the timing script printed, and its JSON."""
    script, results = ROOT / "benchmarks" / "cold_compile.py", folder / "results.json"
    command = [sys.executable, script, *arguments, "--layers=1", "--json", results]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads(results.read_text())


def test_the_timing_script(tmp_path):
    from cores import physical_cores

    printed, results = time_script(tmp_path, "liger:stock,dedup", "--cores=1", "--launch")
    stock, dedup = results["rows"]
    counts = [dedup[name] for name in ("definitions", "analyses", "cubins", "error")]
    assert counts == [3, 3, 3, 0]
    assert stock["analyses"] >= 16
    clock = "seconds" if torch.cuda.is_available() else "cpu_seconds"
    assert dedup["speedup"] == pytest.approx(stock[clock] / dedup[clock])
    assert min(dedup["phases"].values()) >= 0
    assert ("stand-in" in printed) != torch.cuda.is_available()
    assert "liger-kernel 0.6.4" in printed
    assert len(stock["cpus"]) == len(dedup["cpus"]) == 1  # as each process saw for itself
    assert (stock["cpus"] != dedup["cpus"]) == (len(physical_cores()) > 1)


def test_an_unmodified_model_runs_on_its_own_releases(tmp_path):
    _, results = time_script(tmp_path, "qwen3:eager")
    (row,) = results["rows"]
    versions = row["versions"]
    assert (versions["liger-kernel"], versions["transformers"]) == ("0.8.7", "5.17.0")
    assert row["graphs"] == 0 and row["eager_builds"] == row["cubins"] > 0
    assert (row["error"] is None) != torch.cuda.is_available()


def test_eager_tritons_work_is_counted(tmp_path, no_cubins):
    code = """
        import torch, triton, triton.language as tl
        from inductor_dedup import testing
        device = testing.enable()
        from eager_triton import EagerTriton

        @triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], ["n"])
        @triton.jit
        def fill(out, n, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), 1.0)

        eager = EagerTriton(keep_tunings=True)
        for n in (32, 32, 64):
            fill[(1,)](torch.empty(n, device=device), n)
        tunings = list(eager.audit(time_every_config=True))
        assert (eager.builds, [len(tuning["times"]) for tuning in tunings]) == (2, [2, 2])
    """
    path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    python(code, env={"PYTHONPATH": path}, folder=tmp_path)


def test_cpu_seconds_include_children_that_still_run():
    from meters import cpu_seconds

    code = "import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"
    before, own = cpu_seconds(), time.process_time()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        assert cpu_seconds() - before - (time.process_time() - own) > 0.4
        child.communicate(b"\n")


def test_a_sample_never_shares_a_core_with_a_hyperthread_of_another():
    from cores import choose

    machine = [(0, 4), (1, 5), (2, 6), (3, 7)]
    assert choose(machine, 3, busy=set()) == [0, 4, 1]
    assert choose(machine, 4, busy={0, 4, 1}) == [2, 6, 3, 7]
    assert choose(machine, 5, busy={0, 4, 1}) is None


@pytest.fixture
def schedule(tmp_path, monkeypatch):
    """Runs the scheduler for a command line, with `code` in the place of each sample."""
    import scheduler
    from cold_compile import parse_arguments, plan

    def run(code, *arguments):
        start = "import json, os, pathlib, subprocess, sys, time; os.chdir(sys.argv[1])\n"
        (tmp_path / "sample.py").write_text(start + textwrap.dedent(code))
        monkeypatch.setattr(scheduler, "SAMPLE_SCRIPT", tmp_path / "sample.py")
        options = parse_arguments(list(arguments))
        return list(scheduler.run_all(plan(options), tmp_path, options))

    return run


def test_samples_that_run_together_have_disjoint_cores_and_so_do_their_workers(schedule):
    from cores import physical_cores

    if len(physical_cores()) < 2:
        pytest.skip("needs two cores")
    code = """
        pathlib.Path("started").touch()
        while len(list(pathlib.Path("..").glob("*/started"))) < 2:
            time.sleep(0.01)
        ask = "import os; print(list(os.sched_getaffinity(0)))"
        seen = json.loads(subprocess.check_output([sys.executable, "-c", ask]))
        pathlib.Path("result.json").write_text(json.dumps({"worker_cpus": seen}))
    """
    outcomes = schedule(code, "plain:stock,dedup@1", "--limit=60")
    (first,), (second,) = (outcome.result["worker_cpus"] for outcome in outcomes)
    assert first != second


def test_the_longest_samples_start_first_and_warm_ones_after_their_cold_ones(schedule):
    code = 'os.makedirs("cache"); pathlib.Path("result.json").write_text("{}")'
    outcomes = schedule(code, "plain:stock", "scalars:stock,warm+dedup")
    assert [outcome.sample[:2] for outcome in outcomes if not outcome.failure] == [
        ("scalars", "stock"),
        ("scalars", "dedup"),
        ("scalars", "warm+dedup"),
        ("plain", "stock"),
    ]


def test_the_limit_ends_a_sample_and_its_workers(schedule, tmp_path):
    code = """
        subprocess.Popen(["sleep", "600"], stdout=open("../pipe", "w"))
        pathlib.Path("started").touch()
        time.sleep(600)
    """
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        cold, warm = schedule(code, "plain:warm", "--limit=0.1")
        assert select.select([pipe], [], [], 60)[0]  # the worker's end has closed
    assert (cold.result["over_limit"], cold.result["seconds"], cold.failure) == (True, 0.1, None)
    assert warm.result is None and "did not finish" in warm.failure


def test_a_failed_sample_gives_its_last_words(schedule):
    (outcome,) = schedule('sys.exit("no such kernel")', "plain:stock")
    assert outcome.result is None and "no such kernel" in outcome.failure


@pytest.mark.parametrize(
    "arguments",
    ["llama:floor", "vllm-graph:eager", "plain@0", "plain@100000", "plain@x", "plain --limit=0"],
)
def test_what_cannot_be_timed_is_refused(arguments):
    from cold_compile import parse_arguments

    with pytest.raises(SystemExit):
        parse_arguments(arguments.split())


def test_the_table_has_medians_spreads_and_samples_over_the_limit(tmp_path):
    from chart import PHASES, draw
    from summary import render, summarise

    def sample(workload, mode, seconds):
        result = {"workload": workload, "mode": mode, "cpus": [0], "error": None}
        if seconds is None:
            return {**result, "over_limit": True, "seconds": 60}
        phases = dict.fromkeys(PHASES, seconds / len(PHASES))
        about = {"device": "H100", "torch": "2.11.0", "versions": {"fla-core": "0.6.2"}}
        return {**result, **about, "over_limit": False, "seconds": seconds, "phases": phases}

    times = {
        ("llama", "stock"): [40, None, 50],
        ("llama", "dedup"): [26, 24, 25],
        ("gated-deltanet", "stock"): [None],
        ("gated-deltanet", "dedup"): [20],
    }
    summary = summarise([sample(*key, s) for key, group in times.items() for s in group], "seconds")
    assert [row["speedup"] for row in summary["rows"]] == [1, 2, None, None]
    text = render(summary)
    for words in ("40.0-over of 3", "24.0-26.0 of 3", "over 60 s", "over 3.00x stock", "0.6.2"):
        assert words in text
    draw(summary, tmp_path / "chart.png")


def test_a_release_comes_from_its_folder_unless_it_is_importable(tmp_path):
    from releases import ReleaseSet, search_path

    here, other = ReleaseSet(("pytest",), pytest.__version__), ReleaseSet(("pytest",), "0.1")
    (tmp_path / "pytest-0.1").mkdir()
    assert search_path((here, other), tmp_path) == [tmp_path / "pytest-0.1"]
