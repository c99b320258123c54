"""Works out why a cold start was slow, and what the user can do about it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ..store import volumes
from ..support.origins import is_compiled_call, is_users
from .frames import FrameReport

RETUNED = 4  # values of one argument that a kernel is tuned for, before that is worth a word
SERIAL_SECONDS = 3.0  # of building configs one after another, likewise
WAITED_SECONDS = 5.0  # for eager builds, likewise, if that is also this share of the cold start:
WAITED_SHARE = 0.3
RECOMPILED = 3  # compiles of one frame, likewise
AT_THE_LIMIT = "it hit Dynamo's recompile limit, so calls that fit none of its graphs run eagerly"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def why_outside_inductor(why_uncompiled: Callable[[CodeType], str | None]) -> str | None:
    """Why the launch that this thread is in was left to Triton. None if nothing is compiled."""
    launch = caller = cause = None  # the stack is read from the launch outwards
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = _module(frame)
        name = frame.f_code.co_name
        if is_users(module):
            launch = launch or frame
            caller = frame
            if because := why_uncompiled(frame.f_code):
                cause = cause or f"{name} is uncompiled: {because}"
        elif launch is None or caller is None:
            continue
        elif is_compiled_call(frame):
            cause = cause or "Dynamo could not trace its launch; TORCH_LOGS=graph_breaks says why"
            return f"{cause} (launched at {_place(launch)})"
        elif module == "torch._library.custom_ops":
            op = f"{caller.f_code.co_name} at {caller.f_code.co_filename}"
            cause = (
                f"it is inside the custom op {op}:{caller.f_code.co_firstlineno}; "
                "torch.library.triton_op would let Inductor see it"
            )
        elif module == "torch.utils.checkpoint" and _is_under_dynamo(frame):
            cause = cause or (
                "it is inside a checkpoint, and a graph break anywhere in one leaves all of it "
                "uncompiled; TORCH_LOGS=graph_breaks says where"
            )
        elif _is_disabling(frame):
            hidden = inspect.unwrap(frame.f_locals["fn"]).__code__
            cause = (
                f"torch.compiler.disable hides {hidden.co_name} at "
                f"{hidden.co_filename}:{hidden.co_firstlineno}"
            )
    return f"{cause} (launched at {_place(launch)})" if cause and launch else None


def _is_under_dynamo(inner: FrameType) -> bool:
    return any(is_compiled_call(frame) for frame, _ in traceback.walk_stack(inner))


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


def recompiles(frame: FrameReport, *, has_only_static_shapes: bool) -> str | None:
    """Advice for a frame that has just failed a guard."""
    title = f"{frame.name} at {frame.location}"
    guard = frame.recompiled_because or ""
    if has_only_static_shapes and "size mismatch" in guard and frame.compiles >= RECOMPILED:
        return (
            f"{title} was compiled {frame.compiles} times, for other sizes. "
            "Without dynamic=False, its second compile serves them all."
        )
    if frame.uncompiled_because == AT_THE_LIMIT:
        return (
            f"{title} has more cases than Dynamo will compile; the last guard to fail was {guard}. "
            "Raise torch._dynamo.config.recompile_limit to have the others compiled."
        )
    return None


def varying_loop(function: str, place: str) -> str:
    return (
        f"The loop of launches around {place} is unrolled, so each number of trips compiles its "
        f"whole frame again. torch.compiler.disable on {function} stops that."
    )


def retuning(
    kernel: str, problems: Sequence[Mapping[str, Any]], key: Sequence[str] | None, *, eager: bool
) -> str | None:
    """Advice for a kernel that is tuned over and over.

    ``problems`` has each tuning's scalars, and ``key`` is the author's, if it is known.
    """
    values = {name: {str(each.get(name)) for each in problems} for name in problems[0]}
    name = max(values, key=lambda name: len(values[name]), default=None)
    if name is None or len(values[name]) < RETUNED:
        return None
    remedy = f"Round {name} in its key" if eager else "Mark that size dynamic"
    if key is not None and all(len(values.get(each, ())) <= 1 for each in key):
        remedy += ", set tuning='key'"
    return (
        f"{kernel} was tuned for {len(values[name])} values of {name}. "
        f"{remedy}, or let search='quick' start from the winners so far."
    )


def waiting_for_builds(parts: Mapping[str, float]) -> str | None:
    """Advice after a full search of an eager kernel. ``parts`` are those of the cold start."""
    waited = parts.get("eager_building", 0.0)
    if waited < max(WAITED_SECONDS, WAITED_SHARE * sum(parts.values())):
        return None
    return (
        "The program waited for every config of its eager kernels to be built. With "
        "search='background' it takes its first steps meanwhile, and ends on the same winners."
    )


def captured_untuned(kernel: str) -> str:
    return (
        f"A CUDA graph was captured with a provisional config of {kernel}, and will keep it. Call "
        "inductor_dedup.finish_tuning() and run one more step before the capture."
    )


def left_untuned(kernel: str) -> str:
    return (
        f"{kernel} keeps an untuned config, because the settings changed before it was tuned. Call "
        "inductor_dedup.finish_tuning() and run one more step before you change them."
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
