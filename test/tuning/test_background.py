"""`search="background"`: a launch runs one config, and a later one tunes without a trace."""

import contextlib
import gc
import json
import os
import signal
import threading
import time
import types
import weakref
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from cases import blocks, launch_tuned, module, ramp
from processes import last_line, python
from support import STORED, autotuned, copy_of_scale, prefer, record_files, square

import inductor_dedup
from inductor_dedup import FallbackWarning, testing
from inductor_dedup.reporting import advice
from inductor_dedup.store.locks import try_lock
from inductor_dedup.tuning.eager import copies, provisional


@pytest.fixture(autouse=True)
def background(root):
    inductor_dedup.install(search="background", workers=1)


def step(kernel, x, block=32):
    """One launch of a tuned `scale`. Gives the configs that it timed, and the one that it ran."""
    with testing.record(timing=prefer(block)) as seen:
        torch.testing.assert_close(launch_tuned(kernel, x, 2.0), 2 * x)
    assert kernel.best_config.kwargs["BLOCK"] == seen.launches[-1].config["BLOCK"]
    return len(seen.benchmarks), seen.launches[-1].config["BLOCK"]


def wait_for_builds():
    """As a running program would, without asking that the next launch tune."""
    tuner = inductor_dedup._installation.context.attached.eager
    while not all(each.batch.is_done for each in tuner._provisionals._waiting):
        time.sleep(0.01)


def still_provisional():
    return inductor_dedup.report().provisional


def test_one_build_then_a_full_search(device, root, no_cubins):
    kernel, x = autotuned(64, 16, 32, function=copy_of_scale()), ramp(100, device)
    plain = kernel.cache
    with testing.record() as first:
        assert step(kernel, x) == (0, 16)
        assert still_provisional() == {"scale": 1} and not record_files(root)
        assert "Still on a provisional config, untuned: scale." in str(inductor_dedup.report())
        inductor_dedup.finish_tuning()
    assert [cubin.in_worker for cubin in first.cubins] == [False]
    assert len(list(no_cubins.rglob("*.cubin"))) == 3
    with testing.record() as rest:
        assert step(kernel, x) == (3, 32)
        assert step(kernel, x) == (0, 32)
    assert [cubin.in_worker for cubin in rest.cubins] == [True, True]  # told of as they load
    assert not still_provisional()
    assert kernel.cache is plain and len(plain) == 1  # so a launch runs none of our code
    [record] = [json.loads(path.read_text()) for path in record_files(root)]
    assert "search" not in record["key"] and len(record["times_ms"]) == 3
    inductor_dedup.install(search="full")
    assert step(autotuned(64, 16, 32), x, block=64) == (0, 32)


@contextlib.contextmanager
def builds_held_up(monkeypatch):
    """Another holder has the lock of each binary that the background asks for."""
    from inductor_dedup.building import builder

    stock, held = builder.try_lock_build, {}

    def try_lock_build(tree, name, *args):
        if threading.current_thread() is not threading.main_thread() and name not in held:
            held[name] = try_lock(tree.builds, name, 60)
        return stock(tree, name, *args)

    monkeypatch.setattr(builder, "try_lock_build", try_lock_build)
    yield
    monkeypatch.setattr(builder, "try_lock_build", stock)
    for lock in list(held.values()):
        lock.release()


def test_no_launch_waits_for_the_other_builds(device, no_cubins, monkeypatch):
    kernel, x = autotuned(function=copy_of_scale()), ramp(100, device)
    with builds_held_up(monkeypatch):
        assert [step(kernel, x) for _ in range(3)] == [(0, 16)] * 3
    wait_for_builds()
    assert step(kernel, x) == (3, 32)


def test_it_starts_from_the_nearest_winner(device):
    kernel = autotuned()
    step(kernel, ramp(100, device))
    inductor_dedup.finish_tuning()
    assert step(kernel, ramp(100, device), block=64) == (3, 64)
    assert step(kernel, ramp(200, device)) == (0, 64)


