"""The entry points that vLLM, SGLang and ``inductor-dedup run`` call in each process."""

from __future__ import annotations

import atexit
import importlib
import os

from . import _install_lazily, install, report
from .reporting import jobs
from .settings import switched_on


def _builds_for_nvidia() -> bool:
    """Whether torch is a CUDA build, with a real Triton that has NVIDIA's backend."""
    import torch

    if not torch.version.cuda or torch.version.hip:
        return False
    try:
        return "nvidia" in importlib.import_module("triton").backends.backends
    except (ImportError, AttributeError):
        return False


def register() -> None:
    """Install with the settings in the environment.

    Nobody has asked for it by name. So under ``INDUCTOR_DEDUP=0``, or on a platform that we
    have never run on, it patches nothing, reads no other setting and says nothing.
    """
    if switched_on() and _builds_for_nvidia():
        install()


def join_run() -> None:
    """Install in a process beneath ``inductor-dedup run``, and leave it our report."""
    _install_lazily()
    if jobs.FOLDER_VARIABLE in os.environ:
        jobs.save(report())
        atexit.register(lambda: jobs.save(report()))
        os.register_at_fork(after_in_child=lambda: report(clear=True))  # or it would count twice
