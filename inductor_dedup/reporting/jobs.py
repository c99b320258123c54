"""The reports of a job's processes: each keeps its own in a folder, and ``run`` merges them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

from ..store.files import write_atomically
from .frames import FrameReport, Frames
from .layout import COUNTS
from .reports import Report

FOLDER_VARIABLE = "INDUCTOR_DEDUP_RUN_FOLDER"  # set by `run`, for the processes beneath it

_SUMMED = ("seconds", "cold_start", "avoided", "layers", "layers_kept_apart", "provisional")
Data = dict[str, Any]
_ranks: dict[int, int] = {}  # by pid


@functools.cache
def _file_name(pid: int) -> str:
    return f"{pid}-{uuid.uuid4().hex}.json"  # a pid may be used again, or on another machine


def _rank() -> int | None:
    """The rank as last seen, because a program may destroy its process group before it ends."""
    from ..support import machine

    if (rank := machine.rank()) is not None:
        _ranks[os.getpid()] = rank
    return _ranks.get(os.getpid())


def save(report: Report) -> None:
    """Replace this process's report, so that a crash later loses only what came after."""
    folder = Path(os.environ.get(FOLDER_VARIABLE, os.devnull))
    data = {"rank": _rank(), "pid": os.getpid(), **report.to_dict()}
    with contextlib.suppress(OSError):
        if folder.is_dir():  # or `run` has ended
            write_atomically(folder / _file_name(os.getpid()), json.dumps(data))


def _summed(reports: list[Data], field: str) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for report in reports:
        total.update(report[field])
    return dict(total)


def _merged_kernel(copies: list[Data]) -> Data:
    binaries = sorted((b for kernel in copies for b in kernel["binaries"]), key=lambda b: b["won"])
    apart: dict[str, list[str]] = {}
    for name, values in (item for kernel in copies for item in kernel["kept_apart_by"].items()):
        apart[name] = list(dict.fromkeys([*apart.get(name, ()), *values]))
    return {
        **{name: next(filter(None, (k[name] for k in copies)), v) for name, v in copies[0].items()},
        **{name: sum(kernel[name] for kernel in copies) for name in (*COUNTS, "seconds")},
        "kept_apart_by": apart,
        "binaries": list({binary["hash"]: binary for binary in binaries}.values()),
    }


def _merged_frames(reports: list[Data]) -> list[Data]:
    frames = Frames()
    for frame in (frame for each in reports for frame in each["frames"]):
        frames.add(FrameReport(**frame))
    return [vars(frame) for frame in frames.read(clear=False)]


def merged(folder: Path, empty: Report) -> Data:
    """One report with every count summed, and those that compiled anything under ``processes``."""
    saved = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    saved.sort(key=lambda each: (each["rank"] is None, each["rank"], each["pid"]))
    busy = [each for each in saved if set(each["cold_start"]) - {"install"}]
    result = empty.to_dict()
    kernels = dict[Any, list[Data]]()
    for kernel in (kernel for each in busy for kernel in each["kernels"]):
        kernels.setdefault((kernel["fingerprint"], kernel["eager"]), []).append(kernel)
    for field, value in result.items():
        if field in _SUMMED:
            result[field] = _summed(busy, field)
        elif field.startswith("graphs_"):
            result[field] = sum(each[field] for each in busy)
        elif isinstance(value, dict):  # the first rank has the last word
            result[field] = {k: v for each in [*saved, *busy[::-1]] for k, v in each[field].items()}
    result["frames"] = _merged_frames(busy[::-1])
    return {**result, "kernels": list(map(_merged_kernel, kernels.values())), "processes": busy}
