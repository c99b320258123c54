"""Times cold compiles with stock PyTorch, with inductor_dedup, and with no user kernels (floor).

Each sample is a fresh process with empty caches, on cores of its own. Exits 1 if a sample fails
or if its output disagrees with stock's.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import torch
from catalogue import GROUPS, SERVING, UNMODIFIED, WORKLOADS
from cores import physical_cores
from modes import MODES
from releases import DEFAULT_FOLDER, search_path
from scheduler import Sample, run_all, times_replay
from summary import progress, render, summarise

# Another tuning winner may round a 16-bit sum differently, and the layers amplify that.
TOLERANCE = 0.05
DEFAULT_MODES = ("stock", "dedup", "floor")
ITEM = re.compile(r"(?P<name>[^:@]+)(:(?P<modes>[^@]+))?(@(?P<cores>\d+))?")


def refusal(workload: str, mode: str) -> str | None:
    """Why that workload cannot be run in that mode, if it cannot."""
    if workload not in WORKLOADS or mode not in MODES:
        return "see --help for the names"
    if workload in SERVING and (MODES[mode].regional or MODES[mode].eager):
        return "vLLM compiles a model whole"
    if workload in UNMODIFIED and (MODES[mode].opaque or MODES[mode].edited):
        return "that mode modifies the model"
    return None


def requested(options: argparse.Namespace) -> Iterator[tuple[str, str, int]]:
    """Each workload and mode on the command line, with its number of CPUs."""
    for text in options.workloads:
        if not (item := ITEM.fullmatch(text)):
            sys.exit(f"cannot read {text!r}; the form is WORKLOAD[:MODE,...][@CORES]")
        modes = item["modes"].split(",") if item["modes"] else options.modes
        for workload in GROUPS.get(item["name"], [item["name"]]):
            usual = [m for m in DEFAULT_MODES if not (workload in UNMODIFIED and MODES[m].opaque)]
            for mode in modes or usual:
                if reason := refusal(workload, mode):
                    sys.exit(f"cannot run {workload}:{mode}; {reason}")
                yield workload, mode, int(item["cores"] or options.cores)


def plan(options: argparse.Namespace) -> dict[Sample, int]:
    """Every sample, those whose caches it needs included, with its number of CPUs."""
    samples: dict[Sample, int] = {}
    for index in range(options.repeat):
        for workload, mode, count in requested(options):
            sample = Sample(workload, mode, index)
            samples.setdefault(sample.cache_owner(), count)
            samples[sample] = count
    return samples


def relative_error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest error of any output, relative to that output's norm."""
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(got, expected, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def compare(results: list[dict[str, Any]], root: Path) -> None:
    """Gives one workload's results their errors against a sample of it without the plug-in.

    That is an eager sample for an eager one, where there is a choice: fusion changes rounding.
    """

    def outputs(result: dict[str, Any]) -> list[torch.Tensor]:
        sample = Sample(*(result[name] for name in Sample._fields))
        return torch.load(sample.folder(root) / "outputs.pt")

    real = [r for r in results if not MODES[r["mode"]].opaque and not r["over_limit"]]
    stock = [r for r in real if MODES[r["mode"]].install is None]
    for result in real if stock else ():
        alike = (r for r in stock if MODES[r["mode"]].eager == MODES[result["mode"]].eager)
        result["error"] = relative_error(outputs(result), outputs(next(alike, stock[0])))


def faults(result: dict[str, Any]) -> Iterator[str]:
    """What makes a finished sample's figures unfit to quote."""
    if (result["error"] or 0) > TOLERANCE:
        yield "disagrees with stock"
    if result.get("drift", 0) > TOLERANCE:
        yield "changed its outputs while it was being tuned"
    if result["workload"] in SERVING and result["graphs"] != 1:
        yield "was traced more than once"
    if result["cudagraph_skips"]:
        yield "ran without CUDA graphs"


def make_parser(gpu: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        default=["standard" if gpu else "factory"],
        metavar="WORKLOAD[:MODE,...][@CORES]",
        help=f"from {', '.join(WORKLOADS)}; or 'standard', the first six; or 'models', the "
        "unmodified ones but gla-train (default: standard; without a GPU, factory)",
    )
    add(
        "--modes",
        type=lambda text: text.split(","),
        help=f"comma-separated, from {', '.join(MODES)} (default: stock,dedup,floor; unmodified "
        "models have no floor)",
    )
    add("--repeat", type=int, default=1, help="samples of each (default: 1)")
    add(
        "--cores",
        type=int,
        help="CPUs for each sample (default: an equal share for each job, at most 8; without a "
        "GPU, 1)",
    )
    add(
        "--jobs",
        type=int,
        help="the most samples at a time, if there are cores for them (default: 1, or as many as "
        "fit where --cores or @CORES is given)",
    )
    add("--workers", type=int, help="Inductor's compile workers (default: the sample's CPUs)")
    add("--limit", type=float, metavar="SECONDS", help="stop a sample whose clock passes this")
    add("--layers", type=int, default=None if gpu else 2, help="instead of each workload's own")
    add("--audit", action="store_true", help="then check eager winners by Triton's full timing")
    add("--alone", action="store_true", help="later steps and audits wait until no sample compiles")
    add("--replay", action="store_true", help="the warm modes also time replay, on a GPU")
    add(
        "--launch",
        action="store_true",
        default=gpu,
        help="without a GPU, interpret the launches and compare outputs, which spoils the times",
    )
    add(
        "--releases",
        type=lambda text: Path(text).resolve(),
        default=DEFAULT_FOLDER,
        metavar="FOLDER",
        help="holds the library releases that the environment lacks; missing ones are installed "
        "there (default: .venv/releases)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    machine = physical_cores()
    parser = make_parser(gpu)
    options = parser.parse_args(arguments)
    for name in ("repeat", "cores", "jobs", "workers", "limit", "layers"):
        if getattr(options, name) is not None and not getattr(options, name) > 0:
            parser.error(f"--{name} must be more than 0")
    packed = options.cores or any("@" in item for item in options.workloads)
    share = machine[: max(len(machine) // (options.jobs or 1), 1)]
    options.cores = options.cores or min(sum(map(len, share)), 8 if gpu else 1)
    options.jobs = min(options.jobs or (len(machine) if packed else 1), len(machine))
    options.clock = "seconds" if gpu else "cpu_seconds"

    samples = plan(options)
    cpus = sum(map(len, machine))
    if not all(1 <= count <= cpus for count in samples.values()):
        parser.error(f"a sample can have from 1 to {cpus} cores here")
    replayed = {sample.workload for sample in samples if times_replay(sample, options)}
    if unfit := replayed & {*SERVING, *UNMODIFIED}:
        parser.error(f"--replay is not for the vllm workloads or unmodified models: {min(unfit)}")
    if options.replay and not replayed:
        parser.error("--replay needs a warm mode, such as decoder:warm,warm+dedup")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main() -> int:
    options = parse_arguments()
    samples = plan(options)
    results = []
    problems = []
    summary = None
    for workload in {sample.workload for sample in samples}:
        search_path(WORKLOADS[workload].releases, options.releases)  # install before any timing
    torch.set_num_threads(1)  # comparing outputs must not take the samples' cores
    # The samples are in sessions of their own, so these signals do not reach them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    settings = {name: getattr(options, name) for name in ("jobs", "cores", "limit", "launch")}
    settings["workers"] = options.workers or options.cores
    print(f"Taking {len(samples)} samples", file=sys.stderr)
    try:
        with (
            tempfile.TemporaryDirectory() as root,
            contextlib.closing(run_all(samples, Path(root), options)) as outcomes,
        ):
            for count, (sample, result, failure) in enumerate(outcomes, 1):
                label = f"{sample.workload} {sample.mode}"
                state = progress(result) if result else "no result"
                print(f"[{count}/{len(samples)}] {label}: {state}", file=sys.stderr)
                if failure:
                    print(failure, file=sys.stderr)
                    problems.append(f"{label} failed")
                if not result:
                    continue
                results.append({**result, "error": None})
                results.sort(
                    key=lambda r: ([*WORKLOADS].index(r["workload"]), [*MODES].index(r["mode"]))
                )
                if options.launch:
                    compare([r for r in results if r["workload"] == sample.workload], Path(root))
                summary = {**settings, **summarise(results, options.clock)}
                if options.json:  # after every sample, so that a run cut short is not lost
                    options.json.write_text(json.dumps(summary, indent=1))
    except KeyboardInterrupt:
        problems.append("Interrupted")
    for result in results:
        if not result["over_limit"]:
            problems += [f"{result['workload']} {result['mode']} {f}" for f in faults(result)]
    if summary:
        print(render(summary), flush=True)
    print(*problems, sep="\n", end="\n" * bool(problems), file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
