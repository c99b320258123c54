"""A user kernel as Inductor emits it: the text of a small Python module."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from . import text_edits
from .configs import Fields
from .identities import Binary, Source, digest


@dataclass(frozen=True)
class BuildTarget:
    """What a kernel's binaries are built for. Only the process that defined it knows."""

    binary: Binary  # with no config yet
    device: int | None
    signature: dict[str, str]  # Triton's type for each argument


@dataclass(frozen=True)
class KernelText:
    """One definition's module text, and what can be read from it."""

    entry: str  # the name of the kernel in it
    source: str
    configs: dict[Fields, str]  # the text of each
    tuning_key: dict[str, Any] | None
    target: BuildTarget | None  # None if its graph came from a cache

    @classmethod
    def parse(cls, entry: str, source: str, target: BuildTarget | None = None) -> KernelText | None:
        """Read a module's text. None if it is one of Inductor's own kernels."""
        if (configs := text_edits.configs_of(source)) is None:
            return None
        return cls(entry, source, configs, text_edits.tuning_of(source), target)

    def only(self, *configs: Fields) -> KernelText:
        """A text that builds these configs and no others."""
        if len(self.configs) == len(configs):
            return self
        kept = {config: text for config, text in self.configs.items() if config in configs}
        source = text_edits.with_config(self.source, ", ".join(kept.values()))
        return replace(self, source=source, configs=kept)

    def fingerprint(self) -> Source:
        """Which kernel of the report this is. From a cache, its text may be all there is."""
        if self.target:
            return self.target.binary.source
        if self.tuning_key:
            return Source(self.tuning_key["kernel"], self.tuning_key["source"], "")
        return Source(self.entry, digest(text_edits.function_text(self.source)), "")
