"""Keeps each guard as a source and a kind, and has torch build them all again on a live frame.

A guard takes its value from the frame that it is built on, so by itself a rebuilt one proves
nothing. It is the reads that show the frame to be the same. The guards' text is compared as well.
"""

from __future__ import annotations

import copy
import functools
import re
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_map

from ..support.dispatch import function_modes
from ..support.patching import Patches, Stock, find
from . import recording
from .calls import Call
from .codes import hashed, without_addresses
from .portraits import Look
from .reasons import CannotKeepError, ChangedError

_GUARDS = "torch._dynamo.guards"
_Manager = find(f"{_GUARDS}:CheckFunctionManager")
_State = find("torch._dynamo.output_graph:OutputGraphGuardsState")
_Output = find("torch._dynamo.output_graph:OutputGraphCommon")
_Guard = find("torch._guards:Guard")
_GuardSet = find("torch._guards:GuardsSet")
_frames = find("torch._dynamo.convert_frame:")
_global_behind = find("torch._dynamo.source:get_global_source_name")
_concrete = find(f"{_GUARDS}:convert_int_to_concrete_values")
_forward_ad = find("torch.autograd:forward_ad")
_devices = find("torch.utils:_device")

_KEPT_STATE = (  # some releases lack some
    *("guard_on_key_order", "_aotautograd_guards", "name_of_builtins_dict_key_in_fglobals"),
    *("fx_annotation", "unnamed_scope_sources", "compile_on_one_rank"),
)
_IN_A_CLOSURE = (
    "TENSOR_SUBCLASS_METADATA_MATCH",
    "DTENSOR_SPEC_MATCH",
    "OPAQUE_OBJ_GUARD_FN_MATCH",
)
_LOOKS = {  # at a value with a guard of this kind. Any other kind gets its surface
    "ID_MATCH": Look.WHOLE,
    "DICT_VERSION": Look.DEEP,
    **dict.fromkeys(("EQUALS_MATCH", "CONSTANT_MATCH", "BOOL_MATCH", "NONE_MATCH"), Look.DEEP),
    **dict.fromkeys(("TYPE_MATCH", "HASATTR"), Look.KIND),
}
# The reads stand for an identity and for a set, whose texts differ between processes.
_NOT_PORTABLE = re.compile(
    r"^(?:(___check_(?:obj|type)_id\(.*?), \d+\)|(___dict_version\(.*) =="
    r"|(.* == (?:frozenset\()?\{)|(check_no_aliasing)).*",
    re.DOTALL,
)


@dataclass
class Guards:
    """What torch's builder needs, but for the frame."""

    recipes: list[tuple[Any, Any]]  # a source, and the function that makes its guard
    sizes: dict[Any, dict[str, Any]]  # of each tensor, with None where one is dynamic
    shapes: Any  # the conditions on those, as Python
    state: dict[str, Any]
    imports: dict[str, str]  # the modules that they and the bytecode name, by alias

    @property
    def globals(self) -> set[str]:
        """The names of those that they start from."""
        return {_global_behind(source) for source, _ in self.recipes} - {None}

    def check_sizes(self, value_at: Any) -> None:
        """A quick look at what most often differs, before the guards are built."""
        for source, wanted in self.sizes.items():
            for size, fixed in zip(value_at(source).shape, wanted["size"], strict=True):
                if fixed is not None and size != fixed:
                    raise ChangedError(f"the size of {source.name} has changed")

    def build(self, call: Call) -> Any:
        """Torch's guard manager for this frame. The globals that it names must be in place."""
        guards = _GuardSet()
        guards.inner.update(_Guard(source, make) for source, make in self.recipes)
        state = _State(
            local_scope=call.locals,
            global_scope=call.globals,
            torch_function_mode_stack=function_modes(),
            input_source_to_sizes_strides=self.sizes,
            dual_level=_forward_ad._current_level,
            functorch_layers=[],
            current_device=_devices.CURRENT_DEVICE,
            global_state_guard=_frames.initial_global_state,
            guard_on_key_order=set(),
            _aotautograd_guards=[],
            _guards=guards,
            skip_guards_check=True,  # which would raise; the caller checks
        )
        output = _Output(state)
        vars(output).update(self.state)
        on_failure = call.arguments["hooks"].guard_fail_fn
        return _Manager(
            call.code, output, call.earlier_compiles, on_failure, shape_code_parts=self.shapes
        ).guard_manager


def text_of(manager: Any, neutral: Any) -> str:
    """A hash of what the guards ask, but for dynamic sizes. ``neutral`` takes out made-up names."""
    plain = (part.partition(" (HINT: ")[0].rstrip() for part in manager.code_parts)
    parts = (_NOT_PORTABLE.sub(r"\1\2\3\4", part) for part in plain)
    return hashed(sorted({neutral(without_addresses(part)) for part in parts}))


def _recipe(guard: Any) -> tuple[Any, Any]:
    make = guard.create_fn
    if (kind := guard.create_fn_name()) in _IN_A_CLOSURE:
        raise CannotKeepError(f"torch keeps the value of its guard on {guard.name} to itself")
    if kind in ("TENSOR_MATCH", "NOT_NONE_MATCH") and isinstance(make, functools.partial):
        make = make.func  # without the tensor, which it then takes from its source
    return guard.originating_source, make


def _look_for(guard: Any) -> Look:
    kinds = {guard.create_fn_name(), *(guard.guard_types or ())}
    if kinds & {"MODULE_MATCH", "CLOSURE_MATCH"}:  # what is read from those has a source too
        return Look.SURFACE
    return max(_LOOKS.get(kind, Look.SURFACE) for kind in kinds)


def _built(
    original: Stock, manager: Any, code: object, output: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Torch clears all this when the frame's compile ends."""
    original(manager, code, output, *args, **kwargs)
    if (trace := recording.current.get()) is None:
        return
    try:
        recipes = list(map(_recipe, output.guards))
    except CannotKeepError as error:
        trace.refusals.append(str(error))
        return
    trace.events += (
        recording.Guarded(each.originating_source, _look_for(each)) for each in output.guards
    )
    tensors = {
        source for source, make in recipes if getattr(make, "__name__", "") == "TENSOR_MATCH"
    }
    sizes = {
        source: tree_map(_concrete, {name: list(each) for name, each in layout.items()})
        for source, layout in output.input_source_to_sizes_strides.items()
        if source in tensors
    }
    state = {
        name: copy.copy(getattr(output, name)) for name in _KEPT_STATE if hasattr(output, name)
    }
    trace.guards = Guards(
        recipes, sizes, manager.shape_code_parts, state, dict(output.import_sources)
    )
    if output.shape_env.specializations:
        trace.refusals.append("its graph has specialisations")
    if output.random_calls:
        trace.refusals.append("it draws from Python's random")


def _on_shapes(original: Stock, builder: Any, guard: object) -> Any:
    """Torch leaves the conditions on its manager only if it is asked to save them."""
    asked = builder.save_guards
    builder.save_guards = asked or recording.current.get() is not None
    try:
        return original(builder, guard)
    finally:
        builder.save_guards = asked


def watch(patches: Patches) -> None:
    patches.wrap(
        f"{_GUARDS}:CheckFunctionManager.__init__", _built, "self", "f_code", "output_graph"
    )
    patches.wrap(f"{_GUARDS}:GuardBuilder.SHAPE_ENV", _on_shapes, "self", "guard")
