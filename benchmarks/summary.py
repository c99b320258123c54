"""Turns samples into medians, ratios and tables."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Any

from modes import MODES

from inductor_dedup.tables import table

COUNTS = ("definitions", "analyses", "cubins", "benchmarked")
STANDARD = ("decoder", "scalars", "factory", "buckets", "liger", "fla")
STAND_IN_NOTE = (
    "With no GPU here, this was a small model on the stand-in. The counts and the agreement\n"
    "of outputs mean what they would on a GPU. Seconds, ratios and memory do not: launches are\n"
    "interpreted and nothing is really tuned."
)


def summarise(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """One row for each workload and mode. Its figures are those of the sample of median time."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample["workload"], sample["mode"]].append(sample)
    rows = {}
    for key, group in groups.items():
        group.sort(key=lambda sample: sample["seconds"])
        rows[key] = {**group[(len(group) - 1) // 2], "all_seconds": [s["seconds"] for s in group]}
        errors = [s["error"] for s in group if s["error"] is not None]
        rows[key]["error"] = max(errors, default=None)
    for (workload, mode), row in rows.items():
        baseline = rows.get((workload, MODES[mode].baseline))
        row["baseline"] = MODES[mode].baseline if baseline else None
        row["speedup"] = baseline["seconds"] / row["seconds"] if baseline else None
        stock, floor = (rows.get((workload, end), {}).get("seconds") for end in ("stock", "floor"))
        between = stock and floor and stock > floor and row["baseline"] == "stock"
        row["closed"] = (stock - row["seconds"]) / (stock - floor) if between else None
    standard = [rows.get((workload, "dedup"), {}).get("speedup") for workload in STANDARD]
    return {
        "rows": list(rows.values()),
        "geometric_mean": statistics.geometric_mean(standard) if all(standard) else None,
    }


def _table(header: list[str], rows: list[list[Any]]) -> str:
    return table(header, rows, right=range(2, len(header)))


def render(summary: dict[str, Any]) -> str:
    rows = summary["rows"]
    overview = [
        [
            row["workload"],
            row["mode"],
            f"{row['seconds']:.1f}",
            f"{row['speedup']:.2f}x {row['baseline']}" if row["speedup"] else "-",
            "-" if row["closed"] is None else f"{row['closed']:.0%}",
            *(row[count] for count in COUNTS),
            f"{row['peak_mib']:.0f}",
            "-" if row["error"] is None else f"{row['error']:.1e}",
        ]
        for row in rows
    ]
    phases = [[r["workload"], r["mode"], *(f"{s:.1f}" for s in r["phases"].values())] for r in rows]
    replay = [
        [row["workload"], row["mode"], tokens, *(f"{time:.1f}" for time in times.values())]
        for row in rows
        for tokens, times in row.get("replay", {}).items()
    ]
    columns = ["seconds", "speed-up", "way to floor", *COUNTS, "MiB", "error"]
    parts = [
        _table(["workload", "mode", *columns], overview),
        "Seconds by phase\n" + _table(["workload", "mode", *rows[0]["phases"]], phases),
    ]
    if replay:
        header = ["workload", "mode", "tokens", "warm L2", "cleared L2"]
        known = next(row["known_kernel"] for row in rows if "known_kernel" in row)
        parts.append(
            f"Replay, in microseconds of GPU time\n{_table(header, replay)}\n"
            f"A kernel of {known['expected']} us measures {known['warm_l2']:.1f} with warm L2 "
            f"and {known['cleared_l2']:.1f} with cleared L2."
        )
    if summary["geometric_mean"]:
        parts.append(f"Geometric mean of the six speed-ups: {summary['geometric_mean']:.2f}x")
    if rows[0]["device"] == "stand-in":
        parts.append(STAND_IN_NOTE)
    return "\n\n".join([f"{rows[0]['device']}, torch {rows[0]['torch']}", *parts])
