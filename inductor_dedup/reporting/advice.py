"""Works out why a cold start was slow, and what the user can do about it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from ..store import volumes
from ..support.origins import is_users

RETUNED = 4  # values of one argument that a kernel is tuned for, before that is worth a word
SERIAL_SECONDS = 3.0  # of building configs one after another, likewise


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def why_outside_inductor() -> str | None:
    """Why the launch that this thread is in was left to Triton. None if nothing is compiled."""
    launch = caller = cause = None  # the stack is read from the launch outwards
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = _module(frame)
        name = frame.f_code.co_name
        if is_users(module):
            launch = launch or frame
            caller = frame
        elif launch is None or caller is None:
            continue
        elif module == "torch._dynamo.eval_frame" and name == "compile_wrapper":
            cause = cause or "Dynamo could not trace its launch; TORCH_LOGS=graph_breaks says why"
            return f"{cause} (launched at {_place(launch)})"
        elif module == "torch._library.custom_ops":
            op = f"{caller.f_code.co_name} at {caller.f_code.co_filename}"
            cause = (
                f"it is inside the custom op {op}:{caller.f_code.co_firstlineno}; "
                "torch.library.triton_op would let Inductor see it"
            )
        elif _is_disabling(frame):
            hidden = inspect.unwrap(frame.f_locals["fn"]).__code__
            cause = (
                f"torch.compiler.disable hides {hidden.co_name} at "
                f"{hidden.co_filename}:{hidden.co_firstlineno}"
            )
    return f"{cause} (launched at {_place(launch)})" if cause and launch else None


def _is_disabling(frame: FrameType) -> bool:
    """Whether this is the frame that ``torch.compiler.disable`` puts around a user's function."""
    wrappers = ("_fn", "nonrecursive_disable_wrapper")
    if frame.f_code.co_name not in wrappers or not _module(frame).startswith("torch._dynamo"):
        return False
    hidden = inspect.unwrap(frame.f_locals.get("fn", len))
    return inspect.isfunction(hidden) and is_users(hidden.__module__)


def failed_analysis(kernel: str) -> str:
    return (
        f"torch could not tell which pointers {kernel} writes, so it assumes all of them and may "
        "copy every input at each launch. Its warning names the cause. A custom op with "
        "mutates_args avoids the copies."
    )


def retuning(kernel: str, problems: Sequence[Mapping[str, Any]], *, eager: bool) -> str | None:
    """Advice for a kernel that is tuned over and over. ``problems`` has each tuning's scalars."""
    values = {name: {str(each.get(name)) for each in problems} for name in problems[0]}
    name = max(values, key=lambda name: len(values[name]), default=None)
    if name is None or len(values[name]) < RETUNED:
        return None
    remedy = f"Round {name} in its key" if eager else "Mark that size dynamic, try tuning='key'"
    return (
        f"{kernel} was tuned for {len(values[name])} values of {name}. "
        f"{remedy}, or let search='quick' start from the winners so far."
    )


def serial_builds(cores: int) -> str:
    return (
        "Configs were built one after another, because Inductor has one compile thread. "
        f"INDUCTOR_DEDUP_WORKERS={min(cores, 8)} builds them side by side."
    )


def short_lived_cache(folder: Path) -> str | None:
    if not volumes.ends_with_container(folder):
        return None
    return (
        f"The cache in {folder} will not outlive this container, so the next one starts cold. "
        "Point INDUCTOR_DEDUP_CACHE_DIR at a volume."
    )
