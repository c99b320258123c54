"""The entry point that vLLM and SGLang call in each of their processes."""

from __future__ import annotations

import importlib.util

from . import install
from .settings import switched_on


def register() -> None:
    """Install with the settings in the environment.

    Nobody has asked for it by name. So under ``INDUCTOR_DEDUP=0``, or on a platform without
    Triton, it patches nothing, reads no other setting and says nothing.
    """
    if switched_on() and importlib.util.find_spec("triton") is not None:
        install()
