"""Our own workers, which build eager kernels, and compiled ones where Inductor has no pool."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from cases import launch_tuned, module, ramp, scale
from processes import child_environment, python
from support import autotuned, copy_of_scale, restart, run_eagerly, run_sizes, tuned_and_winner
from triton.compiler import ASTSource

import inductor_dedup
from inductor_dedup import FallbackWarning, testing
from inductor_dedup.building import workers as our_workers


def worker_pids(parent=None):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, ppid = (process / "stat").read_text().rpartition(")")[2].split()[:2]
            ours = b"worker_process" in (process / "cmdline").read_bytes()
            if ours and state != "Z" and int(ppid) == (parent or os.getpid()):
                found.append(int(process.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_worker(seen):
    return [cubin.in_worker for cubin in seen.cubins if not cubin.kernel.startswith("triton_")]


@pytest.fixture(autouse=True)
def no_workers_before(no_cubins):
    eventually(lambda: not worker_pids())


@pytest.fixture
def two_workers():
    inductor_dedup.install(strict=True, workers=2)


def test_workers_build_what_stock_would(device, tmp_path, monkeypatch, no_cubins):
    def files(cache):
        paths = (path for kind in ("cubin", "ptx") for path in cache.glob(f"*/scale.{kind}"))
        return {path.relative_to(cache): path.read_bytes() for path in paths}

    run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "ours"))
    inductor_dedup.install(strict=True, workers=2)
    assert in_worker(run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))) == [1] * 3
    assert files(tmp_path / "ours") == files(no_cubins) != {}
    for pid in worker_pids():
        assert b"\0CUDA_VISIBLE_DEVICES=\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        assert not any(
            name in Path(f"/proc/{pid}/maps").read_text() for name in ("libcuda.", "libtorch")
        )
    assert len(worker_pids()) == 2


@pytest.mark.parametrize(
    ("threads", "cores", "ranks", "given", "expected"),
    [
        (1, 16, 1, None, 0),
        (8, 16, 1, None, 8),
        (32, 16, 4, None, 4),
        (32, 4, 4, None, 0),
        (1, 16, 1, " 3 ", 3),
        (8, 16, 1, 0, 0),
        (8, 16, 1, "Auto", 8),
    ],
)
def test_how_many(threads, cores, ranks, given, expected, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setattr(our_workers.machine, "_CPU_QUOTA", Path("/nonexistent"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    settings = inductor_dedup.settings.Settings.resolve(None, workers=given)
    with torch._inductor.config.patch(compile_threads=threads):
        assert our_workers.worker_count(settings) == expected


def vllm_job(world_size, nodes):
    group = SimpleNamespace(world_size=world_size)
    state = SimpleNamespace(get_world_group=lambda: group, get_node_count=lambda: nodes)
    return "vllm.distributed.parallel_state", state


def sglang_job(**sizes):
    return "sglang.srt.runtime_context", SimpleNamespace(
        get_parallel=lambda: SimpleNamespace(pp_size=1, **sizes)
    )


@pytest.mark.parametrize(
    ("job", "share"),
    [(vllm_job(8, nodes=2), 4), (sglang_job(dp_size=2, tp_size=4, nnodes=1), 2)],
    ids=["vLLM", "SGLang"],
)
def test_a_servers_ranks_share_the_cores(job, share, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(our_workers.machine, "_CPU_QUOTA", Path("/nonexistent"))
    monkeypatch.setitem(sys.modules, *job)
    assert our_workers.machine.cores_for_this_rank() == share


@pytest.mark.parametrize("settings", [{}, {"workers": 2, "disable": "compile"}], ids=str)
def test_with_one_compile_thread_nothing_is_started(settings, device):
    inductor_dedup.install(strict=True, **settings)
    threads = set(threading.enumerate())
    assert in_worker(run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))) == [0] * 3
    assert (worker_pids(), set(threading.enumerate()) - threads) == ([], set())


def test_given_workers_serve_compiled_kernels_too(device, two_workers):
    seen = run_sizes(device, 50, 70, 64)
    assert (in_worker(seen), len(seen.benchmarks)) == ([True] * 8, 12)


@pytest.mark.parametrize(("expression", "front_ends"), [("2.0", 2), ("num_warps() * 2.0", 4)])
def test_configs_share_a_front_end_unless_it_reads_their_options(
    expression, front_ends, device, two_workers, monkeypatch
):
    kernel = module(f"""
        from triton.language.extra.cuda import num_warps

        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), {expression})
    """).fill
    configs = [triton.Config({"BLOCK": b}, num_warps=w) for b in (32, 64) for w in (1, 2)]
    calls, stock = [], ASTSource.make_ir
    monkeypatch.setattr(ASTSource, "make_ir", lambda *a: calls.append(a[0]) or stock(*a))
    with testing.record(execute=False) as seen:
        triton.autotune(configs, [])(kernel)[(1,)](torch.zeros(64, device=device))
    assert (len(calls), in_worker(seen)) == (front_ends, [True] * 4)
    assert calls[0].constants == {(1,): 64}  # the largest tile first
    for binary in inductor_dedup.report().kernels[0].binaries:
        value = 2.0 * int(binary.config["num_warps"]) if front_ends == 4 else 2.0
        assert f"dense<{value:e}>" in binary.compiled.asm["ttir"]


def test_a_factorys_kernels_keep_their_own_closures(device, two_workers):
    def make(value):
        GAIN = tl.constexpr(value)

        @triton.jit
        def amplify(x, out, n, BLOCK: tl.constexpr):
            scale(x, out, n, GAIN, BLOCK)

        return autotuned(function=amplify)

    x = ramp(100, device)
    with testing.record() as seen:
        for gain in (2.0, 3.0):
            torch.testing.assert_close(launch_tuned(make(gain), x), gain * x)
    assert in_worker(seen) == [True] * 6


def test_a_compiler_that_the_program_has_changed_stays_in_the_program(
    device, two_workers, monkeypatch
):
    backend, calls = triton.backends.backends["nvidia"].compiler, []
    stock = backend.make_ptx
    monkeypatch.setattr(backend, "make_ptx", lambda *a: calls.append(1) or stock(*a))
    seen = run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    assert (in_worker(seen), len(calls)) == ([False] * 3, 3)


def test_several_threads_at_once(device, two_workers):
    def tune(n):
        launch_tuned(kernels[n], ramp(n, device), 2.0)

    kernels = {n: autotuned(function=copy_of_scale()) for n in (50, 64, 70, 96)}
    with testing.record(execute=False, launches=False) as seen, ThreadPoolExecutor(4) as threads:
        list(threads.map(tune, kernels))
    assert (len(list(Path(triton.knobs.cache.dir).glob("*/scale.cubin"))), len(worker_pids())) == (
        6,
        2,
    )
    assert seen.built("scale") <= 6 and inductor_dedup.report().kernels[0].tunings == 4


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_a_lost_worker_costs_only_time(fate, device):
    inductor_dedup.install(strict=True, workers=1, stall_seconds=8)
    run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    os.kill(*worker_pids(), fate)
    with pytest.warns(FallbackWarning, match="a build worker died or stalled"):
        seen = run_eagerly(autotuned(function=copy_of_scale()), ramp(64, device))
    assert (sorted(in_worker(seen)), tuned_and_winner(seen)) == ([False, True, True], (3, 32))
    assert list(inductor_dedup.report().fallbacks) == ["workers"]


def test_a_default_socket_timeout_does_not_end_a_worker(device):
    inductor_dedup.install(strict=True, workers=1)
    socket.setdefaulttimeout(600)
    try:
        for n in (100, 64):
            seen = run_eagerly(autotuned(function=copy_of_scale()), ramp(n, device))
            assert in_worker(seen) == [True] * 3
    finally:
        socket.setdefaulttimeout(None)
    assert inductor_dedup.report().fallbacks == {}


@pytest.mark.parametrize("why", ["idle", "uninstall"])
def test_workers_end(why, device, two_workers, monkeypatch):
    monkeypatch.setattr(our_workers, "IDLE_SECONDS", 0.5 if why == "idle" else 600)
    for n in (100, 64):
        restart()
        assert (
            in_worker(run_eagerly(autotuned(function=copy_of_scale()), ramp(n, device))) == [1] * 3
        )
        if why == "uninstall":
            inductor_dedup.uninstall()
            inductor_dedup.install(strict=True, workers=2)
        eventually(lambda: not worker_pids())


IN_MAIN = """
import multiprocessing, os, sys, torch, triton, triton.language as tl, inductor_dedup
from inductor_dedup import testing

