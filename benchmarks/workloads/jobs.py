"""Whole jobs as people run them: transformers' Trainer or `generate`, on Qwen3 with random weights.

Each job is a number of *rounds* over the same lengths. It calls `clock()` before its first step
and after each one.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

FOUR_LENGTHS = (512, 384, 640, 200)
NEW_TOKENS = 24


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    shorter: int  # what every length is divided by


ON_A_GPU = Size(width=1024, layers=16, vocabulary=32000, shorter=1)
ON_THE_STAND_IN = Size(width=64, layers=2, vocabulary=256, shorter=32)


@dataclass(frozen=True)
class Setup:
    """How a job is run."""

    device: str
    size: Size
    lengths: list[int]  # of every step
    compiled: bool
    cuda_graphs: bool
    clock: Callable[[], None]


@dataclass(frozen=True)
class Job:
    run: Callable[[Job, Setup], list[Any]]  # gives each step's loss, or its tokens
    seconds: float  # roughly, for the slowest mode; the longest samples start first
    lengths: tuple[int, ...] = FOUR_LENGTHS
    first_rounds: int = 2  # those that count as its start
    family: str = "qwen3"
    config: dict[str, Any] = field(default_factory=dict)
    liger: bool = True
    lora: bool = False
    traces_whole: bool = False  # Liger's layers do, and its loss is hidden


def _model(job: Job, setup: Setup) -> Any:
    import transformers

    size = setup.size
    config = transformers.AutoConfig.for_model(
        job.family,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        moe_intermediate_size=size.width // 2,
        num_hidden_layers=size.layers,
        head_dim=max(size.width // 8, 16),
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=size.vocabulary,
        **job.config,
    )
    torch.manual_seed(0)
    with torch.device(setup.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _tokens(setup: Setup, rows: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(setup.size.vocabulary, (rows, length), generator=generator)


def _break_only_at_the_loss() -> None:
    """Edit Liger so that its layers are one graph, with a graph break after them."""
    from liger_kernel.ops import LigerRopeFunction
    from liger_kernel.transformers import functional, monkey_patch

    def rope(q: Any, k: Any, cos: Any, sin: Any) -> Any:
        return LigerRopeFunction.apply(q, k, cos, sin, None, 1)

    monkey_patch.liger_rotary_pos_emb = rope
    loss = functional.liger_fused_linear_cross_entropy
    functional.liger_fused_linear_cross_entropy = torch.compiler.disable(loss)


def train(job: Job, setup: Setup) -> list[float]:
    import transformers

    if job.traces_whole:
        _break_only_at_the_loss()
    model = _model(job, setup)
    model.config.use_cache = False
    if job.lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)

    def collate(lengths: list[int]) -> dict[str, torch.Tensor]:
        """Two sequences. The second ends in padding, which has no labels."""
        tokens = _tokens(setup, 2, lengths[0])
        mask = torch.ones_like(tokens)
        mask[1, -max(17 // setup.size.shorter, 1) :] = 0
        labels = tokens.masked_fill(mask == 0, -100)
        return {"input_ids": tokens, "attention_mask": mask, "labels": labels}

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            setup.clock()

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            use_liger_kernel=job.liger,
            torch_compile=setup.compiled,
            torch_compile_mode="reduce-overhead" if setup.cuda_graphs else None,
            gradient_checkpointing=job.lora,
            bf16=True,
            use_cpu=setup.device == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            remove_unused_columns=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, settings, collate, train_dataset=setup.lengths, callbacks=[Clock()]
        )
        trainer.train()
    return [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def generate(job: Job, setup: Setup) -> list[list[int]]:
    """With a static cache, `generate` compiles its decoding step itself, with CUDA graphs."""
    options = {"cache_implementation": "static", "disable_compile": not setup.compiled}
    if job.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3()
    if job.family == "qwen3_next":
        import fla.ops.gated_delta_rule  # noqa: F401  transformers would hide a failure to import it

        options = {}
    model = _model(job, setup).eval()
    count = max(NEW_TOKENS // setup.size.shorter, 2)
    answers = []
    setup.clock()
    for length in setup.lengths:
        prompt = _tokens(setup, 1, length).to(setup.device)
        tokens = model.generate(
            prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options
        )
        answers.append(tokens[0, length:].tolist())
        setup.clock()
    return answers


_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_HYBRID = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "mlp_only_layers": [*range(64)]}
JOBS = {
    "sft": Job(train, 120),
    "lora": Job(train, 100, lora=True),
    "moe": Job(train, 250, family="qwen3_moe", config=_EXPERTS),
    "sft-32": Job(train, 200, lengths=(512, 384, *range(136, 616, 16)), first_rounds=1),
    "sft-whole": Job(train, 110, lengths=(512,), first_rounds=1, traces_whole=True),
    "generate": Job(generate, 20, lengths=(200, 120, 120), first_rounds=1),
    "plain": Job(generate, 20, lengths=(200, 120, 120), first_rounds=1, liger=False),
    "hybrid": Job(generate, 45, (100, 700, 5000, 100), 1, "qwen3_next", _HYBRID, liger=False),
}
