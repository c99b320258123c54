"""A program that we did not write: Hugging Face's Llama, patched by Liger, for a few steps."""

import pytest
import torch
from support import start_cold

import inductor_dedup
from inductor_dedup import testing

STEPS = 3


@pytest.fixture
def llama(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from liger_kernel.ops import LigerRopeFunction
    from liger_kernel.transformers import apply_liger_kernel_to_llama, monkey_patch

    def rope(q, k, cos, sin):  # without the wrapper that hides it from Dynamo
        return LigerRopeFunction.apply(q, k, cos, sin, None, 1)

    monkeypatch.setattr(monkey_patch, "liger_rotary_pos_emb", rope)
    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)  # RMSNorm, RoPE and SwiGLU
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
        attn_implementation="eager",
    )
    return lambda: transformers.LlamaForCausalLM(config)


def train(llama, device):
    start_cold()
    torch.manual_seed(0)
    model, tokens = llama().to(device), torch.randint(32, (1, 4), device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compiled, losses, gradients = torch.compile(model, fullgraph=True, dynamic=False), [], []
    with testing.record() as seen:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = compiled(tokens, labels=tokens).loss
            loss.backward()
            losses.append(loss.item())
            gradients.append({name: p.grad.clone() for name, p in model.named_parameters()})
            optimizer.step()
    return losses, gradients, seen


def test_losses_and_gradients_are_stocks(llama, device):
    stock_losses, stock_gradients, stock = train(llama, device)
    inductor_dedup.install(strict=True)
    losses, gradients, ours = train(llama, device)
    assert losses[0] > losses[1] > losses[2]
    torch.testing.assert_close(losses, stock_losses)
    torch.testing.assert_close(gradients, stock_gradients)
    assert ours.definitions == stock.definitions == [3, 3]  # forward and backward
    assert ours.launches == stock.launches
    assert ours.analyses == 6 < stock.analyses
