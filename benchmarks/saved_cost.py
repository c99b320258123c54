"""Times a training step, with stock and with the plug-in, where the `saved` stage takes copies.

Each sample is a process on two cores of its own. It is timed with the GPU to itself.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import cores

from inductor_dedup.support.tables import table

STEPS, LOOPS = 10, 15
Step = Callable[[], None]


def tiny(device: str) -> Step:
    """A graph that does almost nothing, so that the host's time shows."""
    import torch

    x = torch.rand(1024, device=device, requires_grad=True)
    graph = torch.compile(lambda x: (2 * x).sin().sum())
    return lambda: graph(x).backward()


def _llama(device: str) -> tuple[Any, Any]:
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, use_cache=False)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(1000, (4, 2048))


def blocks(device: str) -> Step:
    """Each layer is compiled by itself, so its input is copied."""
    model, tokens = _llama(device)
    for layer in model.model.layers:
        layer.compile()
    return lambda: model.model(tokens).last_hidden_state.mean().backward()


def logits(device: str) -> Step:
    """One graph returns the logits beside the loss. The program keeps them to the step's end."""
    model, tokens = _llama(device)
    model.compile()

    def step() -> None:
        output = model(tokens, labels=tokens)
        output.loss.backward()

    return step


def norms(device: str) -> Step:
    """Group norms before SiLU, as in a diffusion model, under CUDA graphs. Each bias is copied."""
    import torch
    from torch import nn

    layers = (
        (nn.Conv2d(128, 128, 3, padding=1), nn.GroupNorm(32, 128), nn.SiLU()) for _ in "x" * 8
    )
    model = nn.Sequential(*(each for layer in layers for each in layer)).to(device, torch.bfloat16)
    images = torch.rand(32, 128, 32, 32, device=device, dtype=torch.bfloat16)
    model.compile(mode="reduce-overhead")

    def step() -> None:
        model.zero_grad()
        model(images).mean().backward()

    return step


CASES = {case.__name__: case for case in (tiny, blocks, logits, norms)}


def measure(case: str, is_ours: bool, cpus: list[int], together: Any, alone: Any) -> list[float]:
    """A step's milliseconds in the best loop, and the most GPU memory that it takes in MiB."""
    os.sched_setaffinity(0, cpus)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        import torch
        import torch._inductor.config

        import inductor_dedup

        # Tuning on a shared GPU would give the two samples of a case different kernels.
        torch._inductor.config.triton.autotune_pointwise = False
        torch._inductor.config.force_shape_pad = True
        try:
            if is_ours:
                inductor_dedup.install(strict=True, progress=False)
            step = CASES[case]("cuda")
            for _ in range(5):
                step()
            torch.cuda.synchronize()
        except Exception:
            together.abort()
            raise
        together.wait()

        torch.cuda.reset_peak_memory_stats()
        seconds = math.inf
        for _ in range(LOOPS):  # in turns, so that the GPU's clock is alike for all
            with alone:
                start = time.perf_counter()
                for _ in range(STEPS):
                    step()
                torch.cuda.synchronize()
                seconds = min(seconds, time.perf_counter() - start)
            together.wait()
        return [seconds / STEPS * 1e3, torch.cuda.max_memory_allocated() / 2**20]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    machine, busy, samples = cores.physical_cores(), set(), []
    for sample in ((case, is_ours) for case in cases for is_ours in (False, True)):
        if not (cpus := cores.choose(machine, 2, busy)):
            parser.error("each case needs four cores: name fewer cases")
        busy.update(cpus)
        samples.append((*sample, cpus))
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(samples), spawn) as pool:
        turns = manager.Barrier(len(samples)), manager.Lock()
        results = [pool.submit(measure, *sample, *turns) for sample in samples]
        rows = []
        for case, stock, ours in zip(cases, results[::2], results[1::2], strict=True):
            (stock_ms, stock_mib), (ms, mib) = stock.result(), ours.result()
            times = f"{stock_ms:.3f}", f"{ms:.3f}", f"{ms / stock_ms:.3f}"
            rows.append([case, *times, f"{stock_mib:.0f}", f"{mib:.0f}"])
    print(table(["case", "stock, ms", "dedup, ms", "ratio", "stock, MiB", "dedup, MiB"], rows))


if __name__ == "__main__":
    main()
