"""The commands that install the plug-in: ``run`` and ``doctor``."""

from __future__ import annotations

import importlib.abc
import importlib.metadata
import importlib.util
import json
import os
import runpy
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from .. import __version__, install, is_installed, report
from ..errors import FallbackWarning, SettingsError
from ..settings import Settings
from ..store.tree import Tree
from ..support.tables import printable, table


def refuse(error: object) -> int:
    """Say what is wrong with the request. Returns the exit status."""
    print(printable(f"inductor-dedup: {error}"), file=sys.stderr)
    return 2


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Acts once the program has imported torch, so the variables it sets before that count."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._searching = action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_then_act
        return spec


def run(options: Namespace) -> int:
    """Run a program unchanged with dedup on, then print the report."""
    program = options.program[options.program[:1] == ["--"] :]
    try:
        Settings.resolve(None, cache_dir=options.cache_dir)
    except SettingsError as error:
        return refuse(error)
    if not program or not (options.module or os.path.exists(program[0])):
        return refuse(f"there is no script {program[0]}" if program else "run needs a program")
    output = options.output and options.output.absolute()  # the program may change directory
    if output and not output.parent.is_dir():
        return refuse(f"--output: there is no folder {output.parent}")
    if options.cache_dir:
        os.environ["INDUCTOR_DEDUP_CACHE_DIR"] = os.path.abspath(
            os.path.expanduser(options.cache_dir)
        )
    if "torch" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, _AfterTorch(install))
    sys.argv = program
    sys.path[0] = os.getcwd() if options.module else os.path.dirname(os.path.realpath(program[0]))
    try:
        if options.module:
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program[0], run_name="__main__")
    finally:
        text = report().to_json() if options.json else str(report())
        if not options.json and not is_installed() and "torch" not in sys.modules:
            text = "The program never imported torch."
        if output:
            output.write_text(text + "\n", encoding="utf-8")
        else:
            print(text)
    return 0


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def doctor(options: Namespace) -> int:
    """Say which stages are active on this torch, and why any is not. Exits 1 for a fallback."""
    settings = Settings.resolve(None, cache_dir=options.cache_dir)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        install(strict=False, cache_dir=options.cache_dir)
    state = report()
    off = (
        "INDUCTOR_DEDUP_DISABLE names it or a stage it needs"
        if settings.enabled
        else "INDUCTOR_DEDUP is off"
    )
    reasons = {"off": off, "needless": "this torch does the same itself"}
    stages = {
        name: {"state": value, "why": reasons.get(value, state.fallbacks.get(name))}
        for name, value in state.stages.items()
    }
    facts = {
        "inductor_dedup": __version__,
        "torch": _version("torch"),
        "triton": _version("triton"),
        "cache": str(Tree.in_use(settings.cache_dir).root),
        "cache_problem": state.fallbacks.get("store"),
    }
    if options.json:
        print(json.dumps({**facts, "stages": stages}, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in facts.items() if value), end="\n\n")
        rows = ([name, stage["state"], stage["why"] or ""] for name, stage in stages.items())
        print(table(["stage", "state", "why"], rows))
    return 1 if state.fallbacks else 0
