"""One rank of a job, or one machine: compiles two kernels and reports what it built and chose.

Usage: rank.py FOLDER, with EAGER=1 for no `torch.compile`.
Each rank would pick another winner if it tuned alone.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import triton
from cases import STATIC, blocks, launch, launch_tuned, ramp, scale
from torch._inductor.async_compile import AsyncCompile

import inductor_dedup
from inductor_dedup import testing

BLOCKS = (8, 16, 32, 64)
TUNED = triton.autotune(blocks(*BLOCKS), key=["n"])(scale)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def meet(folder, name):
    """Waits for the other ranks by files, so that there is no process group to lean on."""
    (folder / f"{name}.{RANK}").touch()
    deadline = time.monotonic() + 300
    while len(list(folder.glob(f"{name}.*"))) < RANKS:
        assert time.monotonic() < deadline, f"a rank never reached {name}"
        time.sleep(0.01)


def main(folder):
    device = testing.enable()
    torch.cuda.set_device(RANK % torch.cuda.device_count() if device == "cuda" else RANK)
    inductor_dedup.install(strict=True)
    if torch._inductor.config.compile_threads > 1:
        AsyncCompile.wait_pool_ready()
    favourite = BLOCKS[int(os.environ.get("FAVOURITE", RANK))]

    def timing(kernel, config):
        meet(folder, "tuning")  # so none of them has a record to read
        return 1.0 if config["BLOCK"] == favourite else 2.0

    def model(x):
        if eager:
            return launch_tuned(TUNED, x, 6.0)
        return launch_tuned(TUNED, launch(scale, x, 3), 2.0)

    x, eager = ramp(100, device), "EAGER" in os.environ
    meet(folder, "start")
    with testing.record(timing=timing) as seen:
        torch.testing.assert_close((model if eager else torch.compile(model, **STATIC))(x), 6 * x)
        if inductor_dedup.report().provisional:
            inductor_dedup.finish_tuning()
            torch.testing.assert_close(model(x), 6 * x)
    result = {
        "device": None if eager else inductor_device(seen.modules[0]),
        "cubins": seen.built("scale"),
        "benchmarks": len(seen.benchmarks),
        "winner": seen.launches[-1].config["BLOCK"],
    }
    print(json.dumps(result))


def inductor_device(module):
    return int(module.partition("DeviceProperties(type='cuda', index=")[2].partition(",")[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
