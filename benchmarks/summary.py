"""Turns samples into medians, ratios and tables."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from catalogue import STANDARD
from modes import MODES

from inductor_dedup.support.tables import table

Row = dict[str, Any]

COUNTS = (
    "graphs",
    "definitions",
    "analyses",
    "cubins",
    "benchmarked",
    "eager_builds",
    "eager_benchmarked",
)
STAND_IN_NOTE = (
    "With no GPU here, this was a small model on the stand-in. The counts mean what they would on\n"
    "a GPU, and ratios are of CPU seconds, workers included. Nothing is really tuned.\n"
)
LAUNCH_NOTES = {
    False: "Launches were skipped, so outputs were not compared; --launch compares them.",
    True: "Launches were interpreted to compare outputs, so the times and ratios mean nothing.",
}


def _winners_ratio(row: Row, full_search: Row) -> float | None:
    """The summed time of a row's eager winners, over that of those of Triton's full timing.

    A quick search is judged by the timings of the full one, whose own noise then counts against it.
    """
    tunings = row.get("tunings") or []
    if all("again" in tuning for tuning in tunings):
        pairs = [(tuning["again"]["ours"], tuning["again"]["tritons"]) for tuning in tunings]
    else:
        known = {tuning["tuning"]: tuning["times"] for tuning in full_search.get("tunings", ())}
        judged = ((t["winner"], known[t["tuning"]]) for t in tunings if t["tuning"] in known)
        pairs = [(times[winner], min(times.values())) for winner, times in judged]
    return sum(ours for ours, _ in pairs) / sum(best for _, best in pairs) if pairs else None


def summarise(samples: list[Row], clock: str) -> dict[str, Any]:
    """One row for each workload and mode. Its figures are those of the sample of median time.

    `clock` is the field that medians and ratios are taken from. A sample that passed the limit
    counts as slower than any other, and its row has no exact ratio.
    """

    def time(sample: Row) -> float:
        return math.inf if sample["over_limit"] else sample[clock]

    groups = defaultdict(list)
    for sample in samples:
        groups[sample["workload"], sample["mode"]].append(sample)
    rows = {}
    for key, group in groups.items():
        group.sort(key=time)
        slowest = None if group[-1]["over_limit"] else time(group[-1])
        rows[key] = {
            **group[(len(group) - 1) // 2],
            "all_seconds": [s["seconds"] for s in group],
            "spread": None if group[0]["over_limit"] else [time(group[0]), slowest],
            "error": max((s["error"] for s in group if s["error"] is not None), default=None),
        }
    exact = {key: time(row) for key, row in rows.items() if not row["over_limit"]}
    for (workload, mode), row in rows.items():
        baseline = rows.get((workload, MODES[mode].baseline))
        row["baseline"] = MODES[mode].baseline if baseline else None
        own, theirs, floor = (exact.get((workload, m)) for m in (mode, row["baseline"], "floor"))
        row["speedup"] = theirs / own if own and theirs else None
        bounded = own and baseline and baseline["over_limit"] and clock == "seconds"
        row["speedup_over"] = baseline["seconds"] / own if bounded else None
        between = row["speedup"] and floor and theirs > floor and row["baseline"] == "stock"
        row["closed"] = (theirs - own) / (theirs - floor) if between else None
        row["winners_ratio"] = _winners_ratio(row, rows.get((workload, "eager+dedup"), {}))
    standard = [rows.get((workload, "dedup"), {}).get("speedup") for workload in STANDARD]
    return {
        "clock": clock,
        "rows": list(rows.values()),
        "samples": samples,
        "geometric_mean": statistics.geometric_mean(standard) if all(standard) else None,
    }


def progress(result: Row) -> str:
    """One sample in a few words, for when it ends."""
    where = f"on CPUs {','.join(map(str, result['cpus']))}"
    if result["over_limit"]:
        return f"over {result['seconds']:g} s {where}"
    return f"{result['seconds']:.1f} s, {result['cpu_seconds']:.1f} CPU s {where}"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _spread(row: Row) -> str:
    if len(row["all_seconds"]) == 1 or not row["spread"]:
        return "-"
    low, high = row["spread"]
    return f"{low:.1f}-{'over' if high is None else f'{high:.1f}'} of {len(row['all_seconds'])}"


def _speedup(row: Row) -> str:
    if row["speedup_over"]:
        return f"over {row['speedup_over']:.2f}x {row['baseline']}"
    return f"{row['speedup']:.2f}x {row['baseline']}" if row["speedup"] else "-"


def _table(rows: list[Row], columns: dict[str, Callable[[Row], object]]) -> str:
    cells = [[r["workload"], r["mode"], *(cell(r) for cell in columns.values())] for r in rows]
    return table(["workload", "mode", *columns], cells, right=range(2, 2 + len(columns)))


def _field(name: str, form: str) -> Callable[[Row], str]:
    return lambda row: _number(row.get(name), form)


def _overview(rows: list[Row], clock: str) -> str:
    def median(row: Row) -> str:
        return f"over {row['seconds']:g} s" if row["over_limit"] else f"{row[clock]:.1f}"

    names = {"seconds": "seconds", "cpu_seconds": "CPU seconds"}
    columns = {
        "cores": lambda row: len(row["cpus"]),
        names.pop(clock): median,
        "spread": _spread,
        "speed-up": _speedup,
        "way to floor": _field("closed", ".0%"),
        **{title: _field(name, ".1f") for name, title in names.items()},
        "MiB": _field("peak_mib", ".0f"),
        "error": _field("error", ".1e"),
    }
    if any("step_ms" in row for row in rows):
        columns |= {"step ms": _field("step_ms", ".2f"), "GPU MiB": _field("gpu_mib", ".0f")}
    return _table(rows, columns)


def _replay(rows: list[Row]) -> str:
    sizes = [{**r, "tokens": n, **times} for r in rows for n, times in r["replay"].items()]
    columns = {
        "tokens": lambda row: row["tokens"],
        "warm L2": _field("warm_l2", ".1f"),
        "cleared L2": _field("cleared_l2", ".1f"),
    }
    known = rows[0]["known_kernel"]
    return (
        f"Replay, in microseconds of GPU time\n{_table(sizes, columns)}\n"
        f"A kernel of {known['expected']} us measures {known['warm_l2']:.1f} with warm L2 "
        f"and {known['cleared_l2']:.1f} with cleared L2."
    )


def _versions(rows: list[Row]) -> str:
    used = {
        (row["workload"], ", ".join(f"{name} {v}" for name, v in row["versions"].items())): None
        for row in rows
    }
    return table(["workload", "libraries imported"], used)


def render(summary: dict[str, Any]) -> str:
    overview = _overview(summary["rows"], summary["clock"])
    if not (rows := [row for row in summary["rows"] if not row["over_limit"]]):
        return overview
    phases = {name: _field(name, ".1f") for name in rows[0]["phases"]}
    parts = [
        f"{rows[0]['device']}, torch {rows[0]['torch']}",
        overview,
        "Counts\n" + _table(rows, {name: _field(name, "d") for name in COUNTS}),
        "Seconds by phase\n" + _table([{**row, **row["phases"]} for row in rows], phases),
        _versions(rows),
    ]
    if with_workers := [row for row in rows if row.get("workers_busy") or row["winners_ratio"]]:
        columns = {
            "tuned after, s": _field("settled_seconds", ".1f"),
            "workers busy": _field("workers_busy", ".0%"),
            "workers' MiB": _field("workers_mib", ".0f"),
            "winners' time": _field("winners_ratio", ".3f"),
        }
        parts.append("Eager tuning\n" + _table(with_workers, columns))
    if reported := [row for row in rows if row.get("cold_start")]:
        columns = {
            "sum of parts": lambda row: f"{sum(row['cold_start'].values()) / row['seconds']:.0%}",
            "largest": lambda row: max(row["cold_start"], key=row["cold_start"].get),
        }
        parts.append("What report() accounts for\n" + _table(reported, columns))
    if replayed := [row for row in rows if "replay" in row]:
        parts.append(_replay(replayed))
    if summary["geometric_mean"]:
        parts.append(f"Geometric mean of the six speed-ups: {summary['geometric_mean']:.2f}x")
    if rows[0]["device"] == "stand-in":
        parts.append(STAND_IN_NOTE + LAUNCH_NOTES[summary["launch"]])
    return "\n\n".join(parts)
