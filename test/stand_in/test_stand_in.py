"""With stock PyTorch alone, the stand-in gives what a GPU would. Otherwise it hides our faults."""

import torch
import torch.nn.functional as F
from cases import STATIC
from stacks import Layer, attend, check, stack
from torch.utils.checkpoint import checkpoint

from inductor_dedup import testing


def test_the_gradient_of_a_bfloat16_embedding(device):
    weight = torch.zeros(4, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    tokens = torch.tensor([1, 3, 1, 1], device=device)
    with testing.record():
        torch.compile(F.embedding, **STATIC)(tokens, weight).mul(0.5).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 1.5, 0, 0.5]


def test_checkpointed_attention(device):
    layers = stack(device, lambda _: Layer(attend), depth=1)
    check(layers, train=True, fn=lambda x: checkpoint(layers[0], x, use_reentrant=False))
