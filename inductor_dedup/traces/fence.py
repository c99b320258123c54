"""What a trace depends on without reading it: torch's own state, the packages and the machine.

It is coarse on purpose: any change here means that the frame is traced again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..caches.aot_key import refusals
from ..caches.key_parts import key_of
from ..context import Context
from ..store.files import listing
from ..support.dispatch import function_modes, hooks_on_saved_tensors
from ..support.inspecting import PLAIN, home_of
from ..support.origins import is_users
from ..support.patching import find, find_function
from ..support.torch_state import state_that_code_may_ask_for
from . import graphs
from .calls import Call
from .codes import Codes, hashed
from .portraits import Look, Portraits
from .reasons import CannotKeepError

_torch_key = find_function("torch._inductor.codecache:torch_key")
_triton_key = find_function("triton.runtime.cache:triton_key")
_system = find_function("torch._inductor.codecache:CacheBase.get_system")
_GlobalState = find("torch._C._dynamo.guards:GlobalStateGuard")
_fx_notes = find("torch.fx:traceback")
_inductor = find("torch._inductor:config")
_COMPILERS_SETTINGS = (_inductor, find("torch._functorch:config"))
_SETTINGS = (
    *_COMPILERS_SETTINGS,
    *map(find, ("torch._dynamo:config", "torch.compiler:config", "torch.fx.experimental:_config")),
)
_NOT_IN_A_RESULT = frozenset(  # of torch's settings and ours. The active stages stand for `disable`
    {"compile_threads", "worker_start_method", "debug_dir_root", "base_dir", "job_id"}
    | {"traces", "cache_dir", "progress", "workers", "stall_seconds", "strict", "disable"}
)
_VARIABLES = ("TORCH", "PYTORCH_", "TRITON_")
_VARIABLES_THAT_COME_AND_GO = (
    *("TORCHELASTIC_", "TORCH_LOGS", "TORCH_TRACE", "TORCH_NCCL_", "TORCHINDUCTOR_CACHE_DIR"),
    *("TORCHINDUCTOR_COMPILE_THREADS", "TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"),
    "TRITON_LIBDEVICE_PATH",
)


def start_hashing() -> threading.Thread:
    """Torch and Triton hash their own files once. That can go on while the program loads."""

    def run() -> None:
        with contextlib.suppress(Exception):  # whoever needs one next will meet the error
            _triton_key()
            _torch_key()

    thread = threading.Thread(target=run, name="inductor_dedup hashing", daemon=True)
    thread.start()
    return thread


@functools.cache
def _packages() -> str:
    """Each installed distribution has a folder that is named for it and its version."""
    names = {item.name for folder in sys.path for item in listing(folder or ".")}
    return hashed(sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))))


def _settings(codes: Codes) -> Iterator[tuple[str, object]]:
    """Torch's. Those with plain values are one part for each module, unless they have been set."""
    portraits = Portraits(codes, frozenset())
    for module in _SETTINGS:
        defaults = []
        for name, entry in module._config.items():
            if name in _NOT_IN_A_RESULT or getattr(entry, "deprecated", False):  # which would warn
                continue
            value = getattr(module, name)
            if type(value) not in PLAIN:
                count = len(portraits.objects)
                yield f"{module.__name__}.{name}", portraits.of(value, Look.DEEP)
                met = portraits.objects[count:]
                if module in _COMPILERS_SETTINGS and any(map(_is_the_programs_code, met)):
                    raise CannotKeepError(
                        f"{name} is set, and runs the program's code in the compiler"
                    )
            elif value is not entry.default:
                yield f"{module.__name__}.{name}", value
            else:  # which an environment variable may have given
                defaults.append((name, value))
        yield f"a default in {module.__name__}", defaults


def _is_the_programs_code(value: object) -> bool:
    return callable(value) and is_users(home_of(value))


def _torchs_state() -> dict[str, Any]:
    return {
        **state_that_code_may_ask_for(),
        "guarded": _GlobalState().__getstate__(),
        "modes": [type(mode) for mode in function_modes()],
        "hooks on saved tensors": hooks_on_saved_tensors(True) is not None,
        "notes": _fx_notes.current_meta.get("custom"),
    }


def _devices() -> object:
    if not torch.cuda.is_initialized():
        return None
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = [
        (p.name, p.major, p.minor, p.multi_processor_count, p.total_memory) for p in properties
    ]
    return torch.cuda.current_device(), kinds


def _ranks() -> object:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    groups = distributed.distributed_c10d._world.pg_group_ranks.items()
    kinds = [
        (group.group_name, distributed.get_backend(group), ranks)
        for group, ranks in groups
        if isinstance(group, distributed.ProcessGroup)  # or this rank is not in it
    ]
    return distributed.get_rank(), distributed.get_world_size(), kinds


def _variables() -> Iterator[tuple[str, object]]:
    for name in list(os.environ):
        if name.startswith(_VARIABLES) and not name.startswith(_VARIABLES_THAT_COME_AND_GO):
            yield f"the variable {name}", os.environ[name]


def folder_name(call: Call, codes: Codes, plug_in: str) -> str:
    """Where the frame's traces are. No other release, and no other rank, looks there."""
    return key_of(
        "a frame's traces",
        code=codes.name_of(call.code),
        module=call.globals.get("__name__"),
        plug_in=plug_in,
        python=sys.version,
        ranks=repr(_ranks()),
    )[:32]


def surroundings(call: Call, codes: Codes, context: Context) -> dict[str, str]:
    """A hash of each part, under what the report calls it. Raises ``CannotKeepError``."""
    ours = dataclasses.asdict(context.settings)
    rules = graphs.decompositions().items()
    with _inductor.patch(call.backend.config):
        settings = dict(_settings(codes))
    parts = {
        "torch": _torch_key(),
        "an installed package": _packages(),
        "the GPU": (_system(), _devices()),
        "an argument of torch.compile": (call.may_break, call.backend.dynamic, call.bucket_bytes),
        "a stage of the plug-in": sorted(context.active),
        **{f"the setting {name}": ours[name] for name in ours if name not in _NOT_IN_A_RESULT},
        **settings,
        **dict(_variables()),
        **{f"torch's state ({name})": state for name, state in _torchs_state().items()},
        "Python's -O flag": sys.flags.optimize,
        "which warnings are errors": [each for each in warnings.filters if each[0] == "error"],
        "a decomposition": sorted(str(op) for op, rule in rules if refusals.is_foreign_rule(rule)),
    }
    return {name: hashed(part)[:24] for name, part in parts.items()}


def hint(call: Call, around: dict[str, str]) -> str:
    """Equal for calls with the same sizes and numbers, whose trace is then tried first."""

    def sketch(value: Any, levels: int) -> object:
        if type(value) is torch.Tensor and not value.is_nested:
            return value.shape
        if levels and type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            return [sketch(item, levels - 1) for item in itertools.islice(items, 16)]
        return value if type(value) in (bool, int) else None

    arguments = [sketch(value, 2) for value in call.locals.values()]
    return hashed((sorted(around.items()), call.count_of_graphs, arguments))
