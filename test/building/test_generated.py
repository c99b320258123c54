"""The configs of a kernel that Inductor generated are shared out among its workers."""

import pytest
import torch
from cases import STATIC, ramp
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.compile_worker.subproc_pool import SubprocPool

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.building import generated


@pytest.fixture
def jobs(monkeypatch):
    """The name of each job that the pool gets. It must come before `installed`."""
    found, submit = [], SubprocPool.submit

    def submitting(pool, job, *args, **kwargs):
        found.append(job.__name__)
        return submit(pool, job, *args, **kwargs)

    monkeypatch.setattr(SubprocPool, "submit", submitting)
    return found


def binaries_of_a_tiled_kernel(device, width):
    """Each test has a width of its own, because a worker remembers the kernels that it loaded."""
    x = ramp(256 * width, device).view(256, width)
    y = ramp(256 * width, device).view(width, 256)
    with testing.record() as seen:
        got = torch.compile(lambda x, y: x + y.t(), **STATIC)(x, y)
    torch.testing.assert_close(got, x + y.t())
    assert all(cubin.in_worker for cubin in seen.cubins)
    return len(seen.cubins)


def test_each_config_is_one_job_and_is_built_once(device, jobs, installed, workers, no_cubins):
    built = binaries_of_a_tiled_kernel(device, 130)
    assert built == len(list(no_cubins.glob("*/*.cubin"))) > 2
    assert jobs == ["build_or_count", *["build_one"] * built, "_worker_compile_triton"]


def test_without_the_stage_it_is_one_job(device, workers, jobs):
    inductor_dedup.install(strict=True, disable="compile")
    assert binaries_of_a_tiled_kernel(device, 131) > 2
    assert jobs == ["_worker_compile_triton"]


def test_a_kernel_with_few_configs_is_one_job(device, jobs, installed, workers):
    x = ramp(5000, device)
    torch.testing.assert_close(torch.compile(torch.sin, **STATIC)(x), x.sin())
    assert jobs == ["build_or_count"]


def test_a_busy_pool_gets_whole_kernels(device, jobs, installed, workers, monkeypatch):
    monkeypatch.setattr(generated, "_KERNELS_PER_WORKER", 0)
    assert binaries_of_a_tiled_kernel(device, 132) > 2
    assert jobs == ["_worker_compile_triton"]


def test_workers_that_cannot_import_the_package(device, jobs, installed, workers, monkeypatch):
    def unknown_to_workers(*args):
        raise AssertionError

    unknown_to_workers.__module__ = generated.__name__
    unknown_to_workers.__qualname__ = "unknown_to_workers"
    monkeypatch.setattr(generated, "unknown_to_workers", unknown_to_workers, raising=False)
    monkeypatch.setattr(generated, "build_or_count", unknown_to_workers)
    assert binaries_of_a_tiled_kernel(device, 133) > 2
    assert jobs == ["unknown_to_workers", "_worker_compile_triton"]


def test_a_compile_error_is_shown_as_stock_shows_it(device, workers, jobs, monkeypatch):
    monkeypatch.setattr(TritonOverrides, "add", staticmethod(lambda a, b: "tl.arange(0, 3)"))

    def error():
        torch.compiler.reset()
        with pytest.raises(Exception, match="power of 2") as caught:
            binaries_of_a_tiled_kernel(device, 134)
        return caught.type, str(caught.value).splitlines()[0]

    stock = error()
    inductor_dedup.install(strict=True)
    assert error() == stock
    assert "build_one" in jobs
