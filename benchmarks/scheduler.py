"""Runs samples side by side, each in a process of its own on cores of its own."""

from __future__ import annotations

import argparse
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cores
from catalogue import SERVING, WORKLOADS
from launching import start_on, stop
from modes import MODES
from releases import ROOT, search_path

SAMPLE_SCRIPT = Path(__file__).with_name("sample.py")


class Sample(NamedTuple):
    workload: str
    mode: str
    round: int

    def folder(self, root: Path) -> Path:
        return root / f"{self.workload}-{self.mode}-{self.round}"

    def cache_owner(self) -> Sample:
        """The cold sample whose caches this one uses: itself, if it is cold."""
        return self._replace(mode=MODES[self.mode].caches_from or self.mode)

    def expected_seconds(self) -> float:
        mode = MODES[self.mode]
        shortened = mode.install is not None or mode.opaque or mode.regional
        return WORKLOADS[self.workload].seconds / (2 if shortened else 1)


class Outcome(NamedTuple):
    """A sample that fails in its later steps has both a result and a failure."""

    sample: Sample
    result: dict[str, Any] | None
    failure: str | None


def times_replay(sample: Sample, options: argparse.Namespace) -> bool:
    return options.replay and sample.mode.startswith("warm")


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


class Process:
    """A running sample. Its workers inherit its CPUs and its process group."""

    def __init__(
        self, sample: Sample, cpus: list[int], root: Path, options: argparse.Namespace
    ) -> None:
        self.sample = sample
        self.cpus = cpus
        self.limit = options.limit
        self.workers = 1 if sample.workload in SERVING else options.workers or len(cpus)
        self.folder = sample.folder(root)
        mode = MODES[sample.mode]
        self.folder.mkdir()
        request = {
            "workload": sample.workload,
            "layers": options.layers,
            "launch": options.launch,
            "audit": options.audit and mode.install is not None and not mode.caches_from,
            "alone": options.alone,
            "replay": times_replay(sample, options),
            **vars(mode),
        }
        (self.folder / "request.json").write_text(json.dumps(request))
        # Always at one path, because Triton's cache cannot be moved.
        cache = sample.cache_owner().folder(root) / "cache"
        if mode.caches_from:
            restore_cache(cache, records_only=mode.records_only)
        releases = search_path(WORKLOADS[sample.workload].releases, options.releases)
        self.popen = start_on(
            cpus,
            SAMPLE_SCRIPT,
            self.folder,
            path=[ROOT, *releases],
            cache=cache,
            workers=self.workers,
        )

    def is_due(self) -> bool:
        """Whether it has ended or passed its limit, which runs from when its own clock started."""
        if self.popen.poll() is not None:
            return True
        started = self.folder / "started"
        timed = self.limit is not None and started.exists()
        return timed and time.time() - started.stat().st_mtime > self.limit

    def end(self) -> Outcome:
        """Kills whatever is left of it, and collects what it measured."""
        status = stop(self.popen)
        log = (self.folder / "log").read_text(errors="replace")
        failure = f"{log[-3000:]}exit status {status}" if status else None
        common = {**self.sample._asdict(), "cpus": self.cpus, "workers": self.workers}
        if (file := self.folder / "result.json").exists():
            result = {**common, "over_limit": False, **json.loads(file.read_text())}
        else:
            result = None if failure else {**common, "over_limit": True, "seconds": self.limit}
        return Outcome(self.sample, result, failure)


def run_all(plan: dict[Sample, int], root: Path, options: argparse.Namespace) -> Iterator[Outcome]:
    """Yields each sample as it ends. `plan` has the number of CPUs for each.

    The longest start first, and shorter ones fill the cores that are left. Samples that share
    caches take turns, and those that time replay run last, one at a time.
    """
    machine = cores.physical_cores()
    waiting = sorted(plan, key=Sample.expected_seconds, reverse=True)
    running: list[Process] = []
    finished: dict[Sample, bool] = {}  # whether it left complete caches

    def may_start(sample: Sample) -> bool:
        owner = sample.cache_owner()
        active = [process.sample for process in running]
        if owner != sample and owner not in finished:
            return False
        if times_replay(sample, options):
            return not active and all(times_replay(other, options) for other in waiting)
        return len(active) < options.jobs and owner not in map(Sample.cache_owner, active)

    try:
        while waiting or running:
            for sample in filter(may_start, list(waiting)):
                busy = {cpu for process in running for cpu in process.cpus}
                if not finished.get(sample.cache_owner(), True):
                    waiting.remove(sample)
                    yield Outcome(sample, None, "the sample whose caches it needs did not finish")
                elif cpus := cores.choose(machine, plan[sample], busy):
                    waiting.remove(sample)
                    running.append(Process(sample, cpus, root, options))
            time.sleep(0.1)
            for process in [process for process in running if process.is_due()]:
                outcome = process.end()
                running.remove(process)
                finished[process.sample] = bool(outcome.result and not outcome.result["over_limit"])
                yield outcome
    finally:
        for process in running:
            process.end()
