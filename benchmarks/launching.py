"""Starts a sample's process, with cores, caches and a log of its own, and stops it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path


def start_on(
    cpus: list[int], script: Path, folder: Path, *, path: list[Path], cache: Path, workers: int
) -> subprocess.Popen[bytes]:
    """Runs `script FOLDER`, which imports from `path` first."""
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_DEDUP")},
        "PYTHONPATH": os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")]),
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": str(workers),
    }
    with (folder / "log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, script, folder],
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        )


def stop(process: subprocess.Popen[bytes]) -> int | None:
    """Kills whatever is left of it, workers too. Gives its exit status, if it had ended."""
    status = process.poll()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return status
