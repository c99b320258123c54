"""One sample: a first compile of one workload in this process. `cold_compile.py` runs it."""

from __future__ import annotations

import argparse
import fcntl
import json
import math
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import meters
import torch
import triton
import triton.language as tl
from eager_triton import EagerTriton, build_in_threads
from releases import imported_versions
from torch._dynamo.utils import counters
from workloads.models import MODELS, some_gradients
from workloads.serving import BACKENDS

import inductor_dedup
from inductor_dedup import testing


class Subject(NamedTuple):
    """A workload that is built, and not yet compiled."""

    model: Any
    inputs: list[torch.Tensor]
    compile: Callable[[], Any]  # gives what to call in the model's place
    step: Callable[[Any, torch.Tensor], list[torch.Tensor]]  # gives the tensors to compare


@triton.jit
def _copy(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at))


def edit(x: torch.Tensor) -> torch.Tensor:
    """A new first step that leaves the numbers alone. Its kernel renumbers all the others."""
    out = torch.empty_like(x)
    _copy[(len(x),)](x, out, x.shape[1])
    return out


def settings_for(request: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `torch.compile`. The only mode that a workload has is for CUDA graphs."""
    return {k: v for k, v in usual.items() if k != "mode" or request["cudagraphs"]}


def compiled(model: torch.nn.Sequential, serving: str | None, request: dict[str, Any]) -> Any:
    way = {"backend": BACKENDS[serving]} if serving else {"mode": "reduce-overhead"}
    settings = settings_for(request, {**way, "fullgraph": True, "dynamic": False})
    regional = request["regional"]
    edited = request["edited"]
    if not regional:
        # Not model.compile(): Dynamo skips nn.Sequential's frame and would go layer by layer.
        return torch.compile(lambda x: model(edit(x) if edited else x), **settings)
    for layer in model:
        layer.compile(**settings)
    return model


def synthetic(request: dict[str, Any], device: str, dtype: torch.dtype) -> Subject:
    from workloads.synthetic import (
        WORKLOADS,  # kernel libraries look for a GPU as they are imported
    )

    workload = WORKLOADS[request["workload"]]
    model, inputs = workload.build(device, dtype, request["opaque"], request["layers"])
    if device != "cuda":
        inputs = [x[: 16 * (i + 1)] for i, x in enumerate(inputs[-2:])]  # the interpreter is slow
    torch._dynamo.config.recompile_limit = 1024
    if workload.serving:
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)

    def compile() -> Any:
        return compiled(model, workload.serving, request)

    def step(run: Any, x: torch.Tensor) -> list[torch.Tensor]:
        with torch.no_grad():
            return [run(x)]

    return Subject(model, inputs, compile, step)


def unmodified(request: dict[str, Any], device: str, dtype: torch.dtype) -> Subject:
    workload = MODELS[request["workload"]]
    model, ids = workload.build(device, dtype, request["layers"])

    def compile() -> Any:
        settings = settings_for(request, workload.settings)
        if not request["regional"]:
            return torch.compile(model, **settings)
        for layer in model.base_model.layers:
            layer.compile(**settings)
        return model

    def step(run: Any, ids: torch.Tensor) -> list[torch.Tensor]:
        if model.training:
            model.zero_grad()
        output = workload.step(run, ids)
        return ([] if output is None else [output]) + some_gradients(model)

    return Subject(model, [ids], compile, step)


def corner(tensor: torch.Tensor) -> torch.Tensor:
    """As much of an output as is compared. Copying it waits for the GPU."""
    return tensor.flatten(end_dim=-2)[-256:, :1024].to("cpu", torch.float32, copy=True)


def zero_new_buffers() -> None:
    """With launches skipped, a count that Liger reads back with .item() would be stale memory."""
    guards = torch._C._dynamo.guards
    empty = guards._empty_strided_cuda
    guards._empty_strided_cuda = lambda *layout: empty(*layout).zero_()


def build_ahead() -> dict[str, Any]:
    """Runs `inductor-dedup warm` in a new process, on the kernel libraries that this one uses."""
    libraries = ("fla.ops", "fla.modules", "liger_kernel.ops", "workloads.synthetic")
    modules = [name for name in libraries if name in sys.modules]
    code = "from inductor_dedup import cli, testing; testing.enable(); cli.main()"
    start = time.perf_counter()
    command = [sys.executable, "-c", code, "warm", "--json", *modules]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent)
    return {**json.loads(printed[printed.index(b"{") :]), "seconds": time.perf_counter() - start}


def settle(step: Callable[[], list[torch.Tensor]], start: float) -> dict[str, float]:
    """Keeps stepping while any kernel is provisional. Each step is compared with the first here."""
    if not inductor_dedup.report().provisional:
        return {}
    first = [corner(output) for output in step()]
    drift = 0.0
    while inductor_dedup.report().provisional:
        for output, wanted in zip(map(corner, step()), first, strict=True):
            error = float(((output - wanted).norm() / wanted.norm()).nan_to_num(math.inf))
            drift = max(drift, error)
    return {"settled_seconds": time.perf_counter() - start, "drift": drift}


def measure(request: dict[str, Any], folder: Path, gpu_lock: IO[str]) -> Iterator[dict[str, Any]]:
    """Yields the result of the first step, then again with what later steps add to it."""
    if request["alone"]:
        fcntl.flock(gpu_lock, fcntl.LOCK_SH)
    device = testing.enable()
    gpu = device == "cuda"
    build = unmodified if request["workload"] in MODELS else synthetic
    subject = build(request, device, torch.bfloat16 if gpu else torch.float16)
    ahead = build_ahead() if request["ahead"] else None
    if request["threads"]:
        build_in_threads(request["threads"])
    if not request["launch"]:
        zero_new_buffers()

    def step(x: torch.Tensor) -> list[torch.Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return subject.step(run, x)

    with testing.record(launches=False, execute=request["launch"]) as seen:
        cpu_before = meters.cpu_seconds()
        start = time.perf_counter()
        (folder / "started").touch()
        if request["install"] is not None:
            inductor_dedup.install(strict=True, **request["install"])
        eager = EagerTriton(keep_tunings=request["audit"])
        run = subject.model if request["eager"] else subject.compile()
        outputs = [corner(output) for x in subject.inputs for output in step(x)]
        seconds = time.perf_counter() - start
        cpu_seconds = meters.cpu_seconds() - cpu_before
        cold_start = inductor_dedup.report().cold_start
        settled = settle(lambda: step(subject.inputs[-1]), start)
    torch.save(outputs, folder / "outputs.pt")
    result = {
        "device": torch.cuda.get_device_name() if gpu else "stand-in",
        "torch": torch.__version__,
        "versions": imported_versions(),
        "cpus": sorted(os.sched_getaffinity(0)),
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "phases": meters.phases(seconds, eager.seconds),
        "cold_start": cold_start,
        "layers": {**inductor_dedup.report().layers, **inductor_dedup.report().layers_kept_apart},
        "ahead": ahead,
        "graphs": counters["stats"]["unique_graphs"],
        "definitions": sum(seen.definitions),
        "analyses": seen.analyses,
        "cubins": sum(not cubin.kernel.startswith("triton_") for cubin in seen.cubins),
        "benchmarked": sum(not launch.eager for launch in seen.benchmarks),
        "eager_builds": eager.builds,
        "eager_benchmarked": sum(launch.eager for launch in seen.benchmarks),
        "workers_busy": eager.worker_seconds
        / len(os.sched_getaffinity(0))
        / (settled.get("settled_seconds") or eager.tuning_seconds or 1),
        **settled,
        "workers_mib": eager.workers_mib,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "cudagraph_skips": counters["inductor"]["cudagraph_skips"],
    }
    yield result
    fcntl.flock(gpu_lock, fcntl.LOCK_EX)  # which first gives up a shared lock
    if gpu:
        result |= meters.steady_state(lambda: step(subject.inputs[-1]))
    if not request["alone"]:
        fcntl.flock(gpu_lock, fcntl.LOCK_UN)
    if request["audit"]:
        inductor_dedup.uninstall()
        full = (request["install"] or {}).get("search") != "quick"
        result["tunings"] = list(eager.audit(time_every_config=full))
        yield result
    if not gpu:
        return
    if request["replay"]:
        import replay

        result["known_kernel"] = {
            "expected": replay.KNOWN_MICROSECONDS,
            **replay.measure_known_kernel(),
        }
        result["replay"] = {len(x): replay.measure(lambda x=x: step(x)) for x in subject.inputs}
    yield {**result, "cudagraph_skips": counters["inductor"]["cudagraph_skips"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds request.json; receives the results")
    folder = parser.parse_args().folder
    with (folder.parent / "gpu.lock").open("w") as lock:
        for result in measure(json.loads((folder / "request.json").read_text()), folder, lock):
            (folder / "result.part").write_text(json.dumps(result))  # --limit may strike now
            (folder / "result.part").replace(folder / "result.json")
