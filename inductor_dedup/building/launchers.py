"""Builds a kernel's C launcher, which Triton before 3.7 compiles with gcc for each signature."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.runtime import driver
from triton.runtime.cache import triton_key

from ..context import Context
from ..support.memo import Memo


def build_launcher(signature: dict[str, Any]) -> threading.Thread:
    """Start on it in a thread, which mostly waits for gcc."""
    function = SimpleNamespace(arg_names=list(signature))
    source = SimpleNamespace(fn=function, signature=signature, constants={})
    launcher = driver.active.launcher_cls

    def run() -> None:
        # It fails on the made-up metadata, once the launcher is in Triton's cache.
        with contextlib.suppress(Exception):
            launcher(source, None)

    thread = threading.Thread(target=run, name="inductor_dedup launcher", daemon=True)
    thread.start()
    return thread


@functools.cache
def prepare_triton() -> None:
    """Have threads do what Triton's first use waits for: hash itself, and build its driver."""

    def run(step: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):  # stock meets it again, and raises it
            step()

    for step in (triton_key, lambda: driver.default.get_benchmarker()):
        threading.Thread(target=run, args=[step], name="inductor_dedup", daemon=True).start()


class Launchers:
    """Starts each launcher once. Safe to memoise: stock builds whichever one it does not find."""

    def __init__(self, context: Context) -> None:
        self._threads: Memo[threading.Thread] = context.memo()

    def start(self, signature: dict[str, Any], cache: str) -> threading.Thread:
        """The thread to join before stock needs the launcher from Triton's cache at ``cache``."""
        if (thread := self._threads.get(key := (cache, *signature.values()))) is None:
            self._threads.put(key, thread := build_launcher(signature))
        return thread