def test_each_key_is_tuned(device):
    kernel, xs = autotuned(), [ramp(100, device), ramp(200, device)]
    for timed, waiting in ((0, {"scale": 2}), (6, {})):
        with testing.record() as seen:
            torch.testing.assert_close([launch_tuned(kernel, x, 1.0) for x in xs], xs)
        assert (len(seen.benchmarks), still_provisional()) == (timed, waiting)
        inductor_dedup.finish_tuning()


def test_a_config_that_does_not_fit_is_passed_over(device):
    configs = [triton.Config({}, num_stages=8), triton.Config({}, num_stages=2, num_warps=8)]
    kernel = triton.autotune(configs, key=[])(square)
    a = torch.ones(64, 512, device=device).half()
    out = a.new_empty(64, 64, dtype=torch.float32)
    for _ in range(2):
        kernel[(1,)](a, out, 512, 256)
        assert out.unique().tolist() == [512] and kernel.best_config.num_stages == 2
        inductor_dedup.finish_tuning()
    assert not still_provisional()


@triton.jit
def count_up(x, same, total, n, BLOCK: tl.constexpr):
    """Works in place on `x`, reads it through `same`, and adds to `total`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(same + at, mask=at < n) + 1, mask=at < n)
    tl.atomic_add(total, tl.sum((at < n).to(tl.float32)))


@pytest.mark.parametrize("declared", [{}, {"reset_to_zero": ["total"]}, {"restore_value": ["x"]}])
@pytest.mark.parametrize("cache_results", [False, True])
def test_a_late_tuning_cannot_be_seen(declared, cache_results, device, no_cubins):
    kernel = autotuned(function=count_up, cache_results=cache_results, **declared)
    memory, total = torch.zeros(100, device=device), torch.full((1,), 5.0, device=device)
    first_total = 0 if "reset_to_zero" in declared else 5  # as after any first launch
    for launches, timed in enumerate((0, 3, 0), 1):
        with testing.record(timing=prefer(32)) as seen:
            # It is given one element, and reaches past it.
            kernel[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](
                memory[4:5], memory[4:], total, 64
            )
        assert len(seen.benchmarks) == timed
        assert memory.tolist() == [0] * 4 + [launches] * 64 + [0] * 32
        assert total.item() == first_total + 64 * launches
        assert not list(no_cubins.rglob("*.autotune.json"))
        inductor_dedup.finish_tuning()


def test_no_tensor_is_held_between_launches(device):
    kernel, x = autotuned(), ramp(100, device)
    step(kernel, x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None and still_provisional()


@triton.jit
def by_address(x, address, n, gain, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out = tl.load(address).to(tl.pointer_type(tl.float32))
    tl.store(out + at, tl.load(x + at, mask=at < n) * gain, mask=at < n)


@pytest.mark.parametrize("why", ["memory", "hook", "address", "no workers"])
def test_what_cannot_be_tuned_late_is_tuned_at_once(why, device, monkeypatch):
    x = ramp(100, device)
    out = given = torch.zeros_like(x)
    kernel = autotuned(**{"pre_hook": lambda *_, **__: None} if why == "hook" else {})
    if why == "memory":
        monkeypatch.setattr(copies, "MOST_BYTES", 799)
    elif why == "address":
        kernel = autotuned(function=by_address)
        given = torch.tensor([out.data_ptr()], device=device)
    elif why == "no workers":
        inductor_dedup.install(workers=0)
    with testing.record() as seen:
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, given, 100, 2.0)
    torch.testing.assert_close(out, 2 * x)
    assert len(seen.benchmarks) == 3 and not still_provisional()


@triton.jit
def in_two_passes(x, parts, total, is_second, BLOCK: tl.constexpr):
    """The second pass sums as many parts as the first would write with the same config."""
    if is_second:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 64 // BLOCK))))
    else:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + at)))


def one_pass(kernel, x, parts, is_second):
    total = x.new_zeros(())
    with testing.record(timing=prefer(32)):
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, parts, total, is_second)
    return total


def test_the_config_does_not_change_between_two_passes(device):
    kernel, x = autotuned(function=in_two_passes, key=[]), ramp(64, device)
    for block in (16, 32):
        one_pass(kernel, x, parts := x.new_zeros(4), False)
        wait_for_builds()
        assert one_pass(kernel, x, parts, True) == x.sum()
        assert kernel.best_config.kwargs["BLOCK"] == block


def test_the_config_does_not_change_before_the_backward_pass(device):
    kernel = autotuned(function=in_two_passes, key=[])

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            one_pass(kernel, x, parts := x.new_zeros(4), False)
            ctx.save_for_backward(x, parts)
            wait_for_builds()
            return x.clone()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * one_pass(kernel, *ctx.saved_tensors, True)

    x = ramp(64, device).requires_grad_()
    for block in (16, 32):
        loss = Layer.apply(Layer.apply(x)).sum()  # which lives on into the next step
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.sum().square().expand(64))
        assert kernel.best_config.kwargs["BLOCK"] == block


def test_nor_between_two_backward_passes_of_one_graph(device):
    kernel = autotuned(function=in_two_passes, key=[])

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(self, x):
            one_pass(kernel, x, parts := x.new_zeros(4), False)
            self.save_for_backward(x, parts)
            return x.sum()

        @staticmethod
        def backward(self, upstream):
            return one_pass(kernel, *self.saved_tensors, True).expand(64)

    x = ramp(64, device).requires_grad_()
    loss = Sum.apply(x)
    for _ in range(2):
        assert torch.autograd.grad(loss, x, retain_graph=True)[0][0] == x.sum()
        inductor_dedup.finish_tuning()
        Sum.apply(x.detach())


def test_a_function_without_a_ctx_is_tuned_at_once(device):
    kernel = autotuned()

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(x):
            assert step(kernel, x) == (3, 32)
            return 2 * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    Doubling.apply(ramp(100, device))


def test_a_config_that_the_first_launch_pruned_never_wins(device):
    def dividing(configs, arguments, **_):
        return [config for config in configs if arguments["n"] % config.kwargs["BLOCK"] == 0]

    kernel = autotuned(8, 16, 32, key=[], prune_configs_by={"early_config_prune": dividing})
    assert step(kernel, ramp(48, device)) == (0, 8)
    inductor_dedup.finish_tuning()
    assert [step(kernel, ramp(n, device)) for n in (64, 8, 7)] == [(0, 8)] * 3
    assert step(kernel, ramp(48, device), block=16) == (2, 16)


def test_heuristics_see_the_copies_as_the_tensors(device):
    seen = []

    def gain(arguments):
        seen.append((type(x := arguments["x"]), x.requires_grad, x.bits))
        return 2.0

    kernel = autotuned(function=triton.heuristics({"gain": gain})(copy_of_scale()))
    x = torch.nn.Parameter(ramp(100, device))
    x.bits = 4
    for _ in range(2):
        torch.testing.assert_close(launch_tuned_by_name(kernel, x), 2 * x)
        inductor_dedup.finish_tuning()
    assert set(seen) == {(torch.nn.Parameter, True, 4)} and not still_provisional()


def launch_tuned_by_name(kernel, x):
    out = torch.zeros_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x=x, out=out, n=len(x))
    return out


def test_running_out_of_memory_puts_the_tuning_off(device, monkeypatch):
    def short_of_memory(kernel, config):
        raise torch.OutOfMemoryError("no room for the benchmark's buffer")

    monkeypatch.setattr(provisional, "PATIENCE", 1)
    kernel, x = autotuned(), ramp(100, device)
    step(kernel, x)
    inductor_dedup.finish_tuning()
    with testing.record(timing=short_of_memory):
        torch.testing.assert_close(launch_tuned(kernel, x, 2.0), 2 * x)
    assert [step(kernel, x) for _ in range(2)] == [(0, 16), (3, 32)]


def test_binaries_follow_a_cache_that_moves(device, no_cubins, tmp_path, monkeypatch):
    kernel, x = autotuned(function=copy_of_scale()), ramp(100, device)
    step(kernel, x)
    inductor_dedup.finish_tuning()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "moved"))
    with testing.record() as seen:
        assert step(kernel, x) == (3, 32)
    assert [cubin.in_worker for cubin in seen.cubins] == [True, True]


def test_a_problem_that_never_comes_again(device, monkeypatch, no_cubins):
    """Other sizes need other binaries here, and those are built in the background too."""
    monkeypatch.setattr(provisional, "PATIENCE", 2)
    kernel = autotuned(function=copy_of_scale(), key=[])
    assert step(kernel, ramp(100, device)) == (0, 16)
    wait_for_builds()
    assert [step(kernel, ramp(128, device)) for _ in range(3)] == [(0, 16)] * 3
    wait_for_builds()
    with testing.record() as seen:
        assert step(kernel, ramp(128, device)) == (3, 32)
    assert [cubin.in_worker for cubin in seen.cubins] == [True, True]


def test_after_finish_tuning_any_problem_settles_it(device):
    kernel = autotuned(key=[])
    step(kernel, ramp(100, device))
    inductor_dedup.finish_tuning()
    assert step(kernel, ramp(128, device)) == (3, 32)


@pytest.mark.parametrize("how", ["said", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_capture_keeps_the_provisional_config_and_is_reported(how, device, monkeypatch):
    kernel, x = autotuned(), ramp(100, device)
    step(kernel, x)
    inductor_dedup.finish_tuning()
    graph = torch.cuda.CUDAGraph() if how == "real" else None
    with (
        testing.record() as seen,
        torch.cuda.graph(graph) if graph else monkeypatch.context() as it,
    ):
        if not graph:
            it.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        out = launch_tuned(kernel, x, 2.0)
    if graph:
        graph.replay()
    torch.testing.assert_close(out, 2 * x)
    assert not seen.benchmarks
    assert "captured with a provisional config of scale" in str(inductor_dedup.report())
    assert step(kernel, x) == (3, 32)


@pytest.mark.parametrize(
    "host", ["vllm.v1.worker.gpu_model_runner", "sglang.srt.cuda_graph_runner"]
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_hosts_warm_up_tunes_at_once(host, is_first, device, no_cubins):
    def capture_model(run):
        return run()

    in_host = types.FunctionType(capture_model.__code__, {"__name__": host})
    kernel, x = autotuned(function=copy_of_scale()), ramp(100, device)
    if not is_first:
        assert step(kernel, x) == (0, 16)
    assert in_host(lambda: step(kernel, x)) == (3, 32)


@pytest.mark.gpu
def test_inductors_warm_up_tunes_at_once(device):
    kernel = autotuned()
    op = torch.library.custom_op(
        "background::doubled",
        lambda x: launch_tuned(kernel, x, 2.0),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    op.register_fake(torch.empty_like)
    compiled, x = torch.compile(lambda x: op(x + 1), mode="reduce-overhead"), ramp(100, device)
    for timed in (3, 0, 0):
        with testing.record() as seen:
            torch.testing.assert_close(compiled(x), 2 * x + 2)
        assert len(seen.benchmarks) == timed and not still_provisional()


def test_after_a_graph_break(device):
    kernel, x = autotuned(), ramp(100, device)
    hidden = torch.compiler.disable(lambda x: launch_tuned(kernel, x, 2.0))
    compiled = torch.compile(lambda x: hidden(x + 1) + 1, backend="eager")
    for timed in (0, 3, 0):
        with testing.record() as seen:
            torch.testing.assert_close(compiled(x), 2 * x + 3)
        assert len(seen.benchmarks) == timed
        inductor_dedup.finish_tuning()


def test_two_threads_tune_once(device):
    kernel, x = autotuned(), ramp(100, device)
    step(kernel, x)
    inductor_dedup.finish_tuning()
    results = []
    other = threading.Thread(target=lambda: results.append(launch_tuned(kernel, x + 1, 2.0)))

    def timing(name, config):
        if other.ident is None:
            other.start()
            other.join(0.2)
        return prefer(32)(name, config)

    with testing.record(timing=timing) as seen:
        results.append(launch_tuned(kernel, x + 1, 2.0))
        other.join()
    torch.testing.assert_close(results, [2 * x + 2] * 2)
    assert len(seen.benchmarks) == 3
    assert [each.config["BLOCK"] for each in seen.launches] == [32, 32]


def test_a_killed_worker(device, no_cubins, monkeypatch):
    kernel, x = autotuned(function=copy_of_scale()), ramp(100, device)
    step(kernel, x)
    inductor_dedup.finish_tuning()
    for task in Path("/proc/self/task").iterdir():
        for pid in (task / "children").read_text().split():
            if b"worker_process import serve" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(int(pid), signal.SIGKILL)
    other = ramp(128, device)
    assert step(kernel, other) == (0, 16)
    inductor_dedup.finish_tuning()
    with pytest.warns(FallbackWarning, match="a build worker died"):
        assert step(kernel, other) == (3, 32)


def test_a_global_that_changes_before_the_build_spoils_no_binary(device, no_cubins, monkeypatch):
    made, x = module(STORED.format(step=1.0, factor=2.0)), ramp(100, device)
    kernel = triton.autotune(blocks(16, 32), key=[])(made.stored)
    with builds_held_up(monkeypatch):
        launch_tuned(kernel, x, 0.5)
        made.STEP = tl.constexpr(7.0)
    inductor_dedup.finish_tuning()
    made.STEP = tl.constexpr(1.0)
    with testing.record(timing=prefer(32)) as seen:
        torch.testing.assert_close(launch_tuned(kernel, x, 0.5), x + 1)
    assert seen.launches[-1].config["BLOCK"] == 32


def test_an_error_in_another_config_reaches_the_launch_that_tunes(device):
    kernel, x = autotuned(16, 33), ramp(100, device)
    assert step(kernel, x) == (0, 16)
    inductor_dedup.finish_tuning()
    with pytest.raises(triton.CompilationError, match="power of 2"):
        step(kernel, x)


def test_after_uninstall_the_config_stays(device):
    kernel, x = autotuned(), ramp(100, device)
    step(kernel, x)
    inductor_dedup.uninstall()
    assert step(kernel, x) == (0, 16) and type(kernel.cache) is dict


LEAVING = """
import json, os, sys, time
from inductor_dedup import testing
device = testing.enable()
import inductor_dedup
from cases import launch_tuned, ramp
from support import autotuned

