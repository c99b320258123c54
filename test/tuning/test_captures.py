"""During a CUDA graph capture, a launch that stock would not tune is not tuned, copied or reset."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC
from support import autotuned, prefer, record_files, restart, tuned_and_winner

import inductor_dedup
from inductor_dedup import testing


@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, mask=at < n, other=0.0)))


def new_step():
    """Adds 64 elements to a total, with an autotuner that has no winner in memory."""
    kernel = autotuned(function=add_up, reset_to_zero=["total"], cache_results=True)

    def step(x, total):
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, total, 64)

    return step


@pytest.fixture(params=["said", pytest.param("real", marks=pytest.mark.gpu)])
def capture(request, monkeypatch):
    """Makes a `with` block whose work has been done once when it ends, from a CUDA graph or not."""

    @contextlib.contextmanager
    def real():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield
        graph.replay()

    @contextlib.contextmanager
    def said():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    return real if request.param == "real" else said


@pytest.mark.parametrize("records", ["use", "refresh", "skip"])
def test_an_eager_launch_with_tritons_stored_winner(records, capture, root, device):
    x = torch.ones(64, device=device)
    with testing.record(timing=prefer(32)):
        new_step()(x, torch.zeros(1, device=device))
    inductor_dedup.install(records=records)
    restart()
    total = torch.full((1,), 5.0, device=device)
    with testing.record(timing=prefer(64)) as seen, capture():
        new_step()(x, total)
    assert (total.item(), *tuned_and_winner(seen)) == (69, 0, 32)


def test_an_eager_tuning_that_stock_runs_is_stocks_own(capture, root, device):
    def do_bench(fn, quantiles):  # which needs nothing that a capture forbids
        return [1.0] * 3

    hooked = []
    kernel = autotuned(function=add_up, do_bench=do_bench)
    for config in kernel.configs:
        config.pre_hook = lambda arguments: hooked.append(arguments["BLOCK"])
    x = torch.ones(64, device=device)
    total = torch.zeros(1, device=device)
    add_up[(4,)](x, torch.zeros(1, device=device), 64, BLOCK=16)  # starts Triton's driver
    with capture():
        kernel[(4,)](x, total, 64)
    assert (total.item(), hooked, record_files(root)) == (64, [16], [])


@pytest.mark.parametrize("disable", [(), "tune"], ids=str)
def test_a_compiled_launch_that_only_we_would_tune(disable, capture, device):
    """Stock has one text for both shapes, so it launches the second with the first's winner."""

    def compiled(shape):
        """Compiles without launching, as a server does before it captures."""
        graphs = []

        def backend(graph, inputs):
            graphs.append(torch._inductor.compile(graph, inputs))
            return lambda *inputs: ()

        x = torch.ones(shape, device=device)
        torch.compile(new_step(), backend=backend, **STATIC)(x, total)
        return lambda: graphs[0](x, total)

    inductor_dedup.install(strict=True, disable=disable)
    total = torch.zeros(1, device=device)
    with testing.record(timing=prefer(32)) as first:
        compiled((4, 16))()
    second_shape = compiled((8, 8))
    with testing.record(timing=prefer(64)) as second, capture():
        second_shape()
    assert (tuned_and_winner(first), tuned_and_winner(second)) == ((3, 32), (0, 32))
    assert total.item() == 128
