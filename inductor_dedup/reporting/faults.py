"""What happens when our own code fails: stock carries on, and the user is told once."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator

from ..errors import FallbackWarning, MiscompileWarning
from .ledger import Ledger

log = logging.getLogger(__name__)

CatchFaults = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a ``with`` block that reports and swallows a fault of ours, so that stock carries on."""


class Faults:
    """Warns once for each stage and notes it for the report; under ``strict``, raises."""

    def __init__(self, ledger: Ledger, *, strict: bool, already_warned: Iterable[str] = ()) -> None:
        self._ledger = ledger
        self._strict = strict
        self._warned = set(already_warned)
        self.count = 0  # of the fallbacks, and of the launches that were left to eager

    def fall_back(self, stages: list[str], error: Exception) -> None:
        if self._strict:
            raise error
        self.count += 1
        why = f"{type(error).__name__}: {error}"
        log.debug("falling back in %s", stages, exc_info=error)
        for stage in stages:
            self._ledger.fell_back(stage, why)
        if new := [stage for stage in stages if stage not in self._warned]:
            self._warned.update(new)
            message = f"inductor_dedup: {', '.join(new)} fell back to stock PyTorch ({why})"
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def skipped_file(self, path: str, error: Exception) -> None:
        """A file that cannot be used is bad input, not a fault, so ``strict`` does not raise."""
        self.warn_once("store", f"skipped {path}: {error}", about=path)

    def warn_once(self, topic: str, message: str, about: str | None = None) -> None:
        """Tell of something that costs only time, and that ``strict`` therefore lets pass."""
        self._ledger.fell_back(topic, message)
        if (about := about or topic) not in self._warned:
            self._warned.add(about)
            warnings.warn(f"inductor_dedup: {message}", FallbackWarning, stacklevel=2)

    def cannot_mend(self, kernel: str, cause: str) -> None:
        """Tell the user, once, that the caller leaves a launch of ``kernel`` to eager, and why."""
        self.count += 1
        self._ledger.hazard(kernel, cause)
        message = (
            f"inductor_dedup: a launch of {kernel}, or the frame that it is in, was left to eager "
            f"so that it is not miscompiled: {cause}"
        )
        if (topic := f"kernel {kernel}") not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, MiscompileWarning, stacklevel=2)

    @contextlib.contextmanager
    def catching(self, stage: str) -> Iterator[None]:
        """Turn an error in the block into a fallback of ``stage``.

        For our own code only: what stock raises must reach the user.
        """
        try:
            yield
        except Exception as error:
            self.fall_back([stage], error)
