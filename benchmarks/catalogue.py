"""The workloads by name, with what the timing script must know before it imports any of them."""

from __future__ import annotations

from dataclasses import dataclass

from releases import FLA_0_4, FLA_0_6, LIGER_0_6, LIGER_0_8, TRANSFORMERS, ReleaseSet


@dataclass(frozen=True)
class Entry:
    seconds: int  # roughly what stock takes on a GPU, so that the longest samples start first
    releases: tuple[ReleaseSet, ...] = ()


# Built in workloads/synthetic.py.
STANDARD = {
    "decoder": Entry(65),
    "scalars": Entry(95),
    "factory": Entry(60),
    "buckets": Entry(80),
    "liger": Entry(40, (LIGER_0_6,)),
    "fla": Entry(150, (FLA_0_4,)),
}
SERVING = {"vllm-graph": Entry(130, (LIGER_0_6,)), "vllm-split": Entry(90, (LIGER_0_6,))}
OTHERS = {"spread": Entry(100, (FLA_0_4,)), "plain": Entry(15)}

# Built in workloads/models.py.
UNMODIFIED = {
    "qwen3": Entry(25, (LIGER_0_8, TRANSFORMERS)),
    "qwen3-train": Entry(75, (LIGER_0_8, TRANSFORMERS)),
    "llama": Entry(100, (LIGER_0_6, TRANSFORMERS)),
    "llama-train": Entry(80, (LIGER_0_6, TRANSFORMERS)),
    "gated-deltanet": Entry(240, (FLA_0_6, TRANSFORMERS)),
    "qwen3-next": Entry(135, (FLA_0_6, TRANSFORMERS)),
    "gla-train": Entry(1200, (FLA_0_6, TRANSFORMERS)),
}

WORKLOADS = STANDARD | SERVING | OTHERS | UNMODIFIED
GROUPS = {"standard": [*STANDARD], "models": [name for name in UNMODIFIED if name != "gla-train"]}
