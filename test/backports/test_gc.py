"""Full garbage collections wait for a compile with launches, and for nothing else."""

import gc
import os
import threading

import pytest
import torch
from cases import STATIC, ramp
from support import FLAG, TORCH, by_kernel

import inductor_dedup
from inductor_dedup.backports.full_collections import _deferral

pytestmark = pytest.mark.skipif(TORCH >= (2, 15), reason="stock defers them too")
USUAL, DEFERRED = (800, 11, 12), (800, 11, 1000)


@pytest.fixture(autouse=True)
def usual_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(*USUAL)
    yield
    gc.set_threshold(*before)


def compile_and(action, fn, device, **options):
    """Runs `action` in the middle of Inductor's work on `fn`."""
    options["post_grad_custom_pre_pass"] = lambda graph: action()
    x = ramp(100, device)
    torch.testing.assert_close(torch.compile(fn, options=options, **STATIC)(x), 2 * x)


@pytest.mark.parametrize(
    ("disable", "flag", "fn", "during"),
    [
        ((), True, by_kernel, DEFERRED),
        ("gc", True, by_kernel, USUAL),
        ((), False, by_kernel, USUAL),
        ((), True, lambda x: x * 2, USUAL),
    ],
)
def test_where_they_wait(disable, flag, fn, during, device):
    seen = []
    inductor_dedup.install(strict=True, disable=disable)
    with torch._inductor.config.patch({FLAG: flag}):
        compile_and(lambda: seen.append(gc.get_threshold()), fn, device)
    assert (seen, gc.get_threshold()) == ([during], USUAL)


def test_a_failed_compile_puts_the_thresholds_back(device, installed):
    with pytest.raises(Exception, match="ZeroDivisionError"):
        compile_and(lambda: 1 / 0, by_kernel, device)
    assert gc.get_threshold() == USUAL


def test_the_programs_own_thresholds_are_kept(device, installed):
    compile_and(lambda: gc.set_threshold(1000, 20, 5000), by_kernel, device)
    assert gc.get_threshold() == (1000, 20, 5000)
    seen = []
    compile_and(lambda: seen.append(gc.get_threshold()), lambda x: by_kernel(x + 0), device)
    assert seen == [(1000, 20, 5000)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_another_threads_compile_outlasts_ours_and_stays_out_of_a_child(device, installed):
    started, ended = threading.Event(), threading.Event()

    def other_compile():
        with _deferral.held():
            started.set()
            ended.wait(60)

    other = threading.Thread(target=other_compile)
    try:
        compile_and(lambda: (other.start(), started.wait(60)), by_kernel, device)
        assert gc.get_threshold() == DEFERRED
        if (child := os.fork()) == 0:
            os._exit(gc.get_threshold() != USUAL)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        ended.set()
    other.join()
    assert gc.get_threshold() == USUAL
