"""Names one config of a kernel, in the form that texts, tuning keys and records share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton import Config

Fields = tuple[tuple[str, str], ...]
"""Names in order, each with the text of its value, such as ``(("BLOCK", "64"),)``."""

_UNUSED = {("num_consumer_groups", "0"), ("num_buffers_warp_spec", "0")}  # in some builds only


def from_texts(pairs: Iterable[tuple[str, str]]) -> Fields:
    """The identity of a compiled kernel's config, from its names and the reprs of its values."""
    return tuple(sorted(set(pairs) - _UNUSED))


def config_fields(config: Mapping[str, Any]) -> Fields:
    """A config's identity from its values. Inductor emits their ``repr``, so only that counts."""
    return from_texts((name, repr(value)) for name, value in config.items())


def eager_identity(config: Config) -> Fields:
    """The identity of an eager launch's config."""
    values = {**config.all_kwargs(), "num_ctas": config.num_ctas}
    return tuple(sorted((n, repr(v)) for n, v in values.items() if (n, v) != ("num_ctas", 1)))


def label(config: Fields) -> str:
    """A config on one line: ``BLOCK=64, num_warps=4``."""
    return ", ".join(f"{name}={value}" for name, value in config)


def scalars_of(problem: object) -> dict[str, Any]:
    """The scalar arguments in a tuning key's problem, without its tensors and grids."""
    items = problem.items() if isinstance(problem, dict) else ()
    return {n: v for n, v in items if n != "(grids)" and not str(v).startswith("torch.")}
