"""The `garbage` stage: few collections during a cold start's work, and the program's own after."""

import gc
import os
import threading

import pytest
import torch
import triton
import triton.language as tl

import inductor_dedup

PYTHONS = (700, 10, 10)


@pytest.fixture(autouse=True)
def pythons_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(*PYTHONS)
    yield
    gc.set_threshold(*before)


@triton.jit
def fill(out):
    tl.store(out, 1.0)


def collections_for_many_objects():
    def so_far():
        return sum(generation["collections"] for generation in gc.get_stats())

    gc.collect(0)
    before = so_far()
    kept = [[] for _ in range(20_000)]
    return so_far() - before if kept else None


def during_a_compile(action):
    def backend(gm, inputs):
        results.append(action())
        return gm

    results = []
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
    return results[0]


@pytest.mark.parametrize("off", [None, "the stage", "the flag"])
def test_a_compile_collects_seldom(off):
    inductor_dedup.install(strict=True, disable="garbage" if off == "the stage" else ())
    with torch._inductor.config.patch(dedup_user_triton_kernels=off != "the flag"):
        assert bool(during_a_compile(collections_for_many_objects)) == bool(off)
    assert gc.get_threshold() == PYTHONS


def test_so_does_an_eager_build(device, installed, monkeypatch):
    seen = []

    def listener(**event):
        seen.append(collections_for_many_objects())

    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    fill.warmup(torch.zeros(1, device=device), grid=(1,))
    assert (seen, gc.get_threshold()) == ([0], PYTHONS)


@pytest.mark.parametrize("young", [0, 10**6])
def test_a_program_that_collects_even_less_keeps_its_threshold(young, installed):
    gc.set_threshold(young)
    assert during_a_compile(gc.get_threshold)[0] == gc.get_threshold()[0] == young


def test_a_failed_compile_puts_the_threshold_back(installed):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        during_a_compile(lambda: 1 / 0)
    assert gc.get_threshold() == PYTHONS


def test_a_threshold_that_is_set_during_an_eager_build_stays(device, installed, monkeypatch):
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **_: gc.set_threshold(900))
    fill.warmup(torch.zeros(1, device=device), grid=(1,), num_warps=2)
    assert gc.get_threshold() == (900, *PYTHONS[1:])


def test_the_last_thread_to_finish_puts_it_back(device, installed, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def listener(**event):
        began.set()
        may_end.wait(60)

    def end_the_build():
        may_end.set()
        building.join()
        return collections_for_many_objects()

    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    options = {"out": torch.zeros(1, device=device), "grid": (1,), "num_warps": 8}
    building = threading.Thread(target=fill.warmup, kwargs=options)
    building.start()
    assert began.wait(60)
    if (child := os.fork()) == 0:  # which has no thread that could finish
        os._exit(gc.get_threshold() != PYTHONS)
    assert os.waitpid(child, 0)[1] == 0
    assert (during_a_compile(end_the_build), gc.get_threshold()) == (0, PYTHONS)
