"""The report says where the time went, what was avoided, and what to do next."""

import inspect
import itertools
import time
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, blocks, launch, launch_tuned, ramp, scale
from support import autotuned, copy_of_scale, restart, run_eagerly, run_sizes, run_stored

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.reporting import advice
from inductor_dedup.store import volumes
from inductor_dedup.support import machine


@pytest.mark.parametrize(
    ("eager", "part", "title"),
    [(True, "eager_tuning", "tuning eager kernels"), (False, "tuning", "tuning compiled kernels")],
)
def test_time_goes_to_the_part_and_the_kernel_that_took_it(
    eager, part, title, device, installed, monkeypatch
):
    """Each benchmark puts the clock on by an hour, so the test does not depend on speed."""
    clock, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    kernel = autotuned(function=copy_of_scale())

    def fn(x):
        return launch_tuned(kernel, x, 2.0)

    with testing.record(timing=lambda *_: hours.append(1) or 1.0):
        (fn if eager else torch.compile(fn, **STATIC))(ramp(100, device))
    report = inductor_dedup.report()
    assert {name: s // 3600 for name, s in report.cold_start.items() if s > 3600} == {
        part: len(hours)
    }
    compiled = {"dynamo", "aot_autograd", "inductor", "building", "tuning"}
    expected = {"eager_building", "eager_tuning"} if eager else compiled
    assert set(report.cold_start) == {"install", *expected}
    assert [k.seconds // 3600 for k in report.kernels] == [len(hours)]
    assert f"Largest cost: {title}, " in str(report).splitlines()[0]


def test_a_warm_step_adds_nothing(device, installed):
    kernel, x = autotuned(function=copy_of_scale()), ramp(100, device)
    compiled = torch.compile(lambda x: launch_tuned(kernel, x, 2.0), **STATIC)
    for _ in range(2):
        inductor_dedup.report(clear=True)
        torch.testing.assert_close(compiled(x), launch_tuned(kernel, x, 2.0))
    assert inductor_dedup.report().cold_start == {}


def test_work_avoided_is_counted(device, root):
    def fn(x):
        return launch(scale, launch(scale, launch(scale, x, 2.0), 2.0), 2.0)

    def analyses():
        restart()
        with testing.record() as seen, torch._inductor.config.patch(force_disable_caches=True):
            torch.compile(fn, **STATIC)(ramp(50, device))
        return seen.analyses

    done = analyses()
    avoided = inductor_dedup.report(clear=True).avoided
    run_stored(device)
    assert not inductor_dedup.report(clear=True).avoided.get("configs")
    run_stored(device, shift=1)
    assert inductor_dedup.report().avoided["configs"] == 2
    inductor_dedup.install(disable="analyse")
    assert avoided["analyses"] == analyses() - done > 0


def line_of(function, offset):
    return f"{__file__}:{inspect.unwrap(function).__code__.co_firstlineno + offset}"


@pytest.mark.parametrize("how", ["disable", "custom_op", "graph_break", "no_compile"])
def test_why_a_kernel_ran_outside_inductor(how, device, installed):
    kernel = copy_of_scale()

    def body(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        kernel[(1,)](x, out, 32, 2.0, BLOCK=32)
        return out

    hooked = triton.autotune(blocks(32, 64), key=[], post_hook=lambda *_, **__: None)(kernel)

    def untraceable(x):
        hooked[(1,)](x, out := torch.empty_like(x), 32, 2.0)
        return out

    if how == "custom_op":
        inner = torch.library.custom_op("cold_start::scale", body, mutates_args=())
        inner.register_fake(torch.empty_like)
    else:
        inner = {"disable": torch.compiler.disable(body), "graph_break": untraceable}.get(how, body)
    x = ramp(32, device)
    model = inner if how == "no_compile" else torch.compile(lambda x: inner(x + 1), backend="eager")
    with testing.record(execute=False):  # or Dynamo would trace the stand-in's interpreter
        model(x)
    expected = {
        "disable": f"torch.compiler.disable hides body at {line_of(body, 0)} ",
        "custom_op": f"inside the custom op body at {line_of(body, 0)};",
        "graph_break": f"graph_breaks says why (launched at {line_of(untraceable, 1)})",
    }
    (row,) = [row for row in inductor_dedup.report().kernels if row.eager]
    if how == "no_compile":
        assert row.eager_because is None
    else:
        assert expected[how] in row.eager_because
        assert row.eager_because in str(inductor_dedup.report())


@triton.jit
def opaque(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    bits = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [at], tl.int32, False, 1)
    tl.store(out + at, tl.load(x + at) + bits)


def test_a_failed_analysis(device, installed):
    with testing.record(execute=False) as seen:  # the stand-in cannot run its assembly
        torch.compile(lambda x: launch(opaque, launch(scale, x, 2.0)), **STATIC)(ramp(32, device))
    assert [each.kernel for each in seen.launches] == ["scale", "opaque"]  # 2.9 would drop it
    given = inductor_dedup.report().advice
    assert set(given) - {"cache"} == {"analysis opaque"}
    assert "copy every input" in str(inductor_dedup.report())


@pytest.mark.parametrize("eager", [True, False])
def test_tuning_again_and_again_for_one_argument(eager, device, installed):
    kernel = autotuned(16, 32)
    for sizes, expected in (([40, 50, 60], None), ([70], "scale was tuned for 4 values of n.")):
        if eager:
            for n in sizes:
                run_eagerly(kernel, ramp(n, device))
        else:
            run_sizes(device, *sizes, kernel=kernel)
        given = inductor_dedup.report().advice.get("retuning scale")
        assert (given and given[: len(expected)]) == expected


@pytest.mark.parametrize(
    ("cores", "workers", "advised"), [(4, "auto", True), (1, "auto", False), (4, 0, False)]
)
def test_one_compile_thread(cores, workers, advised, device, no_cubins, monkeypatch):
    monkeypatch.setattr(advice, "SERIAL_SECONDS", 0)
    monkeypatch.setattr(machine, "cores_for_this_rank", lambda: cores)
    inductor_dedup.install(strict=True, workers=workers)
    run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    assert ("INDUCTOR_DEDUP_WORKERS=4" in str(inductor_dedup.report())) == advised


def test_a_cache_that_ends_with_the_container(device, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    monkeypatch.setattr(volumes, "MOUNTS", tmp_path / "mounts")
    volumes.MOUNTS.write_text(
        f"overlay / overlay rw 0 0\n/dev/sdb {tmp_path}/a\\040volume ext4 rw 0 0\n"
        f"shm {tmp_path}/memory tmpfs rw 0 0\n"
    )
    sizes = itertools.count(100)
    for folder, advised in (("a volume", False), ("memory", True), ("layer", True)):
        inductor_dedup.install(strict=True, cache_dir=(root := Path(tmp_path, folder, "cache")))
        run_eagerly(autotuned(), ramp(next(sizes), device))
        text = str(inductor_dedup.report(clear=True))
        assert (f"The cache in {root} will not outlive this container" in text) == advised
