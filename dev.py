"""Sets up an environment under .venv/ with nothing but Python, then runs a task in it.

python dev.py test [--all] [--torch VERSION|all] [pytest's arguments]
python dev.py verify [--torch VERSION] [--jobs N] [MODEL/TASK[/KERNELS] ...]
python dev.py benchmark [--torch VERSION] [cold_compile.py's arguments]
python dev.py jobs [--torch VERSION] [jobs.py's arguments]
python dev.py hosts [pytest's arguments]
python dev.py lint
python dev.py package
python dev.py setup [--torch VERSION|all]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
DEFAULT_TORCH = "2.11.0"
EVERY_TORCH = ("2.9.*", "2.10.*", "2.11.*", "2.12.*", "2.13.*", "2.14.*", "2.15.*", "2.16.*")
HOSTS = ("vllm==0.35.0", "sglang==0.5.23")  # each brings the torch that it pins
BENCHMARKS = {"benchmark": "cold_compile.py", "jobs": "jobs.py"}
CORRECTIONS = ("test/mends", "test/codegen/test_cases.py")
SMOKE_TEST = """
import sys, inductor_dedup, inductor_dedup.testing.inductor
assert inductor_dedup.__file__.startswith(sys.argv[1]), inductor_dedup.__file__
inductor_dedup.install(strict=True)
"""


def run(*command: object, cwd: Path | str = ROOT, **options: object) -> None:
    if status := subprocess.run([str(word) for word in command], cwd=cwd, **options).returncode:
        sys.exit(status)


def uv() -> Path:
    tools = ROOT / ".venv" / "tools"
    if not (tools / "bin" / "uv").exists():
        venv.create(tools, with_pip=True)
        run(tools / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
    return tools / "bin" / "uv"


def environment(requirement: str, extras: str, *options: str) -> Path:
    """The Python of an environment with one pinned package, this checkout and those extras."""
    folder = ROOT / ".venv" / requirement.replace("==", "-").removesuffix(".*")
    python = folder / "bin" / "python"
    print(f"Setting up {requirement} in {folder}", file=sys.stderr, flush=True)
    if not python.exists():
        run(uv(), "venv", "--quiet", "--python", sys.executable, folder)
    run(uv(), "pip", "install", "-q", "-p", python, *options, requirement, "-e", f".[{extras}]")
    return python


def check_package(python: Path) -> None:
    """A built wheel and a git URL both install, and work outside the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        run(uv(), "build", "--quiet", "--python", python, "--out-dir", scratch)
        sources = [*Path(scratch).glob("*.whl"), f"inductor-dedup @ git+{ROOT.as_uri()}"]
        for index, source in enumerate(sources):
            target = Path(scratch, str(index))
            run(uv(), "pip", "install", "-q", "-p", python, "--no-deps", "--target", target, source)
            outside = {"cwd": scratch, "env": {**os.environ, "PYTHONPATH": str(target)}}
            run(python, "-c", SMOKE_TEST, target, **outside)
            run(target / "bin" / "inductor-dedup", "--version", **outside)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument(
        "task", choices=["test", "verify", *BENCHMARKS, "hosts", "lint", "package", "setup"]
    )
    parser.add_argument("--torch", default=DEFAULT_TORCH)
    options, rest = parser.parse_known_args()
    # Tests and samples start many processes, and each would otherwise compile torch's source.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(ROOT / ".venv" / "bytecode")
    if options.task == "hosts":
        for host in HOSTS:
            python = environment(host, "test", "--prerelease", "allow")
            run(python, "-m", "pytest", "--all", "test/installation/test_hosts.py", *rest)
            if host.startswith("vllm"):
                run(python, "-m", "pytest", "--all", "-p", "through_vllm", *CORRECTIONS, *rest)
        return
    for torch in EVERY_TORCH if options.torch == "all" else [options.torch]:
        python = environment(f"torch=={torch}", "benchmarks,test,test-models,lint")
        if options.task == "test":
            processes = min(os.cpu_count() or 1, 4)
            run(python, "-m", "pytest", "-n", processes, "--dist", "worksteal", *rest)
        elif options.task == "verify":
            run(python, "-m", "verify", *rest)
        elif script := BENCHMARKS.get(options.task):
            run(python, ROOT / "benchmarks" / script, *rest, cwd=Path.cwd())
        elif options.task == "lint":
            run(python, "-m", "ruff", "check", ".")
            run(python, "-m", "ruff", "format", "--check", ".")
            run(python, "-m", "mypy")
            run(python.with_name("lint-imports"), "--no-cache")
        elif options.task == "package":
            check_package(python)


if __name__ == "__main__":
    main()
