"""The models that the gate compiles, and the ways in which it runs them."""

from __future__ import annotations

from dataclasses import dataclass

TASKS = {
    "infer": "inference in bfloat16",
    "train": "training in bfloat16",
    "autocast": "training of float32 weights under autocast",
    "checkpoint": "training in bfloat16, with activation checkpointing",
    "dynamic": "training in bfloat16, compiled for any length",
    "job": "training in bfloat16 with the model's own loss, at three lengths",
}
KERNELS = {
    "liger": "Liger's default patches, whose RoPE breaks the graph in every layer",
    "liger-whole": "the same with RoPE's function called directly, so that it is one graph",
}


@dataclass(frozen=True)
class Case:
    """One model, run in one way. It is written `llama/train` or `llama/train/liger`."""

    model: str  # a model type of transformers, or `timm.NAME`
    task: str
    kernels: str | None = None

    @classmethod
    def parse(cls, text: str) -> Case:
        model, *rest = text.split("/")
        if not 1 <= len(rest) <= 2 or rest[0] not in TASKS or not set(rest[1:]) <= set(KERNELS):
            form = f"MODEL/{{{','.join(TASKS)}}}[/{{{','.join(KERNELS)}}}]"
            raise ValueError(f"{text!r} is not of the form {form}")
        return cls(model, *rest)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.model, self.task, self.kernels)))


_WAYS = {
    "llama": [
        *("infer/liger-whole", "train/liger-whole", "autocast/liger-whole"),
        *("checkpoint/liger-whole", "dynamic/liger-whole", "train/liger", "train"),
    ],
    "qwen3": [
        *("train/liger-whole", "infer/liger", "checkpoint/liger", "autocast"),
        *("job/liger", "job/liger-whole"),
    ],
    "qwen3_moe": ["job/liger"],
    "gemma3_text": ["train/liger-whole", "train"],
    "mistral": ["autocast/liger-whole", "checkpoint"],
    "phi3": ["train/liger-whole", "infer"],
    "olmo2": ["train/liger-whole", "train"],
    "gpt_neox": ["train", "dynamic"],
    "gpt2": ["autocast"],
    "t5": ["train"],
    "bert": ["train", "infer"],
    "vit": ["checkpoint"],
    "timm.vit_tiny_patch16_224": ["train"],
    "timm.mixer_s32_224": ["autocast"],
    "timm.convnext_atto": ["infer"],
}
EVERY_CASE = [Case.parse(f"{model}/{way}") for model, ways in _WAYS.items() for way in ways]
