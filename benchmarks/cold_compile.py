"""Times cold compiles with stock PyTorch, with inductor_dedup, and with no user kernels (floor).

Each sample is a fresh process with empty caches. Exits 1 if a sample fails or if its output
disagrees with stock's.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # measure this checkout

import torch  # noqa: E402
from modes import MODES  # noqa: E402
from summary import STANDARD, render, summarise  # noqa: E402

SERVING = ("vllm-graph", "vllm-split")
WORKLOADS = (*STANDARD, *SERVING, "spread", "plain")
# Another tuning winner may round a 16-bit sum differently, and the layers amplify that.
TOLERANCE = 0.05


class Sample(NamedTuple):
    workload: str
    mode: str
    round: int

    def folder(self, root: Path) -> Path:
        return root / f"{self.workload}-{self.mode}-{self.round}"

    def cache_owner(self) -> Sample:
        """The cold sample whose caches this one uses: itself, if it is cold."""
        return self._replace(mode=MODES[self.mode].caches_from or self.mode)


def sample_of(result: dict[str, Any]) -> Sample:
    return Sample(*(result[name] for name in Sample._fields))


def times_replay(sample: Sample, options: argparse.Namespace) -> bool:
    return options.replay and sample.mode.startswith("warm")


def relative_error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest error of any output, relative to that output's norm."""
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(got, expected, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def restore_cache(cache: Path, *, records_only: bool) -> None:
    """Puts `cache` back as its cold sample left it, or only the tuning results in it."""
    original = cache.with_name("original")
    if original.exists():
        shutil.rmtree(cache)
    else:
        cache.rename(original)

    def unwanted(folder: str, names: list[str]) -> list[str]:
        if not records_only or "inductor_dedup" in Path(folder).relative_to(original).parts:
            return []
        files = (name for name in names if Path(folder, name).is_file())
        return [name for name in files if not name.endswith(".best_config")]

    shutil.copytree(original, cache, ignore=unwanted)


def take(sample: Sample, root: Path, options: argparse.Namespace, after: Future | None) -> dict:
    """Runs one sample in a process of its own."""
    if after:
        after.result()
    mode, folder = MODES[sample.mode], sample.folder(root)
    folder.mkdir()
    request = {
        "workload": sample.workload,
        "layers": options.layers,
        "replay": times_replay(sample, options),
        **vars(mode),
    }
    (folder / "request.json").write_text(json.dumps(request))
    # Always at one path, because Triton's cache cannot be moved.
    cache = sample.cache_owner().folder(root) / "cache"
    if mode.caches_from:
        restore_cache(cache, records_only=mode.records_only)
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_DEDUP")},
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")]),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": str(1 if sample.workload in SERVING else options.workers),
    }
    command = [sys.executable, str(HERE / "sample.py"), str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return {**sample._asdict(), **json.loads((folder / "result.json").read_text())}


def plan(options: argparse.Namespace) -> list[Sample]:
    """Every sample, each after the one whose caches it needs."""
    samples: dict[Sample, None] = {}
    for index in range(options.repeat):
        for item in options.workloads:
            workload, _, own_modes = item.partition(":")
            for mode in own_modes.split(",") if own_modes else options.modes:
                if workload not in WORKLOADS or mode not in MODES:
                    sys.exit(f"cannot run {workload}:{mode}; see --help for the names")
                if workload in SERVING and MODES[mode].regional:
                    sys.exit(f"cannot run {workload}:{mode}; vLLM compiles a model whole")
                for needed in filter(None, [MODES[mode].caches_from, mode]):
                    samples[Sample(workload, needed, index)] = None
    return list(samples)


def compare(results: list[dict[str, Any]], root: Path) -> None:
    """Gives each result its error against a sample of the same workload without the plug-in."""

    def outputs(result: dict[str, Any]) -> list[torch.Tensor]:
        return torch.load(sample_of(result).folder(root) / "outputs.pt")

    real = [result for result in results if not MODES[result["mode"]].opaque]
    stock = {r["workload"]: r for r in reversed(real) if MODES[r["mode"]].install is None}
    for result in results:
        reference = stock.get(result["workload"]) if result in real else None
        result["error"] = relative_error(outputs(result), outputs(reference)) if reference else None


def parse_arguments() -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=STANDARD if gpu else ["factory"],
        metavar="WORKLOAD[:MODE,...]",
        help=f"from {', '.join(WORKLOADS)} (default: the first six; without a GPU, factory)",
    )
    parser.add_argument(
        "--modes",
        type=lambda text: text.split(","),
        default=["stock", "dedup", "floor"],
        help=f"comma-separated, from {', '.join(MODES)} (default: stock,dedup,floor)",
    )
    parser.add_argument("--repeat", type=int, default=1, help="samples of each (default: 1)")
    parser.add_argument("--jobs", type=int, default=1, help="samples at a time (default: 1)")
    parser.add_argument(
        "--workers", type=int, default=8 if gpu else 1, help="Inductor's compile workers"
    )
    parser.add_argument(
        "--layers", type=int, default=None if gpu else 2, help="instead of each workload's own"
    )
    parser.add_argument(
        "--replay", action="store_true", help="the warm modes also time replay, on a GPU"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if any(s.workload in SERVING and times_replay(s, options) for s in plan(options)):
        parser.error("--replay needs CUDA graphs, which the vllm workloads do not capture")
    if options.replay and not any(times_replay(sample, options) for sample in plan(options)):
        parser.error("--replay needs a warm mode, such as decoder:warm,warm+dedup")
    for name in ("repeat", "jobs", "workers", "layers"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def run_all(options: argparse.Namespace, root: Path) -> Iterator[tuple[Sample, Future]]:
    """Yields each sample as it ends. Those that time replay run last, one at a time."""
    samples = plan(options)
    alone = [sample for sample in samples if times_replay(sample, options)]
    last_user: dict[Sample, Future] = {}  # of each cold sample's caches
    for batch, jobs in (([s for s in samples if s not in alone], options.jobs), (alone, 1)):
        pool, futures = ThreadPoolExecutor(jobs), {}
        try:
            for sample in batch:
                owner = sample.cache_owner()
                last_user[owner] = pool.submit(take, sample, root, options, last_user.get(owner))
                futures[last_user[owner]] = sample
            yield from ((futures[future], future) for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)


def main() -> int:
    options = parse_arguments()
    samples, results, problems, summary = plan(options), [], [], None
    print(f"Taking {len(samples)} samples", file=sys.stderr)
    with tempfile.TemporaryDirectory() as root:
        for count, (sample, future) in enumerate(run_all(options, Path(root)), 1):
            label, error = f"{sample.workload} {sample.mode}", future.exception()
            state = "FAILED" if error else f"{future.result()['seconds']:.1f} s"
            print(f"[{count}/{len(samples)}] {label}: {state}", file=sys.stderr)
            if error:
                problems.append(f"{label} failed:\n{error}")
                continue
            results.append(future.result())
            results.sort(key=lambda r: (WORKLOADS.index(r["workload"]), [*MODES].index(r["mode"])))
            compare(results, Path(root))
            summary = {"jobs": options.jobs, "workers": options.workers, **summarise(results)}
            if options.json:  # after every sample, so that a run cut short is not lost
                options.json.write_text(json.dumps(summary, indent=1))
    for result in results:
        if (result["error"] or 0) > TOLERANCE:
            problems.append(f"{result['workload']} {result['mode']} disagrees with stock")
        if result["workload"] in SERVING and result["graphs"] != 1:
            problems.append(f"{result['workload']} {result['mode']} was traced more than once")
        if result["cudagraph_skips"]:
            problems.append(f"{result['workload']} {result['mode']} ran without CUDA graphs")
    if summary:
        print(render(summary))
    print(*problems, sep="\n", end="\n" * bool(problems), file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
