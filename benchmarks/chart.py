"""Draws cold compile time by phase, from the JSON that cold_compile.py wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib

matplotlib.use("agg")
from catalogue import STANDARD, UNMODIFIED
from matplotlib import pyplot

MODES = ("stock", "dedup", "floor", "regional", "regional+dedup", "eager", "eager+dedup")
PHASES = {
    "dynamo": ("Dynamo", "#0072b2"),
    "aot_autograd": ("AOTAutograd", "#56b4e9"),
    "inductor": ("Inductor", "#009e73"),
    "binaries": ("waiting for binaries", "#e69f00"),
    "tuning": ("tuning", "#d55e00"),
    "eager_triton": ("outside torch.compile: Triton builds and tunes", "#cc79a7"),
    "other": ("outside torch.compile: the rest", "#999999"),
}


def note(row: dict) -> str:
    """What is written at the end of a bar."""
    if row.get("over_limit"):
        return f" over {row['seconds']:g} s"
    if "dedup" in row["mode"] and row.get("speedup_over"):
        return f" over {row['speedup_over']:.1f}x"
    return f" {row['speedup']:.1f}x" if "dedup" in row["mode"] and row["speedup"] else ""


def draw(results: dict, path: Path) -> None:
    drawn = STANDARD | UNMODIFIED
    rows = [row for row in results["rows"] if row["mode"] in MODES and row["workload"] in drawn]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    rows.sort(key=lambda row: (workloads.index(row["workload"]), MODES.index(row["mode"])))
    places = [i + 0.6 * workloads.index(row["workload"]) for i, row in enumerate(rows)]
    figure, axes = pyplot.subplots(figsize=(8.5, 1.8 + 0.24 * len(rows)), layout="constrained")
    left = [0.0] * len(rows)
    for phase, (label, colour) in PHASES.items():
        widths = [row.get("phases", {}).get(phase, 0) for row in rows]
        axes.barh(places, widths, left=left, height=0.85, color=colour, label=label)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    for place, row in zip(places, rows, strict=True):
        if row.get("over_limit"):
            axes.barh(place, row["seconds"], height=0.85, fill=False, hatch="//", edgecolor="grey")
        axes.text(row["seconds"], place, note(row), va="center", fontsize=9)
    axes.set_yticks(places, [f"{row['workload']}, {row['mode']}" for row in rows], fontsize=9)
    axes.set_ylim(places[-1] + 0.8, -0.8)
    axes.set_xlim(0, 1.15 * max(row["seconds"] for row in rows))
    machine = next(f"{row['device']}, torch {row['torch']}" for row in rows if "device" in row)
    axes.set_xlabel(f"seconds to the first output ({machine})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=9, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="one file for each run")
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    rows = [row for path in options.results for row in json.loads(path.read_text())["rows"]]
    draw({"rows": rows}, options.image)
