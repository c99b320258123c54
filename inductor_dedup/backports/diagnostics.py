"""Leaves out two diagnostics of torch's, while no log is there to show them.

After each frame, Dynamo flushes the CPU's caches to time the guards, for one line of a debug log.
For each graph, Inductor writes a script that holds every user kernel traced so far, for
``TORCH_TRACE``. A job with many small graphs spends several percent of its start on the two.
Torch 2.16 leaves out the second itself.
"""

from __future__ import annotations

import io
import logging
from typing import Any

from ..context import Context
from ..support.patching import Patches, Stock, find

_NO_SCRIPT = "# Compiled without TORCH_TRACE. Compile again with an empty cache to get a script.\n"
_trace_log = find("torch._logging._internal:trace_log")
_guards_log = find("torch._dynamo.guards:guards_log")
_present_compile = find("torch._guards:CompileContext.try_get")


def attach(context: Context, patches: Patches) -> None:
    """The ``diagnostics`` stage."""

    def is_unread() -> bool:
        return context.enabled() and not _trace_log.handlers

    def time_guards(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if is_unread() and not _guards_log.isEnabledFor(logging.DEBUG):
            return 0.0
        return original(*args, **kwargs)

    def write_script(original: Stock, file: Any, /, *args: Any, **kwargs: Any) -> None:
        # The minifier and the debug folder ask for a script too, but with a place to keep it.
        is_for_the_trace = isinstance(file, io.StringIO) and kwargs == {"save_dir": None}
        if is_for_the_trace and _present_compile() and is_unread():
            file.write(_NO_SCRIPT)  # which the cache keeps, for a later run that is traced
        else:
            original(file, *args, **kwargs)

    patches.wrap("torch._dynamo.guards:profile_guard_manager", time_guards)
    patches.wrap("torch._dynamo.repro.after_aot:save_graph_repro", write_script, "fd")
