"""The entry point that vLLM and SGLang call in each of their processes."""

from __future__ import annotations

import importlib

from . import install
from .settings import switched_on


def _builds_for_nvidia() -> bool:
    """False on ROCm, XPU and CPU builds of torch, and where Triton is missing or a placeholder."""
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