inductor_dedup.install(strict=True, search="background", workers=1)
kernel, x = autotuned(*(2**power for power in range(4, 10))), ramp(100, device)
with testing.record() as seen:
    launch_tuned(kernel, x, 2.0)
    if "FORK" in os.environ and os.fork():
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    if "FINISH" in os.environ:
        for _ in range(2):
            inductor_dedup.finish_tuning()
            launch_tuned(kernel, x, 2.0)
print(json.dumps([len(seen.benchmarks), inductor_dedup.report().provisional]))
"""


def test_an_early_exit_waits_for_nothing_and_keeps_what_it_built(tmp_path, no_cubins):
    assert last_line(python(LEAVING, folder=tmp_path, fresh=True)) == [0, {"scale": 1}]
    kept = {path: path.stat().st_mtime_ns for path in no_cubins.rglob("*.cubin")}
    assert 1 <= len(kept) < 6
    assert last_line(python(LEAVING, folder=tmp_path, env={"FINISH": "1"})) == [6, {}]
    assert len(list(no_cubins.rglob("*.cubin"))) == 6
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_forked_child_finishes_the_tuning(tmp_path, no_cubins, device):
    if device == "cuda":
        pytest.skip("a forked child cannot use CUDA")
    done = python(LEAVING, folder=tmp_path, env={"FORK": "1", "FINISH": "1"})
    assert last_line(done) == [6, {}]


def test_the_report_recommends_it(device, no_cubins, monkeypatch):
    monkeypatch.setattr(advice, "WAITED_SECONDS", 0)
    monkeypatch.setattr(advice, "WAITED_SHARE", 0)
    for search, size, timed in (("full", 100, 3), ("background", 128, 0)):
        inductor_dedup.install(search=search)
        inductor_dedup.report(clear=True)
        assert step(autotuned(function=copy_of_scale()), ramp(size, device))[0] == timed
        assert ("search='background'" in str(inductor_dedup.report())) == (search == "full")
