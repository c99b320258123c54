"""Pay for each distinct user-defined Triton kernel once under ``torch.compile``.

Importing this package imports neither torch nor Triton: ``TORCH_LOGS=+inductor_dedup``
makes torch import it in the middle of torch's own import.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .errors import (
    FallbackWarning,
    MiscompileWarning,
    MissingRecordError,
    SettingsError,
    UnsupportedTorchError,
)
from .reporting.frames import FrameReport
from .reporting.ledger import Ledger
from .reporting.reports import BinaryReport, KernelReport, Report
from .settings import Settings
from .support import imports
from .support.forking import Lock

if TYPE_CHECKING:
    from .installation import Installation

__version__ = "0.4.6"
__all__ = [
    "BinaryReport",
    "FallbackWarning",
    "FrameReport",
    "KernelReport",
    "MiscompileWarning",
    "MissingRecordError",
    "Report",
    "SettingsError",
    "UnsupportedTorchError",
    "finish_tuning",
    "install",
    "is_installed",
    "report",
    "uninstall",
]

_lock = Lock()
_ledger = Ledger()
_installation: Installation | None = None


def install(
    *,
    tuning: str | None = None,
    disable: str | Iterable[str] | None = None,
    strict: bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    records: str | None = None,
    matching: str | None = None,
    stall_seconds: float | None = None,
    workers: int | str | None = None,
    search: str | None = None,
    progress: bool | None = None,
    layers: str | None = None,
    traces: str | None = None,
) -> None:
    """Hook into ``torch.compile`` and Triton for the rest of the process. Safe to call again.

    An argument left out keeps the value it has from an earlier call, or else takes it from
    its ``INDUCTOR_DEDUP_*`` variable. A call that raises changes nothing.

    Args:
        tuning: ``"size"`` (the default) tunes again for each problem size. ``"key"`` follows
            eager Triton, and tunes once per value of the author's ``key`` and dtypes.
        disable: names of stages to leave to stock PyTorch.
        strict: raise where we would otherwise warn and fall back to stock.
        cache_dir: one root for Inductor's cache, Triton's cache and our tuning records.
        records: ``"use"`` (the default) reads and writes the tuning store. ``"refresh"`` tunes
            afresh and writes, ``"skip"`` tunes afresh and does not, and ``"pin"`` never tunes
            a compiled kernel. ``"pin-all"`` never tunes an eager launch either.
        matching: ``"loose"`` also accepts records made with another torch or Triton version.
        stall_seconds: how long a rank or a worker that is building a binary may show no progress
            before another takes over. The default is 60.
        workers: how many processes build eager kernels, and compiled ones where Inductor has one
            compile thread. The default, ``"auto"``, follows Inductor's count.
        search: ``"quick"`` builds and times only some of a kernel's configs, and ``"first"``
            builds one and never tunes. ``"background"`` runs an eager kernel with one config while
            the others are built, and tunes it then. The default is ``"full"``.
        progress: False shows nothing on standard error during a long build or tuning.
        layers: ``"kernels"`` (the default) compiles each distinct layer once in graphs that launch
            a user kernel. ``"all"`` does so in every graph.
        traces: ``"reuse"`` stores what Dynamo makes of each frame, and a later process uses that
            instead of tracing. ``"verify"`` traces as well, and reports where the two differ.
            The default is ``"fresh"``.

    Raises:
        SettingsError: an argument or environment variable has a bad value.
        UnsupportedTorchError: under ``strict``, a stage does not recognise this torch.
    """
    global _installation
    with _lock, imports.paused():
        current = _installation.settings if _installation else None
        settings = Settings.resolve(
            current,
            tuning=tuning,
            disable=disable,
            strict=strict,
            cache_dir=cache_dir,
            records=records,
            matching=matching,
            stall_seconds=stall_seconds,
            workers=workers,
            search=search,
            progress=progress,
            layers=layers,
            traces=traces,
        )
        if _installation is None:
            with _ledger.part("install"):
                from .installation import Installation

                _installation = Installation(settings, _ledger)
        else:
            with _ledger.part("install"):
                _installation.reconfigure(settings)


def _install_lazily() -> None:
    """For ``run``: each stage is attached when the program comes to need it."""
    global _installation
    with _lock, imports.paused():
        if _installation is None:
            from .installation import Installation

            _installation = Installation(Settings.resolve(None), _ledger, lazy=True)


def uninstall() -> None:
    """Undo every patch and remove the config flag. What is already compiled keeps working."""
    global _installation
    with _lock, imports.paused():
        if _installation is not None:
            _installation.remove()
            _installation = None


def finish_tuning() -> None:
    """Wait for the builds of ``search="background"``, so that the next step settles every winner.

    Call it between two steps, and run one more before you time them or capture a CUDA graph.
    With any other ``search`` it does nothing.
    """
    with _lock:
        context = _installation.context if _installation else None
    if context is not None and context.attached.eager is not None:
        context.attached.eager.finish()


def is_installed() -> bool:
    """Whether ``install()`` is in effect."""
    return _installation is not None


def report(*, clear: bool = False) -> Report:
    """What this process has compiled so far. With ``clear``, counting then starts again."""
    with _lock:
        if _installation is not None:
            return _installation.report(clear=clear)
        return _ledger.report({}, clear=clear)
