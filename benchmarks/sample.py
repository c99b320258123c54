"""One sample: a first compile of one workload in this process. `cold_compile.py` runs it."""

from __future__ import annotations

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from serving import BACKENDS
from torch._dynamo.utils import compilation_time_metrics, counters

import inductor_dedup
from inductor_dedup import testing


def phases(total: float) -> dict[str, float]:
    """Splits the time by torch's own timers, which nest, into parts that add up to it."""

    def spent(name: str) -> float:
        return sum(compilation_time_metrics.get(name, ()))

    backend, inductor = spent("OutputGraph.call_user_compiler"), spent("compile_fx_inner")
    loading = spent("PyCodeCache.load_by_key_path")
    parts = {
        "dynamo": spent("_compile.compile_inner") - backend,
        "aot_autograd": backend - max(inductor, loading),
        "inductor": max(inductor - loading, 0),
        "binaries": loading,
        "tuning": spent("CachingAutotuner.benchmark_all_configs"),
    }
    return {**parts, "other": total - sum(parts.values())}


@triton.jit
def _copy(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at))


def edit(x: torch.Tensor) -> torch.Tensor:
    """A new first step that leaves the numbers alone. Its kernel renumbers all the others."""
    out = torch.empty_like(x)
    _copy[(len(x),)](x, out, x.shape[1])
    return out


def compiled(
    model: torch.nn.Sequential, serving: str | None, *, regional: bool, edited: bool
) -> Any:
    settings = {"mode": "reduce-overhead", "fullgraph": True, "dynamic": False}
    if serving:
        settings = {"backend": BACKENDS[serving], "fullgraph": True, "dynamic": False}
    if not regional:
        # Not model.compile(): Dynamo skips nn.Sequential's frame and would go layer by layer.
        return torch.compile(lambda x: model(edit(x) if edited else x), **settings)
    for layer in model:
        layer.compile(**settings)
    return model


def measure(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    device = testing.enable()
    from workloads import WORKLOADS  # kernel libraries look for a GPU as they are imported

    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    workload = WORKLOADS[request["workload"]]
    model, inputs = workload.build(device, dtype, request["opaque"], request["layers"])
    if device != "cuda":
        inputs = [x[: 16 * (i + 1)] for i, x in enumerate(inputs[-2:])]  # the interpreter is slow
    torch._dynamo.config.recompile_limit = 1024
    if workload.serving:
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)

    def step(x: torch.Tensor) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            return run(x)

    with testing.record(launches=False) as seen:
        start = time.perf_counter()
        if request["install"] is not None:
            inductor_dedup.install(strict=True, **request["install"])
        run = compiled(
            model, workload.serving, regional=request["regional"], edited=request["edited"]
        )
        outputs = [step(x)[-256:].float().cpu() for x in inputs]
        seconds = time.perf_counter() - start
    result = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "stand-in",
        "torch": torch.__version__,
        "seconds": seconds,
        "phases": phases(seconds),
        "graphs": counters["stats"]["unique_graphs"],
        "definitions": sum(seen.definitions),
        "analyses": seen.analyses,
        "cubins": sum(not cubin.kernel.startswith("triton_") for cubin in seen.cubins),
        "benchmarked": len(seen.benchmarks),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    if device == "cuda" and request["replay"]:
        import replay

        result["known_kernel"] = {
            "expected": replay.KNOWN_MICROSECONDS,
            **replay.measure_known_kernel(),
        }
        result["replay"] = {len(x): replay.measure(lambda x=x: step(x)) for x in inputs}
    result["cudagraph_skips"] = counters["inductor"]["cudagraph_skips"]
    torch.save(outputs, folder / "outputs.pt")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds request.json; receives the results")
    folder = parser.parse_args().folder
    result = measure(json.loads((folder / "request.json").read_text()), folder)
    (folder / "result.json").write_text(json.dumps(result))
