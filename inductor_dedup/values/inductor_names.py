"""What Inductor calls our values. Unlike the rest of this folder, it imports Inductor."""

from __future__ import annotations

from triton import Config

from ..support.patching import find_function
from .configs import Fields, config_fields

HEURISTICS = "torch._inductor.runtime.triton_heuristics"
AUTOTUNER = f"{HEURISTICS}:CachingAutotuner"

config_to_dict = find_function(f"{HEURISTICS}:config_to_dict")
cache_path = find_function("torch._inductor.codecache:get_path")
_hash_of = find_function("torch._inductor.codecache:get_hash")


def config_identity(config: Config) -> Fields:
    """A ``triton.Config`` as Inductor writes it into a kernel's text."""
    return config_fields(config_to_dict(config))


def path_of(source: str) -> str:
    """The file that Inductor loads ``source`` from."""
    return str(cache_path(_hash_of(source.strip()), "py")[2])
