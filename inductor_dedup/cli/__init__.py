"""The ``inductor-dedup`` command."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from ..errors import SettingsError
from ..support.tables import printable
from . import caches, doctor, running, warm

_SIZES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_AGES = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _quantity(units: dict[str, int], suffix: str, example: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        match = re.fullmatch(rf"(\d+(?:\.\d+)?) *([a-z]??){suffix}", text.strip().lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return int(float(match[1]) * units[match[2]])

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inductor-dedup",
        description="Run a program with inductor_dedup, or look into its cache.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], int], cache: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=action.__doc__, description=action.__doc__, allow_abbrev=False
        )
        sub.set_defaults(action=action)
        sub.add_argument("--json", action="store_true", help="print JSON")
        if cache:
            sub.add_argument(
                "--cache-dir", metavar="DIR", help="instead of INDUCTOR_DEDUP_CACHE_DIR"
            )
        return sub

    run = command("run", running.run)
    run.add_argument("--output", type=Path, metavar="FILE", help="write the report here instead")
    run.add_argument(
        "--expect-warm", action="store_true", help="exit 1 if anything is compiled, built or tuned"
    )
    run.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module's name")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGUMENT ...]")
    command("ls", caches.ls)
    what = "a kernel's name, or the start of a record's id"
    command("show", caches.show).add_argument("kernel", help=what)
    export = command("export", caches.export)
    export.add_argument("kernel", help=what)
    export.add_argument("destination", type=Path, help="a folder, made if it is missing")
    diff = command("diff", caches.diff, cache=False)
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    clean = command("clean", caches.clean)
    clean.add_argument(
        "--max-size", type=_quantity(_SIZES, "(?:i?b)?", "500M or 2G"), metavar="SIZE"
    )
    clean.add_argument("--max-age", type=_quantity(_AGES, "", "12h or 30d"), metavar="AGE")
    clean.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    ahead = command("warm", warm.warm)
    ahead.add_argument("modules", nargs="+", metavar="MODULE", help="imported, to find the kernels")
    ahead.add_argument("--workers", metavar="N", help="instead of one for each core")
    command("doctor", doctor.doctor)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a difference or a problem found, 2 for a bad request."""
    options = _parser().parse_args(arguments)
    try:
        status: int = options.action(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SettingsError, LookupError, OSError) as error:
        print(printable(f"inductor-dedup: {error}"), file=sys.stderr)
        return 2
    return status
