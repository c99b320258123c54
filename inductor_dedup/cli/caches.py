"""The commands that read or trim a cache tree. None of them imports torch."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import SettingsError
from ..settings import Settings
from ..store import artifacts, eviction
from ..store.reading import RecordError
from ..store.records import Record, Store
from ..store.tree import INSIDE_INDUCTOR, Tree
from ..support.tables import printable, table
from ..values.configs import label, scalars_of

_ABOUT_THE_MACHINE = ("hardware", "runtime", "tag")


def _warn(path: str, error: RecordError) -> None:
    print(printable(f"inductor-dedup: skipped {path}: {error}"), file=sys.stderr)


def open_store(cache_dir: str | None) -> Store:
    """A folder that the user names must exist; it may also be Inductor's own cache."""
    root = Settings.resolve(None, cache_dir=cache_dir).cache_dir
    if root is None:
        return Store(Tree.in_use(None), _warn)
    for tree in (Tree(root), Tree(root / INSIDE_INDUCTOR)):
        if tree.is_ours or tree.tunings.is_dir():
            return Store(tree, _warn)
    if root.is_dir() and not any(root.iterdir()):
        return Store(Tree(root), _warn)
    raise SettingsError(f"{root} is not a cache that inductor_dedup made")


def _id(path: str) -> str:
    return os.path.basename(path).removesuffix(".json")


def _sizes(record: Record) -> str:
    """The scalar arguments that a record was tuned for."""
    scalars = scalars_of(record.key.get("problem"))
    return ", ".join(f"{name}={value}" for name, value in scalars.items())


def _when(record: Record) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created))


def ls(options: Namespace) -> int:
    """List the tuning records, newest first."""
    store = open_store(options.cache_dir)
    records = store.all()
    if options.json:
        rows = [
            {
                "id": _id(path),
                "kernel": record.kernel,
                "created": record.created,
                "winner": label(record.winner),
                "problem": record.key.get("problem"),
                "path": path,
            }
            for path, record in records
        ]
        print(json.dumps(rows))
    elif records:
        cells = ((_id(p)[:10], _when(r), r.kernel, _sizes(r), label(r.winner)) for p, r in records)
        print(table(["id", "created", "kernel", "tuned for", "winner"], cells))
    else:
        print(f"No tuning records in {store.tree.root}")
    return 0


def _find(options: Namespace) -> list[dict[str, Any]]:
    """Each matching record with its files, or else the files of an untuned kernel of that name."""
    store = open_store(options.cache_dir)
    wanted = options.kernel
    records = store.all()
    matches = [(path, record) for path, record in records if record.kernel == wanted]
    if not matches and len(wanted) >= 4:
        matches = [(path, record) for path, record in records if _id(path).startswith(wanted)]
    found: list[dict[str, Any]] = [
        {
            "id": _id(path),
            "kernel": record.kernel,
            "path": path,
            "winner": label(record.winner),
            "record": record.to_dict(),
            "files": artifacts.of_record(store.tree, record),
        }
        for path, record in matches
    ]
    if not found and (files := artifacts.by_name(store.tree, wanted)):
        nothing = dict.fromkeys(("id", "path", "winner", "record"))
        found = [{**nothing, "kernel": wanted, "files": files}]
    if not found:
        raise LookupError(f"{store.tree.root} has no kernel or record {wanted!r}")
    return found


def _describe(item: dict[str, Any]) -> str:
    lines = [f"{item['kernel']}  {item['id'] or '(never tuned)'}"]
    record = item["record"]
    if record:
        for name, value in {**record["key"], **record["versions"], "record": item["path"]}.items():
            pairs = value.items() if isinstance(value, dict) else ()
            text = ", ".join(f"{key}={entry}" for key, entry in pairs) or value
            lines += [f"  {name}: {text}"] if text and name != "kernel" else []
    times = record["times_ms"] if record else {}
    rows = []
    for config in sorted({**item["files"], **times}, key=lambda c: times.get(c) or float("inf")):
        files = [Path(file) for file in item["files"].get(config, ())]
        kinds = ",".join(file.suffix[1:] for file in files)
        where = f"{files[0].with_suffix('')}.{{{kinds}}}" if files else "(not in the cache)"
        milliseconds = "-" if times.get(config) is None else f"{times[config]:.4f}"
        rows.append(["*" if config == item["winner"] else "", config, milliseconds, where])
    return "\n".join(
        [*map(printable, lines), table(["", "config", "ms", "files"], rows, right=[2])]
    )


