"""Times what the `saved` stage adds to a call of a graph and to an eager launch, on a GPU.

Run it with no argument, and with `saved`, which switches that stage off.
"""

from __future__ import annotations

import argparse
import time
import timeit
from collections.abc import Callable

import torch
import triton
import triton.language as tl

import inductor_dedup

CALLS, LOOPS = 3000, 7
SMALL, LARGE, HUGE = 1 << 10, 1 << 18, 1 << 28  # float32 elements: 4 KiB, 1 MiB and 1 GiB


@triton.jit
def add_three(a, b, c, total):
    at = tl.arange(0, 8)
    tl.store(total + at, tl.load(a + at) + tl.load(b + at) + tl.load(c + at))


def microseconds(call: Callable[[], object]) -> str:
    """The host's time for one call, in the best of the loops."""
    loops = timeit.repeat(call, torch.cuda.synchronize, number=CALLS, repeat=LOOPS)
    return f"{min(loops) / CALLS * 1e6:.1f} us"


def forward_of(size: int) -> Callable[[], torch.Tensor]:
    """A new graph that saves `state`, which eager mode would not."""
    torch.compiler.reset()
    x, state = torch.rand(size, device="cuda", requires_grad=True), torch.rand(size, device="cuda")
    graph = torch.compile(lambda x, state: (state.sin() * x).sum(), fullgraph=True)
    return lambda: graph(x, state)


def step_milliseconds(forward: Callable[[], torch.Tensor]) -> str:
    torch.cuda.synchronize()
    start = time.perf_counter()
    forward().backward()
    torch.cuda.synchronize()
    return f"{(time.perf_counter() - start) * 1e3:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disable", nargs="?", default="")
    inductor_dedup.install(strict=True, disable=parser.parse_args().disable)
    tensors = [torch.ones(8, device="cuda") for _ in range(4)]
    for name, size in (("small", SMALL), ("large", LARGE)):
        forward = forward_of(size)
        for _ in range(5):  # past the steps with a checksum
            forward().backward()
        print(f"forward call, {name} tensor:", microseconds(forward))
        waiting = forward()
        launch = microseconds(lambda: add_three[(1,)](*tensors))
        print(f"eager launch before the backward pass, {name} tensor:", launch)
        waiting.backward()
    forward = forward_of(HUGE)
    forward().backward()
    print("steps 2 to 7 with 1 GiB, ms:", *(step_milliseconds(forward) for _ in range(6)))


if __name__ == "__main__":
    main()
