"""Times whole jobs until their steps are steady, each in a new process on cores of its own.

Exits 1 if a sample with the plug-in fails, or if its losses are not the uncompiled job's, or if it
finds a stale trace.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import cores
from launching import start_on, stop
from releases import DEFAULT_FOLDER, FLA_0_6, LIGER_0_8, ROOT, TRANSFORMERS, search_path
from workloads.jobs import JOBS, train

from inductor_dedup.support.tables import table

LOSS_TOLERANCE = 0.01
USUAL = [f"{job}:uncompiled,stock,dedup,restart" for job in ("sft", "lora", "moe", "generate")]


@dataclass(frozen=True)
class Mode:
    install: dict[str, Any] | None = None  # arguments of install(); None is stock PyTorch
    compiled: bool = True
    cuda_graphs: bool = False
    is_earlier: bool = False  # the plug-in comes from --against
    caches_from: str | None = None  # starts with the caches that this mode left


MODES = {
    "uncompiled": Mode(compiled=False),
    "stock": Mode(),
    "dedup": Mode({}),
    "restart": Mode({}, caches_from="dedup"),
    "recording": Mode({"traces": "reuse"}),
    "reuse": Mode({"traces": "reuse"}, caches_from="recording"),
    "verify": Mode({"traces": "verify"}, caches_from="recording"),
    "uncompiled+restart": Mode(compiled=False, caches_from="uncompiled"),
    "stock+restart": Mode(caches_from="stock"),
    "background": Mode({"search": "background"}),
    "uncompiled+dedup": Mode({}, compiled=False),
    "uncompiled+background": Mode({"search": "background"}, compiled=False),
    "earlier": Mode({}, is_earlier=True),
    "dedup+graphs": Mode({}, cuda_graphs=True),
    "recording+graphs": Mode({"traces": "reuse"}, cuda_graphs=True),
    "reuse+graphs": Mode({"traces": "reuse"}, cuda_graphs=True, caches_from="recording+graphs"),
    "earlier+graphs": Mode({}, cuda_graphs=True, is_earlier=True),
}


class Sample(NamedTuple):
    job: str
    mode: str

    def cache_owner(self) -> Sample:
        return self._replace(mode=MODES[self.mode].caches_from or self.mode)

    def expected_seconds(self) -> float:
        mode = MODES[self.mode]
        is_slow = mode.compiled and (mode.install is None or mode.is_earlier)
        return JOBS[self.job].seconds / (1 if is_slow else 3)


class Process:
    """A running sample. Its workers inherit its CPUs and its process group."""

    def __init__(
        self, sample: Sample, cpus: list[int], root: Path, options: argparse.Namespace
    ) -> None:
        self.sample = sample
        self.cpus = cpus
        self.folder = root / "-".join(sample)
        self.folder.mkdir()
        mode = MODES[sample.mode]
        (self.folder / "request.json").write_text(json.dumps({"job": sample.job, **asdict(mode)}))
        cache = root / "-".join(sample.cache_owner()) / "cache"
        path = [options.against if mode.is_earlier else ROOT, *options.libraries]
        self.popen = start_on(
            cpus,
            Path(__file__).with_name("job_sample.py"),
            self.folder,
            path=path,
            cache=cache,
            workers=len(cpus),
        )

    def has_started(self) -> bool:
        """Whether it is past its first steps, and so needs no cores until its turn comes."""
        return "report" in self.result()

    def result(self) -> dict[str, Any]:
        file = self.folder / "result.json"
        return json.loads(file.read_text()) if file.exists() else {}

    def is_due(self, limit: float | None) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if limit and time.time() - (self.folder / "started").stat().st_mtime > limit:
                return True
        return self.popen.poll() is not None

    def end(self) -> dict[str, Any]:
        status = stop(self.popen)
        log = (self.folder / "log").read_text(errors="replace")
        ending = {"over_limit": status is None, "failure": log[-2000:] if status else None}
        return {**self.sample._asdict(), "cpus": self.cpus, **self.result(), **ending}


def run_all(samples: list[Sample], root: Path, options: argparse.Namespace) -> Iterator[dict]:
    """Yields each sample's result as it ends. The longest start first."""
    machine = cores.physical_cores()
    waiting = sorted(samples, key=Sample.expected_seconds, reverse=True)
    running: list[Process] = []
    try:
        while waiting or running:
            starting = [process for process in running if not process.has_started()]
            for sample in list(waiting):
                busy = {cpu for process in starting for cpu in process.cpus}
                owner = sample.cache_owner()
                unready = {*waiting, *(process.sample for process in starting)} - {sample}
                if owner not in unready and (cpus := cores.choose(machine, options.cores, busy)):
                    waiting.remove(sample)
                    running.append(Process(sample, cpus, root, options))
                    starting.append(running[-1])
            time.sleep(0.2)
            for process in [process for process in running if process.is_due(options.limit)]:
                running.remove(process)
                yield process.end()
    finally:
        for process in running:
            process.end()