def show(options: Namespace) -> int:
    """Show a kernel's configs, their times and their files. A star marks the winner."""
    found = _find(options)
    print(json.dumps(found, indent=2) if options.json else "\n\n".join(map(_describe, found)))
    return 0


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w=-]+", "_", text, flags=re.ASCII)[:120]


def export(options: Namespace) -> int:
    """Copy a kernel's records, source, IR, PTX and cubins into a folder."""
    copies = []
    for item in _find(options):
        folder = options.destination / _folder_name(
            f"{item['kernel'][:60]}-{item['id'] or 'untuned'}"
        )
        if item["path"]:
            copies.append((item["path"], folder / "record.json"))
        for index, (config, files) in enumerate(item["files"].items()):
            name = _folder_name(f"{'winner' if config == item['winner'] else index}-{config}")
            copies += [(file, folder / name / Path(file).name) for file in files]
    for source, target in copies:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    written = [str(target) for _, target in copies]
    summary = f"Copied {len(written)} files to {options.destination}"
    print(json.dumps(written, indent=2) if options.json else summary)
    return 0


def _by_problem(cache_dir: str) -> dict[str, list[Record]]:
    """Records grouped so that two machines, or two torch versions, can be compared."""
    groups = defaultdict(list)
    for _, record in open_store(cache_dir).all():
        key = {name: value for name, value in record.key.items() if name not in _ABOUT_THE_MACHINE}
        groups[json.dumps(key, sort_keys=True)].append(record)
    return groups


def diff(options: Namespace) -> int:
    """Name the kernels whose winners differ between two caches. Exits 1 if there are any."""
    a = _by_problem(options.a)
    b = _by_problem(options.b)
    both = sorted(a.keys() & b.keys())
    different = []
    rows = []
    for key in both:
        left, right = (sorted({label(record.winner) for record in side[key]}) for side in (a, b))
        if left != right:
            record = a[key][0]
            problem = record.key.get("problem")
            different.append({"kernel": record.kernel, "problem": problem, "a": left, "b": right})
            rows.append([record.kernel, _sizes(record), " | ".join(left), " | ".join(right)])
    counts = {
        "same": len(both) - len(rows),
        "only_in_a": len(a) - len(both),
        "only_in_b": len(b) - len(both),
    }
    if options.json:
        print(json.dumps({"different": different, **counts}, indent=2))
    else:
        if rows:
            print(table(["kernel", "tuned for", "winner in A", "winner in B"], rows))
        print("{} differ, {} agree, {} only in A, {} only in B".format(len(rows), *counts.values()))
    return 1 if rows else 0


def clean(options: Namespace) -> int:
    """Trim a cache to a size or an age, least recently used first."""
    if options.max_size is None and options.max_age is None:
        raise SettingsError("clean needs --max-size, --max-age or both")
    tree = open_store(options.cache_dir).tree
    if not tree.is_ours:
        raise SettingsError(f"{tree.root} is not a cache that inductor_dedup made")
    outcome = eviction.clean(
        tree, max_bytes=options.max_size, max_seconds=options.max_age, dry_run=options.dry_run
    )
    paths = [entry.path for entry in outcome.removed]
    freed = sum(e.size for e in outcome.removed)
    if options.json:
        data = {
            **vars(outcome),
            "removed": paths,
            "bytes_removed": freed,
            "dry_run": options.dry_run,
        }
        print(json.dumps(data))
    else:
        lines = [*map(printable, paths)] if options.dry_run else []
        verb = "Would remove" if options.dry_run else "Removed"
        lines.append(
            f"{verb} {len(paths)} entries, {freed:,} bytes, leaving {outcome.bytes_left:,}."
        )
        if outcome.compile_running:
            lines.append("The tree is in use or cannot be locked, so only records were considered.")
        print("\n".join([*lines, *outcome.failed]))
    return 1 if outcome.failed else 0
