"""The tuning key of an eager launch, made from its real arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from ..values.configs import Fields
from ..values.identities import Source, TuningKey, digest
from .source import describe
from .values import IndescribableError

EAGER = ("(launch)", "eager")  # in the signature, so that compiled launches keep their own records


def _problem(value: Any, *, sizes: bool) -> str:
    if isinstance(value, tuple) and not all(type(item) is int for item in value):
        return f"({', '.join(_problem(item, sizes=sizes) for item in value)})"
    if hasattr(value, "block_shape"):  # a TMA descriptor, whose block a config may set
        return _problem(value.base, sizes=sizes)
    if not hasattr(value, "data_ptr"):
        return describe(value)
    if not sizes:
        return str(value.dtype)
    tensor = getattr(value, "base", value)  # beneath `triton.reinterpret`
    layout = f"size {describe(tuple(tensor.shape))} stride {describe(tuple(tensor.stride()))}"
    return f"{value.dtype} {layout}{'' if value.data_ptr() % 16 == 0 else ' unaligned'}"


def eager_tuning_key(
    rule: str,
    source: Source,
    configs: Mapping[Fields, Mapping[str, Any]],
    hardware: str,
    parameters: Mapping[str, bool],
    authors_key: Collection[str],
    arguments: Mapping[str, Any],
) -> TuningKey | None:
    """The key that an eager launch's winner is recorded under.

    None if the kernel, a config or an argument that counts cannot be described.

    Args:
        configs: the values of each config, by its identity.
        parameters: whether each of the kernel's parameters is a constexpr.
        arguments: the launch's, with its ``grid`` and any compile options.
    """
    if source.unique_because:
        return None
    sizes = rule == "size"
    problem = []
    options = [EAGER]
    try:
        describe([dict(values) for values in configs.values()])  # or their reprs may not last
        for name, value in sorted(arguments.items()):
            is_tensor = hasattr(value, "data_ptr") or hasattr(value, "block_shape")
            runtime_float = isinstance(value, float) and not parameters.get(name)
            if name not in parameters:
                options += [] if name in ("grid", "warmup") else [(name, describe(value))]
            elif name in authors_key or is_tensor or (sizes and not runtime_float):
                problem.append((name, _problem(value, sizes=sizes or name in authors_key)))
    except IndescribableError:
        return None
    if sizes:
        with contextlib.suppress(Exception):  # it may need a value that `heuristics` has yet to add
            grid = arguments["grid"]
            grids = [grid({**arguments, **c}) if callable(grid) else grid for c in configs.values()]
            problem.append(("(grids)", digest([tuple(map(int, each)) for each in grids])[:16]))
    return TuningKey(rule, source, tuple(configs), hardware, tuple(options), tuple(problem))
