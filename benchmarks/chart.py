"""Draws cold compile time by phase, from the JSON that cold_compile.py wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib

matplotlib.use("agg")
from matplotlib import pyplot
from summary import STANDARD

MODES = ("stock", "dedup", "floor", "regional", "regional+dedup")
PHASES = {
    "dynamo": ("Dynamo", "#0072b2"),
    "aot_autograd": ("AOTAutograd", "#56b4e9"),
    "inductor": ("Inductor", "#009e73"),
    "binaries": ("waiting for binaries", "#e69f00"),
    "tuning": ("tuning", "#d55e00"),
    "other": ("other", "#999999"),
}


def draw(results: dict, path: Path) -> None:
    workloads = list(dict.fromkeys(row["workload"] for row in results["rows"]))
    rows = [row for row in results["rows"] if row["mode"] in MODES and row["workload"] in STANDARD]
    rows.sort(key=lambda row: (workloads.index(row["workload"]), MODES.index(row["mode"])))
    places = [i + 0.6 * workloads.index(row["workload"]) for i, row in enumerate(rows)]
    figure, axes = pyplot.subplots(figsize=(8.5, 1.2 + 0.24 * len(rows)), layout="constrained")
    left = [0.0] * len(rows)
    for phase, (label, colour) in PHASES.items():
        widths = [row["phases"][phase] for row in rows]
        axes.barh(places, widths, left=left, height=0.85, color=colour, label=label)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    for place, row in zip(places, rows, strict=True):
        if "dedup" in row["mode"] and row["speedup"]:
            axes.text(row["seconds"], place, f" {row['speedup']:.1f}x", va="center", fontsize=9)
    axes.set_yticks(places, [f"{row['workload']}, {row['mode']}" for row in rows], fontsize=9)
    axes.set_ylim(places[-1] + 0.8, -0.8)
    axes.set_xlabel(f"seconds to the first output ({rows[0]['device']}, torch {rows[0]['torch']})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.results.read_text()), options.image)
