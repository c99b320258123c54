"""One request to Dynamo for a frame's compile."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any

import torch

from ..caches.aot_key import refusals
from ..support.dispatch import hooks_on_saved_tensors
from ..support.patching import find
from .assuming import Assumptions

_frames = find("torch._dynamo.convert_frame:")
_signature = inspect.signature(find("torch._dynamo.convert_frame:_compile"))
_dynamo = find("torch._dynamo:config")
_inductor = find("torch._inductor:config")
_Inductor = find("torch:_TorchCompileInductorWrapper")
_innermost = find("torch._dynamo.eval_frame:innermost_backend")
_exceeds_limit = find("torch._dynamo.cache_size:exceeds_recompile_limit")
_compile_group = find("torch._dynamo.distributed:get_compile_pg")
_errs_on_a_break = find("torch._dynamo.utils:_get_error_on_graph_break")
_uses_local_cache = find(
    "torch._functorch._aot_autograd.autograd_cache:should_use_local_autograd_cache"
)

# Each asks for something that only a real compile does. Some releases lack some.
_DYNAMO_SETTINGS = (
    *("nested_graph_breaks", "repro_after", "verify_correctness", "replay_record_enabled"),
    *("debug_backend_override", "debug_inductor_config_override", "debug_dynamo_config_override"),
    *("automatic_dynamic_exclusion_guard", "enable_cpp_symbolic_shape_guards"),
)
_INDUCTOR_SETTINGS = ("force_disable_caches", "freezing", "cpp_wrapper", "fx_wrapper")


@dataclass(frozen=True)
class Call:
    """The arguments of Dynamo's ``_compile``."""

    code: CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    closure: tuple[CellType, ...] | None
    arguments: dict[str, Any]  # all of them, by name
    assumptions: Assumptions = field(default_factory=Assumptions)

    @classmethod
    def of(cls, *args: Any, **kwargs: Any) -> Call:
        given = _signature.bind(*args, **kwargs).arguments
        return cls(given["code"], given["globals"], given["locals"], given["closure"], given)

    @property
    def backend(self) -> Any:
        """Inductor, with the ``options=``. DDP puts its own in front, which may split the graph."""
        backend = _innermost(self.arguments["compiler_fn"])
        return _innermost(getattr(self._splitter, "backend_compile_fn", backend))

    @property
    def _splitter(self) -> Any:
        return getattr(_innermost(self.arguments["compiler_fn"]), "__self__", None)

    @property
    def bucket_bytes(self) -> int | None:
        return getattr(self._splitter, "bucket_bytes_cap", None)

    @property
    def may_break(self) -> bool:
        return not (self.arguments["one_graph"] or _errs_on_a_break())

    @property
    def survives_a_failure(self) -> bool:
        """Whether the frame runs uncompiled, now that tracing it has failed."""
        box = self.arguments.get("convert_frame_box")
        return self.may_break and not (box and box.error_on_graph_break)

    @property
    def earlier_compiles(self) -> Any:
        """The frame's entries in Dynamo's cache, in the form that this release passes them on."""
        return self.arguments.get("cache_entries", self.arguments["cache_entry"])

    @property
    def count_of_graphs(self) -> int:
        return int(self.arguments["cache_size"].num_cache_entries)

    @property
    def is_refused_by_stock(self) -> bool:
        """Whether stock will raise, or warn of its recompile limit, instead of tracing."""
        is_over = _exceeds_limit(self.arguments["cache_size"], self.arguments["compile_id"])[0]
        return bool(is_over or (self.count_of_graphs and _dynamo.error_on_recompile))

    def obstacles(self) -> Iterator[str]:
        """Why no trace of this call may be stored or reused, whatever the frame does."""
        hooks = self.arguments["hooks"]
        if type(self.backend) is not _Inductor:
            yield "its backend is not plain Inductor"
            return
        if self.arguments["export"] or self.arguments.get("package") is not None:
            yield "it is being exported or precompiled"
        if hooks.guard_filter_fn or hooks.guard_export_fn or _frames._bytecode_hooks:
            yield "a hook on Dynamo's guards or bytecode is set"
        if _compile_group() is not None:
            yield "the ranks confer on each compile"
        if torch._C._are_functorch_transforms_active():
            yield "it runs under a torch.func transform"
        if any(
            isinstance(hook, torch.fx.GraphModule) for hook in hooks_on_saved_tensors(True) or ()
        ):
            yield "a hook on saved tensors becomes part of its graph"
        with _inductor.patch(self.backend.config):
            for settings, names in ((_dynamo, _DYNAMO_SETTINGS), (_inductor, _INDUCTOR_SETTINGS)):
                yield from [f"{name} is set" for name in names if getattr(settings, name, None)]
            if not _uses_local_cache():
                yield "AOTAutograd's cache is off"
        yield from refusals.about_the_process()