@triton.autotune([triton.Config({"BLOCK": block}) for block in (2, 4, 8)], ["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)

def tune(n, timing=None):
    device = testing.enable()
    inductor_dedup.install(strict=True, workers=2)
    with testing.record(timing=timing) as seen:
        fill[(1,)](torch.zeros(8, device=device), n)
    print([cubin.in_worker for cubin in seen.cubins], len(seen.benchmarks), flush=True)
"""


def test_a_kernel_of_main_in_a_daemonic_child_of_a_process_with_workers(tmp_path, device):
    code = f"""{IN_MAIN}
if {device == "cpu"}:  # a process that has used CUDA cannot fork one that does
    tune(3)
child = multiprocessing.get_context("fork").Process(target=tune, args=(16,), daemon=True)
child.start()
child.join()
"""
    assert set(python(code, folder=tmp_path).stdout.splitlines()) == {"[True, True, True] 3"}


def test_a_dead_worker_does_not_kill_a_program_with_sigpipes_default(tmp_path, no_cubins):
    code = f"""{IN_MAIN}
import pathlib, signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
tune(3)
for children in pathlib.Path("/proc/self/task").glob("*/children"):
    for worker in map(int, children.read_text().split()):
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
tune(16)
"""
    done = python(code, folder=tmp_path)
    assert [line[-2:] for line in done.stdout.splitlines()] == [" 3", " 3"]
    assert "a build worker died" in done.stderr


def test_a_kill_in_mid_tuning_ends_the_workers_and_keeps_what_was_finished(tmp_path):
    wait = "lambda *_: print('timing', flush=True) or sys.stdin.read()"
    (script := tmp_path / "script.py").write_text(
        f"{IN_MAIN}\ntune(3)\ntune(16, ({wait}) if sys.argv[1:] else None)"
    )
    options = {"env": child_environment({}), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, script, "wait"], stdin=subprocess.PIPE, **options
    ) as run:
        assert [run.stdout.readline() for _ in "ab"] == ["[True, True, True] 3\n", "timing\n"]
        pids = worker_pids(run.pid)
        eventually(lambda: len(list(tmp_path.glob("triton/*/__grp__fill.json"))) == 6)
        run.kill()
    assert len(pids) == 2
    eventually(lambda: all(is_gone(pid) for pid in pids))
    assert subprocess.run([sys.executable, script], **options).stdout == "[] 0\n[] 3\n"


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
