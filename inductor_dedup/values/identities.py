"""The identities: work is shared exactly when one of these values compares equal."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

from .configs import Fields


@dataclass(frozen=True)
class Source:
    """Equal for kernels that are copies of each other, wherever and whenever they were made."""

    name: str
    digest: str
    location: str = field(compare=False)
    unique_because: str = field(default="", compare=False)
    """Set when the kernel reads something indescribable. ``digest`` is then its object's id."""


@dataclass(frozen=True)
class Declaration:
    """What the author gave ``triton.autotune``, beside the configs."""

    key: tuple[str, ...] | None  # None when tracing lost it, which is not the same as empty
    restore_value: tuple[str, ...] = ()
    reset_to_zero: tuple[str, ...] = ()


@dataclass(frozen=True)
class Analysis:
    """Decides which of its pointers a launch reads and writes."""

    source: Source
    arguments: Fields  # with the first config's values
    descriptors: str  # TMA metadata
    target: str


@dataclass(frozen=True)
class Binary:
    """One cubin. It is the same on every device of one kind."""

    source: Source
    entry: str  # the name of the compiled function
    signature: Fields
    config: Fields
    options: Fields
    hardware: str


@dataclass(frozen=True)
class TuningKey:
    """Launches with equal keys use the same winner. Stable between graphs and processes."""

    rule: str
    source: Source
    configs: tuple[Fields, ...]
    hardware: str
    signature: Fields
    problem: Fields

    def to_dict(self) -> dict[str, Any]:
        """The form in which the key is stored. Changing it orphans every stored record."""
        return {
            "kernel": self.source.name,
            "source": self.source.digest,
            "configs": digest(self.configs)[:16],
            "hardware": self.hardware,
            "rule": self.rule,
            "signature": dict(self.signature),
            "problem": dict(self.problem),
        }


@dataclass(frozen=True)
class Definition:
    """One kernel object in a generated module."""

    source: Source
    signature: Fields  # constexpr values; other arguments' types and specialisations
    configs: tuple[Fields, ...]
    options: Fields  # what else reaches the compiler, such as a fused epilogue
    launch: Fields  # the device, a baked-in grid, restore_value and reset_to_zero
    tuned_for: Fields  # the arguments whose values call for a tuning of their own
    text: str  # a digest of all that Inductor emits, so that nothing unlisted is overlooked

    def named_fields(self) -> dict[str, str]:
        """The fields under the names that a kernel's author knows them by."""
        if len(self.configs) > 1:
            configs: Fields = (("configs", f"{len(self.configs)} #{digest(self.configs)[:6]}"),)
        else:
            configs = self.configs[0] if self.configs else ()
        return dict((*self.signature, *self.tuned_for, *configs, *self.options, *self.launch))


def _compared(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return [_compared(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare]


def digest(identity: object) -> str:
    """A hash that is equal, in any process, for equal identities."""
    return hashlib.sha256(repr(_compared(identity)).encode()).hexdigest()
