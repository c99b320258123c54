"""Lays a report out for a terminal or a notebook, from its JSON form."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..support.tables import printable, table

PARTS = {
    "install": "importing the compiler",
    "dynamo": "Dynamo",
    "traces": "storing and loading traces",
    "aot_autograd": "AOTAutograd",
    "inductor": "Inductor",
    "building": "building compiled kernels",
    "tuning": "tuning compiled kernels",
    "eager_building": "building eager kernels",
    "eager_tuning": "tuning eager kernels",
    "cuda_graphs": "recording CUDA graphs",
}
COUNTS = ("call_sites", "graphs", "definitions", "analyses", "tunings")
_AVOIDED = {
    "analyses": "mutation analyses",
    "definitions": "definitions",
    "configs": "configs to build and time",
    "failing_traces": "traces that would have failed",
}
_SHOWN_VALUES = 4
_SHOWN_REASONS = 3
_SHOWN_FRAMES = 5
_FRAME_NOTES = {
    "recompiled_because": "compiled again",
    "graph_break": "graph break",
    "bypassed_because": "cache bypassed",
}
_TRACE_COUNTS = ("reused", "verified", "stored")
_TRACE_NOTES = {  # and how many frames are shown
    "stale_because": ("has a STALE trace", None),
    "not_stored_because": ("was not stored", _SHOWN_REASONS),
    "traced_because": ("was traced again", _SHOWN_REASONS),
}

Data = dict[str, Any]


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[list[Any]]
    right: Sequence[int]  # the columns of numbers


def _largest(parts: dict[str, float]) -> str:
    return max(parts, key=parts.__getitem__)


def _cold_start(data: Data) -> Iterator[str | Table]:
    parts = data["cold_start"]
    if not (total := sum(parts.values())) or set(parts) == {"install"}:
        return
    count = len(data.get("processes", ()))
    largest = _largest(parts)
    summed = f", summed over {count} processes" if count > 1 else ""
    cost = f"{PARTS[largest]}, {parts[largest]:.1f} s"
    yield f"Cold start: {total:.1f} s{summed}. Largest cost: {cost}."
    ranked = sorted(parts.items(), key=lambda item: -item[1])
    rows: list[list[Any]] = [
        [PARTS[part], f"{s:.1f}", f"{s / total:.0%}"] for part, s in ranked if s >= 0.05
    ]
    if rows:
        yield Table(["part", "seconds", "share"], rows, (1, 2))
    if count > 1:
        rows = [
            [
                "-" if each["rank"] is None else each["rank"],
                each["pid"],
                f"{(seconds := sum(each['cold_start'].values())):.1f}",
                f"{seconds / total:.0%}",
                sum(kernel["tunings"] for kernel in each["kernels"]),
                PARTS[_largest(each["cold_start"])],
            ]
            for each in data["processes"]
        ]
        yield Table(["rank", "pid", "seconds", "share", "tunings", "largest cost"], rows, range(5))


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def _outcomes(cache: dict[str, int]) -> str:
    return ", ".join(f"{cache[each]} {each}" for each in ("hit", "miss", "bypass") if each in cache)


def _short_paths(text: str) -> str:
    """Each file with its folder alone. The JSON has the whole path."""
    return re.sub(r"[^\s(]*/([^\s/]+/[^\s/]+\.py:\d+)", r"\1", text)


def _frames(frames: list[Data]) -> Iterator[str | Table]:
    if not (traced := [frame for frame in frames if frame["compiles"]]):
        return
    nouns = {"compiles": "compile", "graphs": "graph", "breaks": "graph break"}
    totals = [_counted(sum(frame[name] for frame in traced), noun) for name, noun in nouns.items()]
    cache = _outcomes(sum((Counter(frame["cache"]) for frame in traced), Counter()))
    caching = f" AOTAutograd's cache: {cache}." if cache else ""
    yield f"Dynamo met {_counted(len(traced), 'frame')}: {', '.join(totals)}.{caching}"
    rows = []
    for frame in traced[:_SHOWN_FRAMES]:
        notes = [f"{title}: {frame[name]}" for name, title in _FRAME_NOTES.items() if frame[name]]
        numbers = [f"{frame['seconds']:.1f}", frame["compiles"], _outcomes(frame["cache"])]
        rows.append([frame["name"], *numbers, _short_paths(frame["location"])])
        rows += [["", "", "", "", _short_paths(note)] for note in notes]
    yield Table(["frame", "seconds", "compiles", "cache", "where and why"], rows, (1, 2))


def _traces(frames: list[Data]) -> Iterator[str]:
    counts = {name: sum(frame[name] for frame in frames) for name in _TRACE_COUNTS}
    if any(counts.values()):
        yield f"Traces: {', '.join(f'{n} {name}' for name, n in counts.items() if n)}."
    for name, (verb, most) in _TRACE_NOTES.items():
        named = [frame for frame in frames if frame[name]]
        for frame in named[:most]:
            yield _short_paths(f"{frame['name']} at {frame['location']} {verb}: {frame[name]}.")
        if most and len(named) > most:
            yield f"The JSON has {len(named) - most} more, under {name}."


def _uncompiled(frames: list[Data]) -> Iterator[str]:
    for frame in frames:
        if because := frame["uncompiled_because"]:
            yield f"{frame['name']} at {_short_paths(frame['location'])} is uncompiled: {because}."


def _kept_apart_by(kernel: Data) -> str:
    reasons = [f"unique ({kernel['unique_because']})"] if kernel["unique_because"] else []
    for name, values in kernel["kept_apart_by"].items():
        more = ["..."] if len(values) > _SHOWN_VALUES else []
        reasons.append(f"{name}: {', '.join(values[:_SHOWN_VALUES] + more)}")
    return "; ".join(reasons)


def _kernels(kernels: list[Data]) -> str | Table:
    if not kernels:
        return "No user-defined Triton kernel has been compiled."
    names = [(kernel["name"], kernel["eager"]) for kernel in kernels]

    def title(kernel: Data) -> str:
        alone = names.count((kernel["name"], kernel["eager"])) == 1
        suffix = "" if alone else f" #{kernel['fingerprint'][-6:]}"
        return f"{kernel['name']}{suffix}{' (eager)' if kernel['eager'] else ''}"

    counts = ["tunings"] if all(kernel["eager"] for kernel in kernels) else [*COUNTS]
    header = ["kernel", "seconds", *(count.replace("_", " ") for count in counts), "binaries"]
    rows = [
        [title(k), f"{k['seconds']:.1f}", *(k[count] for count in counts), len(k["binaries"])]
        for k in kernels
    ]
    if any(reasons := [_kept_apart_by(kernel) for kernel in kernels]):
        rows = [[*row, reason] for row, reason in zip(rows, reasons, strict=True)]
    return Table([*header, *["kept apart by"] * any(reasons)], rows, range(1, len(header)))


def _outside_inductor(kernels: list[Data]) -> Iterator[str]:
    explained = [kernel for kernel in kernels if kernel["eager_because"]]
    for kernel in explained[:_SHOWN_REASONS]:
        yield f"{kernel['name']} ran outside Inductor: {kernel['eager_because']}."
    if (more := len(explained) - _SHOWN_REASONS) > 0:
        yield f"The JSON says why {more} more did, under eager_because."


def _layers(data: Data) -> Iterator[str]:
    if layers := data["layers"]:
        yield f"Repeated layers: {layers['found']} pieces found, {layers['compiled']} compiled."
    reasons = sorted(data["layers_kept_apart"].items(), key=lambda item: -item[1])
    yield from (f"Not shared ({count}x), {why}." for why, count in reasons[:_SHOWN_REASONS])
    if (more := len(reasons) - _SHOWN_REASONS) > 0:
        yield f"The JSON has {more} more, under layers_kept_apart."


def _notes(data: Data, kernels: list[Data]) -> Iterator[str]:
    yield from _layers(data)
    if avoided := [f"{n} {_AVOIDED[what]}" for what, n in data["avoided"].items() if n]:
        yield f"Avoided: {', '.join(avoided)}."
    if count := data["graphs_from_cache"]:
        yield f"{_counted(count, 'graph')} came from Inductor's cache, with nothing to define."
    if names := data["provisional"]:
        yield f"Still on a provisional config, untuned: {', '.join(names)}."
    yield from _uncompiled(data["frames"])
    yield from _traces(data["frames"])
    yield from _outside_inductor(kernels)
    yield from data["advice"].values()
    yield from (f"{stage} fell back to stock: {why}" for stage, why in data["fallbacks"].items())
    yield from (f"{name} was left to eager: {why}" for name, why in data["hazards"].items())
    if not data["stages"]:
        yield "inductor_dedup is not installed."
    elif off := [stage for stage, state in data["stages"].items() if state == "off"]:
        yield f"Switched off: {', '.join(off)}."


def _blocks(data: Data) -> list[str | Table]:
    kernels = sorted(data["kernels"], key=lambda kernel: -kernel["seconds"])
    return [*_cold_start(data), *_frames(data["frames"]), _kernels(kernels), *_notes(data, kernels)]


def as_text(data: Data) -> str:
    """Lines of text, with each table set off by blank ones."""
    blocks = (printable(b) if isinstance(b, str) else f"\n{table(*b)}\n" for b in _blocks(data))
    return "\n".join(blocks).replace("\n\n\n", "\n\n").strip()


def as_html(data: Data) -> str:
    def row(cells: Sequence[object], tag: str, right: Sequence[int]) -> str:
        sides = ("right" if index in right else "left" for index in range(len(cells)))
        pairs = zip(sides, (html.escape(str(cell)) for cell in cells), strict=True)
        return "".join(f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in pairs)

    def block(item: str | Table) -> str:
        if isinstance(item, str):
            return f"<p>{html.escape(item)}</p>"
        rows = [row(item.header, "th", item.right), *(row(r, "td", item.right) for r in item.rows)]
        return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in rows)}</table>"

    return "\n".join(map(block, _blocks(data)))
