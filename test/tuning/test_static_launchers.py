"""Inductor's static launchers, which unload losers, and `precompile`, which ships them."""

import dataclasses
import itertools
import os
import time

import pytest
import torch
import triton
from cases import STATIC, ramp
from support import BY_SIZE, TORCH, prefer, restart, start_cold

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.store.records import Store
from inductor_dedup.store.tree import Tree

pytestmark = pytest.mark.skipif(TORCH < (2, 13), reason="stock keeps its losers loaded")


class Driver:
    """Stands in for CUDA's loading and launching of cubins. It runs nothing."""

    def __init__(self):
        self.loaded, self.handles = set(), itertools.count(1)

    def _load_kernel(self, path, name, shared, device):
        self.loaded.add(handle := next(self.handles))
        return handle, handle, 32, 0

    def _unload_kernel(self, module):
        self.loaded.remove(module)

    def _launch_kernel(self, function, *rest):
        assert function in self.loaded


@pytest.fixture(autouse=True)
def static_launchers(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch._C, "_StaticCudaLauncher", Driver(), raising=False)
    wanted = {"use_static_triton_launcher": True, "static_launch_user_defined_triton_kernels": True}
    with torch._inductor.config.patch({**wanted, "use_fast_triton_launcher": False}):
        yield


def doubled(x):
    out = torch.empty_like(x)
    BY_SIZE[(8,)](x, out, 100, 2.0)
    return out


def launched(call, device, timing):
    with testing.record(timing=timing) as seen:
        call(ramp(100, device))
    return len(seen.benchmarks), seen.launches[-1].config["BLOCK"]


def test_adopting_another_ranks_winner_loads_it_again(root, device):
    store = Store(Tree(root), pytest.fail)
    launched(torch.compile(doubled, **STATIC), device, prefer(64))
    ((path, theirs),) = store.all()
    os.unlink(path)
    start_cold()

    def overtaken(kernel, config):
        store.offer(dataclasses.replace(theirs, created=time.time()), lambda first: False)
        return prefer(32)(kernel, config)

    assert launched(torch.compile(doubled, **STATIC), device, overtaken) == (3, 64)


@pytest.fixture
def tritons_knobs():
    """Loading an artifact turns Triton's cache of winners on for the rest of the process."""
    with triton.knobs.autotuning.scope(), triton.knobs.cache.scope():
        yield


@pytest.mark.usefixtures("tritons_knobs")
@pytest.mark.skipif(TORCH < (2, 16), reason="no precompile")
@pytest.mark.parametrize("server", ["has another winner on record", "has no plug-in"])
def test_a_precompiled_artifact_is_served_as_it_was_captured(server, root, device, tmp_path):
    from torch.compiler import precompile

    tracer = precompile.DynamoTracer(require_no_risky_drops=False)  # the guard on the kernel
    files = {"artifact_path": tmp_path / "model.py", "cache_path": tmp_path / "model.cache"}
    launched(torch.compile(doubled, **STATIC), device, prefer(32))
    restart()
    with precompile.capture(doubled, tracer=tracer, **files) as captured:
        assert launched(captured, device, prefer(64)) == (0, 32)
    (record,) = root.glob("tunings/*/*.json")
    record.write_text(record.read_text().replace('"BLOCK": 32', '"BLOCK": 16'))
    if server == "has no plug-in":
        inductor_dedup.uninstall()
    start_cold()
    with precompile.no_compilation():
        assert launched(precompile.load(*files.values()), device, prefer(64)) == (0, 32)
