"""Pay for each distinct user-defined Triton kernel once under ``torch.compile``.

Importing this package imports neither torch nor Triton: ``TORCH_LOGS=+inductor_dedup``
makes torch import it in the middle of torch's own import.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .errors import FallbackWarning, SettingsError, UnsupportedTorchError
from .ledger import Ledger
from .reports import KernelReport, Report
from .settings import Settings

if TYPE_CHECKING:
    from .installation import Installation

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "KernelReport",
    "Report",
    "SettingsError",
    "UnsupportedTorchError",
    "install",
    "is_installed",
    "report",
    "uninstall",
]

_lock = threading.RLock()
_ledger = Ledger()
_installation: Installation | None = None


def install(
    *,
    tuning: str | None = None,
    disable: str | Iterable[str] | None = None,
    strict: bool | None = None,
) -> None:
    """Hook into ``torch.compile`` for the rest of the process. Safe to call again.

    An argument left out keeps the value it has from an earlier call, or else takes it from
    its ``INDUCTOR_DEDUP_*`` variable. A call that raises changes nothing.

    Args:
        tuning: ``"size"`` (the default) tunes again for each problem size. ``"key"`` follows
            eager Triton, and tunes once per value of the author's ``key`` and dtypes.
        disable: names of stages to leave to stock PyTorch.
        strict: raise where we would otherwise warn and fall back to stock.

    Raises:
        SettingsError: an argument or environment variable has a bad value.
        UnsupportedTorchError: under ``strict``, a stage does not recognise this torch.
    """
    global _installation
    with _lock:
        current = _installation.settings if _installation else None
        settings = Settings.resolve(current, tuning=tuning, disable=disable, strict=strict)
        if _installation is None:
            from .installation import Installation

            _installation = Installation(settings, _ledger)
        elif settings != current:
            _installation.reconfigure(settings)


def uninstall() -> None:
    """Undo every patch and remove the config flag. What is already compiled keeps working."""
    global _installation
    with _lock:
        if _installation is not None:
            _installation.remove()
            _installation = None


def is_installed() -> bool:
    """Whether ``install()`` is in effect."""
    return _installation is not None


def report(*, clear: bool = False) -> Report:
    """What this process has compiled so far. With ``clear``, counting then starts again."""
    with _lock:
        stages = _installation.status() if _installation else {}
        return _ledger.report(stages, clear=clear)
