"""Binaries are built once, by Inductor's real workers where there are any."""

import shutil
import threading

import pytest
import torch
import triton
from cases import blocks, launch, ramp, scale
from processes import python
from support import run_sizes, square
from torch._inductor import async_compile
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_worker.subproc_pool import SubprocPool
from torch._inductor.graph import GraphLowering

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.store import locks


@pytest.fixture
def jobs(monkeypatch):
    """For each job that holds `scale`: its number of configs, and whether codegen was running."""
    found, submit, codegen, depth = [], SubprocPool.submit, GraphLowering.codegen, []

    def submitting(pool, job, *args, **kwargs):
        source = args[0].args[1] if args else ""
        if "def scale(" in source:
            line = next(line for line in source.splitlines() if "configs=[" in line)
            found.append((line.count("num_warps"), bool(depth)))
        return submit(pool, job, *args, **kwargs)

    def generating(graph):
        depth.append(1)
        try:
            return codegen(graph)
        finally:
            depth.pop()

    monkeypatch.setattr(SubprocPool, "submit", submitting)
    monkeypatch.setattr(GraphLowering, "codegen", generating)
    return found


def in_worker(seen):
    return [cubin.in_worker for cubin in seen.cubins if cubin.kernel == "scale"]


def test_each_config_is_one_job_submitted_at_definition(device, installed, workers, jobs):
    assert in_worker(run_sizes(device, 50, 70, 90)) == [True] * 4
    assert jobs == [(1, True)] * 4 + [(4, False)] * 3


def test_waiting_jobs_hold_a_bounded_number_of_files(device, installed, workers, monkeypatch):
    held, stock = [], locks.FileLock.__init__

    def claiming(*args):
        stock(*args)
        held.append(len(locks._held))

    monkeypatch.setattr(locks, "MOST_HELD", 2)
    monkeypatch.setattr(locks.FileLock, "__init__", claiming)
    assert in_worker(run_sizes(device, 50, 64)) == [True] * 8
    assert (len(held), max(held)) == (8, 2)


def test_without_the_stage_each_kernel_is_one_job(device, workers, jobs):
    inductor_dedup.install(strict=True, disable="compile")
    run_sizes(device, 50, 70, 90)
    assert [configs for configs, _ in jobs] == [4, 4, 4]


def test_a_kernel_without_configs_is_one_early_job(device, installed, workers, jobs):
    with testing.record() as seen:
        x = ramp(50, device)
        torch.testing.assert_close(torch.compile(lambda x: launch(scale, x, 2.0))(x), 2 * x)
    assert (jobs, in_worker(seen)) == ([(0, True)], [True])


@pytest.mark.parametrize("at_compile_time", [False, True])
def test_counts_over_several_graphs(at_compile_time, device, installed, workers):
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": at_compile_time}):
        seen = [run_sizes(device, *sizes) for sizes in [(50,), (70, 50), (64, 70)]]
    assert [s.built("scale") for s in seen] == [4, 0, 4]  # 64 is a multiple of 16
    assert [len(s.benchmarks) for s in seen] == [4, 4, 4]


def test_under_the_key_rule_workers_build_only_the_winner(device, workers):
    inductor_dedup.install(strict=True, tuning="key")
    kernel = triton.autotune(blocks(8, 16, 32), key=[])(scale)
    assert [run_sizes(device, n, kernel=kernel).built("scale") for n in (50, 64)] == [3, 1]


def test_a_binary_is_known_only_while_it_is_in_the_cache(
    device, installed, workers, no_cubins, jobs
):
    run_sizes(device, 50)
    for cubin in list(no_cubins.glob("*/scale.cubin")):
        shutil.rmtree(cubin.parent)
    jobs.clear()
    assert run_sizes(device, 70).built("scale") == 4
    assert jobs == [(1, True)] * 4 + [(4, False)]


