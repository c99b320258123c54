import json
import os

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # tests of the pool ask for more

import pytest
import torch
from torch._inductor import async_compile
from torch._inductor.utils import clear_caches
from triton.runtime.autotuner import Autotuner

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.cli import main

pytest.register_assert_rewrite("overwrites", "processes", "stacks", "support")
pytest_plugins = ["selection"]
DEVICE = testing.enable()
TRITONS_RUN = Autotuner.run


def pytest_configure():
    from processes import collect_garbage_seldom  # once its assertions are set to be rewritten

    collect_garbage_seldom()


def pytest_report_header():
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the stand-in GPU"
    return f"torch {torch.__version__} on {where}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a real GPU")


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(scope="session")
def shared_triton_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, shared_triton_cache):
    """Each test starts uninstalled, with Inductor's caches empty. Only cubins are shared."""
    for name in [name for name in os.environ if name.startswith("INDUCTOR_DEDUP")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shared_triton_cache))
    monkeypatch.setattr(Autotuner, "run", TRITONS_RUN)  # importing fla puts a lock around it
    torch.compiler.reset()
    clear_caches()
    yield
    inductor_dedup.uninstall()
    inductor_dedup.report(clear=True)


@pytest.fixture
def no_cubins(tmp_path, monkeypatch):
    """An empty Triton cache, for tests that count cubins."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return tmp_path / "triton"


@pytest.fixture
def installed():
    inductor_dedup.install(strict=True)


@pytest.fixture
def root(tmp_path):
    inductor_dedup.install(strict=True, cache_dir=tmp_path / "tree")
    return tmp_path / "tree"


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives what it printed."""

    def call(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return call


@pytest.fixture(scope="module")
def started_pool():
    with torch._inductor.config.patch(compile_threads=2):
        async_compile.AsyncCompile.wait_pool_ready()
    yield
    async_compile.shutdown_compile_workers()


@pytest.fixture
def workers(started_pool, no_cubins):
    with torch._inductor.config.patch(compile_threads=2):
        yield
