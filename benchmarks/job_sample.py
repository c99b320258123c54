"""One sample of one job, in this process. `jobs.py` runs it.

It uses only what every version of the plug-in has, so that an earlier one can be timed too.
"""

from __future__ import annotations

import fcntl
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import IO, Any

import torch
from releases import imported_versions
from torch._dynamo.utils import counters
from workloads.jobs import JOBS, ON_A_GPU, ON_THE_STAND_IN, Setup

import inductor_dedup
from inductor_dedup import testing

WARM_ROUNDS = 2  # CUDA graphs are recorded in a shape's second step, and replayed from its third
TIMED_ROUNDS = 10


def _cubins() -> int:
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")))


class Clock:
    """Times each step. Those after the job's start wait until they have the GPU to themselves."""

    def __init__(
        self, folder: Path, gpu_lock: IO[str], first_steps: int, tuning_steps: int
    ) -> None:
        self.steps: list[float] = []
        self.result: dict[str, Any] = {"graphs": []}
        self._folder = folder
        self._gpu_lock = gpu_lock
        self._first_steps = first_steps
        self._tuning_steps = tuning_steps  # after them, if kernels are tuned in the background
        self._is_in_background = tuning_steps > 0
        self._waited = 0.0
        self._began: float | None = None
        self._cubins = _cubins()

    def __call__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if self._began is None:
            (self._folder / "started").touch()
        else:
            self.steps.append(time.perf_counter() - self._began)
        if 0 < len(self.steps) <= self._first_steps:
            self.result["graphs"].append(counters["stats"]["unique_graphs"])
            self.save(first_steps=list(self.steps))
        if len(self.steps) == self._first_steps:
            self.save(seconds=sum(self.steps))
            if self._is_in_background:  # the next round then tunes
                start = time.perf_counter()
                inductor_dedup.finish_tuning()
                self._waited = time.perf_counter() - start
        if len(self.steps) == self._first_steps + self._tuning_steps:
            report = inductor_dedup.report().to_dict()
            report["kernels"] = {k["name"]: [k["tunings"], k["seconds"]] for k in report["kernels"]}
            if self._is_in_background:
                self.save(settled_seconds=sum(self.steps) + self._waited)
            self.save(report=report, cache=counters["aot_autograd"], built=_cubins() - self._cubins)
            (self._folder / "started").unlink()
            torch.cuda.empty_cache()  # many samples may be waiting
            fcntl.flock(self._gpu_lock, fcntl.LOCK_EX)  # which first gives up the shared lock
        self._began = time.perf_counter()

    def save(self, **news: Any) -> None:
        self.result |= news
        (self._folder / "result.part").write_text(json.dumps(self.result))
        (self._folder / "result.part").replace(self._folder / "result.json")


def measure(request: dict[str, Any], folder: Path, gpu_lock: IO[str]) -> None:
    fcntl.flock(gpu_lock, fcntl.LOCK_SH)
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else testing.enable()
    size = ON_A_GPU if gpu else ON_THE_STAND_IN
    job = JOBS[request["job"]]
    if request["compiled"]:  # or stock would pay for this in its first step, and the plug-in before
        __import__("torch._inductor.compile_fx")
    if request["install"] is not None:
        inductor_dedup.install(strict=True, progress=False, **request["install"])

    lengths = [length // size.shorter for length in job.lengths]
    later = lengths[:4] if len(lengths) > 1 else lengths * 4  # a few steps alone are too noisy
    first = lengths * job.first_rounds
    rounds = WARM_ROUNDS + TIMED_ROUNDS if gpu else 0
    tuning = lengths if (request["install"] or {}).get("search") == "background" else []
    clock = Clock(folder, gpu_lock, len(first), len(tuning))
    clock.save(device=torch.cuda.get_device_name() if gpu else "stand-in", torch=torch.__version__)
    setup = Setup(
        device,
        size,
        first + tuning + later * rounds,
        request["compiled"],
        request["cuda_graphs"],
        clock,
    )
    outputs = job.run(job, setup)
    clock.save(outputs=outputs[: len(first)], versions=imported_versions())
    if gpu:
        timed = clock.steps[-TIMED_ROUNDS * len(later) :]
        by_length = (min(timed[index :: len(later)]) for index in range(len(later)))
        clock.save(
            step_ms=1000 * statistics.mean(by_length),
            gpu_mib=torch.cuda.max_memory_reserved() / 2**20,
            allocated_mib=torch.cuda.max_memory_allocated() / 2**20,
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with (folder.parent / "gpu.lock").open("w") as lock:
        measure(json.loads((folder / "request.json").read_text()), folder, lock)
    sys.stdout.flush()
    os._exit(0)  # tearing torch down takes seconds, in which the cores would idle
