"""Gives each workload the library releases that it needs, whatever the environment holds.

Two releases of one library cannot share an environment, so each set has a folder of its own for a
sample's PYTHONPATH. Run as a script, this installs the kernel libraries' folders, which are small
and pure Python, to be copied to a machine with no network.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_FOLDER = ROOT / ".venv" / "releases"
# Each top-level module, and the distribution that gives it its version.
LIBRARIES = {
    "triton": "triton",
    "transformers": "transformers",
    "liger_kernel": "liger-kernel",
    "fla": "fla-core",
}


@dataclass(frozen=True)
class ReleaseSet:
    """Distributions that are released together, under one version."""

    names: tuple[str, ...]
    version: str
    dependencies: bool = False  # the kernel libraries' would bring a second torch

    def folder(self, root: Path) -> Path:
        return root / f"{self.names[0]}-{self.version}"

    def importable(self) -> bool:
        return all(_version(name, sys.path) == self.version for name in self.names)

    def install(self, root: Path) -> Path:
        """Its folder under `root`, which appears whole or not at all."""
        from dev import uv

        if not (folder := self.folder(root)).exists():
            print(f"Installing {folder}", file=sys.stderr)
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                target = Path(scratch, "target")
                command = [uv(), "pip", "install", "-q", "-p", sys.executable, "--target", target]
                pins = [f"{name}=={self.version}" for name in self.names]
                options = [] if self.dependencies else ["--no-deps"]
                subprocess.run([*command, *options, *pins], check=True)
                target.rename(folder)
        return folder


LIGER_0_6 = ReleaseSet(("liger-kernel",), "0.6.4")
LIGER_0_8 = ReleaseSet(("liger-kernel",), "0.8.7")
FLA_0_4 = ReleaseSet(("fla-core",), "0.4.0")
FLA_0_6 = ReleaseSet(("fla-core", "flash-linear-attention"), "0.6.2")
TRANSFORMERS = ReleaseSet(("transformers",), "5.17.0", dependencies=True)


def _version(name: str, path: list[str]) -> str | None:
    return next((found.version for found in metadata.distributions(name=name, path=path)), None)


def search_path(needed: tuple[ReleaseSet, ...], root: Path) -> list[Path]:
    """The folders that a process must import from first. Installs those that are missing."""
    return [releases.install(root) for releases in needed if not releases.importable()]


def imported_versions() -> dict[str, str | None]:
    """The version of each library in this process, read from where it was imported."""
    return {
        name: _version(name, [str(Path(next(iter(sys.modules[module].__path__))).parent)])
        for module, name in LIBRARIES.items()
        if module in sys.modules
    }


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=DEFAULT_FOLDER)
    root = parser.parse_args().folder
    for releases in (LIGER_0_6, LIGER_0_8, FLA_0_4, FLA_0_6):
        print(releases.install(root))