def loss_error(result: dict[str, Any], results: list[dict[str, Any]]) -> float | None:
    """The largest difference from the uncompiled job's loss at the same step."""
    alike = (
        each for each in results if (each["job"], each["mode"]) == (result["job"], "uncompiled")
    )
    wanted = next(alike, {}).get("outputs")
    if JOBS[result["job"]].run is not train or not wanted or "outputs" not in result:
        return None
    errors = [abs(got - loss) for got, loss in zip(result["outputs"], wanted, strict=True)]
    return max(errors, key=lambda error: (error != error, error))  # NaN is the largest


def row(result: dict[str, Any], results: list[dict[str, Any]], limit: float | None) -> list[str]:
    def shown(value: float | None, digits: int) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    steps = result.get("first_steps") or [None]
    seconds = shown(result.get("seconds"), 1) or (
        f"over {limit:.0f}" if result["over_limit"] else ""
    )
    graphs = result.get("graphs") or [0]
    frames = result.get("report", {}).get("frames", ())
    return [
        result["job"],
        result["mode"],
        shown(steps[0], 1),
        "failed" if result["failure"] else seconds,
        shown(result.get("settled_seconds"), 1),
        shown(result.get("step_ms"), 1),
        shown(result.get("gpu_mib"), 0),
        str(graphs[-1]),
        str(graphs[-1] - graphs[:2][-1]),
        shown(loss_error(result, results), 4),
        str(sum(frame["compiles"] for frame in frames)) if frames else "",
        shown(result.get("built"), 0),
    ]


def render(results: list[dict[str, Any]], limit: float | None) -> str:
    header = ["job", "mode", "first step", "start, s", "tuned, s", "step, ms", "GPU MiB", "graphs"]
    header += ["after step 2", "loss error", "traces", "built"]
    ordered = sorted(results, key=lambda r: ([*JOBS].index(r["job"]), [*MODES].index(r["mode"])))
    return table(header, [row(result, results, limit) for result in ordered], range(2, 12))


def is_unfit(result: dict[str, Any], results: list[dict[str, Any]]) -> bool:
    """Stock's failures, and an earlier version's, are figures like any other."""
    mode = MODES[result["mode"]]
    is_judged = not mode.is_earlier and (mode.install is not None or not mode.compiled)
    is_right = (loss_error(result, results) or 0) <= LOSS_TOLERANCE
    is_stale = any(f.get("stale_because") for f in result.get("report", {}).get("frames", ()))
    return is_judged and (bool(result["failure"]) or not is_right or is_stale)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python dev.py jobs", description=__doc__)
    add = parser.add_argument
    names = f"jobs: {', '.join(JOBS)}; modes: {', '.join(MODES)}"
    add("items", nargs="*", default=USUAL, metavar="JOB:MODE,...", help=names)
    add("--cores", type=int, default=2, help="CPUs for each sample (default: 2)")
    add("--limit", type=float, metavar="SECONDS", help="stop a sample whose start passes this")
    add("--against", type=Path, metavar="FOLDER", help="a checkout, for the earlier modes")
    add("--releases", type=Path, default=DEFAULT_FOLDER, metavar="FOLDER")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    options.samples = []
    for job, _, modes in (item.partition(":") for item in options.items):
        for sample in (Sample(job, mode) for mode in modes.split(",")):
            if job not in JOBS or sample.mode not in MODES:
                parser.error(f"cannot run {job}:{sample.mode}; {names}")
            if MODES[sample.mode].is_earlier and not options.against:
                parser.error(f"{sample.mode} needs --against")
            options.samples += [sample.cache_owner(), sample]
    if not 1 <= options.cores <= len(os.sched_getaffinity(0)):
        parser.error(f"a sample can have from 1 to {len(os.sched_getaffinity(0))} cores here")
    options.against = options.against and options.against.resolve()
    return options


def main() -> int:
    options = parse_arguments()
    options.libraries = search_path((LIGER_0_8, FLA_0_6, TRANSFORMERS), options.releases.resolve())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the samples have their own sessions
    samples = list(dict.fromkeys(options.samples))
    results: list[dict[str, Any]] = []
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(run_all(samples, Path(root), options)) as outcomes,
    ):
        for result in outcomes:
            results.append(result)
            print(*row(result, results, options.limit), result["failure"] or "", file=sys.stderr)
            if options.json:  # after every sample, so that a run cut short is not lost
                options.json.write_text(json.dumps(results, indent=1))
    print(render(results, options.limit))
    return int(any(is_unfit(result, results) for result in results))


if __name__ == "__main__":
    sys.exit(main())
