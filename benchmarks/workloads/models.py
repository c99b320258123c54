"""Models that others wrote, with random weights, set up and compiled as their users would.

Each library is imported only by the workloads that use it, at the release in `catalogue.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

HEAD = 128


@dataclass(frozen=True)
class Size:
    width: int
    vocabulary: int
    tokens: int  # in each of two sequences

    @property
    def heads(self) -> int:
        return self.width // HEAD

    def config(self, layers: int) -> dict[str, Any]:
        return {
            "hidden_size": self.width,
            "num_hidden_layers": layers,
            "vocab_size": self.vocabulary,
            "use_cache": False,
        }


STAND_IN = Size(256, 512, 128)


def _qwen_config(size: Size, layers: int) -> dict[str, Any]:
    return {
        **size.config(layers),
        "intermediate_size": 3 * size.width,
        "head_dim": HEAD,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads // 2,
    }


def qwen3(size: Size, layers: int) -> nn.Module:
    """Qwen3 with Liger's default patches, which break the graph in every layer."""
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3()
    config = transformers.Qwen3Config(**_qwen_config(size, layers))
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(size: Size, layers: int) -> nn.Module:
    """Llama's decoder on Liger's RMSNorm, SwiGLU and RoPE, which Dynamo traces as one graph."""
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    modeling_llama.LlamaRMSNorm = LigerRMSNorm
    modeling_llama.LlamaMLP = LigerSwiGLUMLP
    modeling_llama.apply_rotary_pos_emb = liger_rotary_pos_emb
    config = modeling_llama.LlamaConfig(
        **size.config(layers),
        intermediate_size=2 * size.width,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
    )
    return modeling_llama.LlamaModel(config)


def _fla_config(size: Size, layers: int) -> dict[str, Any]:
    # The fused loss asserts that its input is a CUDA tensor, which the stand-in's are not.
    return {**size.config(layers), "fuse_cross_entropy": size is not STAND_IN}


def gated_deltanet(size: Size, layers: int) -> nn.Module:
    """flash-linear-attention's own model. It hides most of its kernels from torch.compile."""
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

    heads = {"num_heads": size.heads, "head_dim": HEAD, "expand_v": 1}
    return GatedDeltaNetForCausalLM(GatedDeltaNetConfig(**_fla_config(size, layers), **heads))


def gla(size: Size, layers: int) -> nn.Module:
    """flash-linear-attention's gated linear attention."""
    from fla.models import GLAConfig, GLAForCausalLM

    return GLAForCausalLM(GLAConfig(**_fla_config(size, layers), num_heads=size.heads // 2))


def qwen3_next(size: Size, layers: int) -> nn.Module:
    """Qwen3-Next with dense MLPs. Its linear attention runs on flash-linear-attention's kernels."""
    import fla.ops.gated_delta_rule  # noqa: F401  transformers would hide a failure to import it
    import transformers
    from transformers.integrations import hub_kernels

    # On torch 2.11, is_exporting() is true under torch.compile too. transformers then drops the
    # kernels for its plain-torch reference, whose unrolled loops take many minutes to compile.
    hub_kernels.is_torchdynamo_exporting = lambda: False
    config = transformers.Qwen3NextConfig(
        **_qwen_config(size, layers),
        linear_num_key_heads=size.heads // 2,
        linear_num_value_heads=size.heads,
        mlp_only_layers=list(range(layers)),
    )
    return transformers.Qwen3NextForCausalLM(config)


def infer(run: Any, ids: Tensor) -> Tensor:
    """The logits, or the last hidden state of a model with no head."""
    with torch.no_grad():
        return run(input_ids=ids)[0]


def train(run: Any, ids: Tensor) -> None:
    """Forward and backward through the model's own loss, whose value is not compared.

    Compiled by stock torch 2.11, Liger's loss sums uninitialised memory for each ignored label,
    and the last label of a sequence is always ignored. The gradients do not depend on that sum.
    """
    run(input_ids=ids, labels=ids).loss.backward()


def train_without_head(run: Any, ids: Tensor) -> Tensor:
    """Forward and backward for a model that has no loss of its own."""
    hidden = run(input_ids=ids).last_hidden_state
    kept = hidden.detach().clone()
    # Half of each row: a whole one has just been normalised, so its gradient is rounding noise.
    hidden[..., ::2].float().square().mean().backward()
    return kept


@dataclass(frozen=True)
class Model:
    make: Callable[[Size, int], nn.Module]
    layers: int
    step: Callable[[Any, Tensor], Tensor | None] = infer
    size: Size = Size(1024, 32000, 1024)
    settings: dict[str, Any] = field(default_factory=dict)  # for torch.compile

    def build(self, device: str, dtype: torch.dtype, layers: int | None) -> tuple[Any, Tensor]:
        size = self.size if device == "cuda" else STAND_IN
        if device != "cuda":
            torch.cuda.device_count = lambda: 1  # fla picks its H100 configs only if it sees one
        torch.manual_seed(0)
        with torch.device(device):
            model = self.make(size, layers or self.layers)
        ids = torch.randint(size.vocabulary, (2, size.tokens), device=device)
        return model.to(dtype).train(self.step is not infer), ids


def some_gradients(model: Any) -> list[Tensor]:
    """Those of the first matrix in the first layer and in the last. Inference has none."""
    layers = model.base_model.layers
    matrices = [next(p for p in layers[i].parameters() if p.ndim == 2) for i in (0, -1)]
    return [matrix.grad for matrix in matrices] if model.training else []


_LLAMA = {"size": Size(1024, 1024, 512), "settings": {"mode": "reduce-overhead", "dynamic": False}}
MODELS = {
    "qwen3": Model(qwen3, 28),
    "qwen3-train": Model(qwen3, 28, train),
    "llama": Model(llama, 32, **_LLAMA),
    "llama-train": Model(llama, 16, train_without_head, **_LLAMA),
    "gated-deltanet": Model(gated_deltanet, 12),
    "qwen3-next": Model(qwen3_next, 12),
    "gla-train": Model(gla, 12, train),
}
