"""A job with every kind of work in it. Prints what it built, tuned and compiled.

With a number, its graph adds that to its input, and its eager kernel gets that many more elements.
"""

import json
import os
import sys

import torch
from torch._dynamo.utils import counters
from torch._inductor.async_compile import AsyncCompile

import inductor_dedup
from inductor_dedup import testing

device = testing.enable()

import support  # noqa: E402  after the stand-in
from cases import STATIC, launch_tuned, ramp  # noqa: E402

inductor_dedup.uninstall()  # `run` has installed it beneath the stand-in, which gives other keys
inductor_dedup.install()
if os.environ.get("WAIT_FOR_WORKERS"):
    AsyncCompile.wait_pool_ready()
more = int(sys.argv[1]) if sys.argv[1:] else 0


def step(x):
    return launch_tuned(support.BY_SIZE, x + more, 3.0).sin()


x = ramp(100, device)
with testing.record() as seen:
    torch.testing.assert_close(torch.compile(step, **STATIC)(x), ((x + more) * 3).sin())
    longer = ramp(200 + more, device)
    torch.testing.assert_close(launch_tuned(support.autotuned(16, 32), longer, 2.0), 2 * longer)
work = {
    "compiled": counters["inductor"]["fxgraph_cache_miss"],
    "built": sorted(cubin.kernel for cubin in seen.cubins),
    "timed": len(seen.benchmarks),
}
print(json.dumps(work))