def test_a_starting_pool_is_not_waited_for_and_takes_over(
    device, installed, workers, no_cubins, monkeypatch
):
    def ready(cls):
        return len(list(no_cubins.glob("*/scale.cubin"))) >= 2

    monkeypatch.setattr(AsyncCompile, "use_process_pool", classmethod(ready))
    assert in_worker(run_sizes(device, 50, 70)) == [False, False, True, True]


def test_one_compile_thread_means_no_pool_and_no_thread(device, installed, no_cubins, monkeypatch):
    monkeypatch.setattr(SubprocPool, "submit", None)
    monkeypatch.setattr(inductor_dedup.building.launchers, "build_launcher", None)
    assert in_worker(run_sizes(device, 50, 70)) == [False] * 4


def test_the_launcher_is_started_once_for_a_signature(
    device, installed, workers, no_cubins, monkeypatch
):
    driver, threads = triton.runtime.driver.active, []
    stock = driver.launcher_cls

    def launcher(*args):
        if "gain" in args[0].signature:
            threads.append(threading.current_thread())
        return stock(*args)

    monkeypatch.setattr(driver, "launcher_cls", launcher)
    run_sizes(device, 50, 70)
    assert [t is threading.current_thread() for t in threads] == [False] + [True] * 8
    if device == "cuda":  # and it was the one that the kernel then needed
        assert len(list(no_cubins.glob("*/__triton_launcher*.so"))) <= 1


def test_a_config_that_runs_out_of_resources_is_dropped(device, installed, workers):
    configs = [triton.Config({"K": k}, num_stages=stages) for k, stages in ((16, 1), (256, 8))]
    tuned = triton.autotune(configs, key=[])(square)

    def fn(a):
        out = a.new_empty(64, 64, dtype=torch.float32)
        tuned[(1,)](a, out, 512)
        return out

    with testing.record() as seen:
        got = torch.compile(fn)(torch.ones(64, 512, dtype=torch.float16, device=device))
    assert got.unique().tolist() == [512]
    assert (seen.built("square"), seen.benchmarks, seen.launches[0].config["K"]) == (2, [], 16)


def test_a_compile_error_is_shown_as_stock_shows_it(device, workers):
    kernel = triton.autotune(blocks(16, 24), key=[])(scale)

    def error():
        torch.compiler.reset()
        with pytest.raises(Exception, match="power of 2") as caught:
            run_sizes(device, 50, kernel=kernel)
        return caught.type, str(caught.value).splitlines()[0]

    stock = error()
    inductor_dedup.install(strict=True)
    assert error() == stock


@pytest.mark.parametrize(("backend", "started"), [("inductor", True), ("eager", False)])
def test_the_pool_starts_during_tracing(backend, started, device, installed, workers, monkeypatch):
    calls, seen_while_tracing = [], []
    monkeypatch.setattr(async_compile, "maybe_warm_pool", lambda: calls.append(1))

    def note(context):
        seen_while_tracing.append(bool(calls))

    def fn(x):
        y = launch(scale, x, 2.0)
        torch._dynamo.comptime.comptime(note)
        return y

    torch.compile(fn, backend=backend, fullgraph=True)(ramp(50, device))
    assert seen_while_tracing == [started]


def test_a_new_process_and_its_workers_find_each_others_binaries(tmp_path, no_cubins):
    code = """
        import inductor_dedup, torch
        from inductor_dedup import testing
        device = testing.enable()
        from support import run_sizes
        from torch._inductor.async_compile import AsyncCompile
        inductor_dedup.install(strict=True)
        with torch._inductor.config.patch(compile_threads=1):
            here = run_sizes(device, 50)
        AsyncCompile.wait_pool_ready()
        print(here.built("scale"), run_sizes(device, 70).built("scale"))
    """
    done = python(code, env={"TORCHINDUCTOR_COMPILE_THREADS": "2"}, folder=tmp_path)
    assert done.stdout.split() == ["4", "0"]
