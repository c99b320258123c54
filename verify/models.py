"""Builds a case's model at a small size, with random weights, and the batch that it is given."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn

from .cases import Case

VOCABULARY = 256
EXPERTS = 4
PATCH = 16  # pixels

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Size:
    width: int
    heads: int
    depth: int
    tokens: int  # in each of two sequences
    pixels: int


ON_A_GPU = Size(width=512, heads=4, depth=5, tokens=256, pixels=224)
ON_THE_STAND_IN = Size(width=64, heads=4, depth=4, tokens=8, pixels=32)


def build(case: Case, size: Size) -> tuple[nn.Module, Batch]:
    """The model in float32 on the CPU, with no dropout, so that every run can be compared."""
    torch.manual_seed(0)
    if case.model.startswith("timm."):
        return _from_timm(case, size)
    if case.kernels:
        _patch_in_liger(case)
    return _from_transformers(case, size)


def batches(case: Case, batch: Batch) -> list[Batch]:
    """A job gets shorter batches too."""
    if case.task != "job":
        return [batch]
    tokens = batch["input_ids"].shape[1]
    lengths = tokens, tokens * 3 // 4, tokens * 5 // 8
    return [
        {name: each[:, :length].contiguous() for name, each in batch.items()} for length in lengths
    ]


def _images(size: Size) -> Tensor:
    return torch.randn(2, 3, size.pixels, size.pixels)


def _from_timm(case: Case, size: Size) -> tuple[nn.Module, Batch]:
    import timm

    name = case.model.removeprefix("timm.")
    has_fixed_size = timm.get_pretrained_cfg_value(name, "fixed_input_size")
    model = timm.create_model(name, **({"img_size": size.pixels} if has_fixed_size else {}))
    if hasattr(model, "blocks"):
        model.blocks = model.blocks[: size.depth]
    with torch.no_grad():  # some start with a head of zeros, which would hide every gradient
        model.get_classifier().weight.normal_(std=0.02)
    if case.task == "checkpoint":
        model.set_grad_checkpointing()
    return model, {"x": _images(size)}


def _patch_in_liger(case: Case) -> None:
    from liger_kernel.ops import LigerRopeFunction
    from liger_kernel.transformers import monkey_patch

    if case.kernels == "liger-whole":

        def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
            return LigerRopeFunction.apply(q, k, cos, sin, None, 1)

        monkey_patch.liger_rotary_pos_emb = rope
    getattr(monkey_patch, f"apply_liger_kernel_to_{case.model}")()


def _from_transformers(case: Case, size: Size) -> tuple[nn.Module, Batch]:
    wanted = {
        **dict.fromkeys(("hidden_size", "d_model"), size.width),
        **dict.fromkeys(("intermediate_size", "d_ff"), 2 * size.width),
        **dict.fromkeys(("head_dim", "d_kv"), size.width // size.heads),
        **dict.fromkeys(("num_hidden_layers", "num_decoder_layers"), size.depth),
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads // 2,
        "vocab_size": VOCABULARY,
        "image_size": size.pixels,
        "patch_size": PATCH,
        "pad_token_id": 0,
        "use_cache": False,
        # Every token goes to every expert, or rounding would send some to others.
        **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), EXPERTS),
        "moe_intermediate_size": size.width,
    }
    usual = transformers.AutoConfig.for_model(case.model)
    values = usual.to_dict()
    settings = {name: wanted[name] for name in wanted if name in {*values, *usual.attribute_map}}
    settings |= {name: 0.0 for name in values if "drop" in name and type(values[name]) is float}
    if case.task == "job":  # Liger's loss takes a chunk for each width in the vocabulary
        settings["vocab_size"] = 8 * size.width
    config = transformers.AutoConfig.for_model(case.model, **settings)
    kind = transformers.AutoModelForCausalLM if case.task == "job" else transformers.AutoModel
    model = kind.from_config(config)
    if case.task == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": _images(size)}
    batch = {"input_ids": torch.randint(3, VOCABULARY, (2, size.tokens))}
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(3, VOCABULARY, (2, size.tokens))
    if case.task == "job":
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] % 8 == 0, -100)
    return model, batch
