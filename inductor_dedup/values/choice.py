"""Which of a compiled kernel's configs to build and load."""

from __future__ import annotations

from dataclasses import dataclass

from .configs import Fields
from .kernel_text import KernelText


@dataclass(frozen=True)
class Choice:
    """What the choose step hands to the build and load steps."""

    text: KernelText  # for stock to load
    configs: tuple[Fields, ...]  # those that loading it will build
    winner: Fields | None = None  # if one of ours was known
    error: Exception | None = None  # to raise instead of loading
    is_narrowed: bool = False  # if so, and it fails to load, the other configs may yet do
