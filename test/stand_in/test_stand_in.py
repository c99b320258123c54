"""With stock PyTorch alone, the stand-in gives what a GPU would. Otherwise it hides our faults."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from cases import STATIC
from processes import python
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


def test_a_backward_pass_after_a_compile_in_a_thread_that_has_ended(tmp_path):
    code = """
        import threading, time, torch
        from inductor_dedup import testing

        x = torch.ones(2, device=testing.enable(), requires_grad=True)
        thread = threading.Thread(target=torch.compile(torch.sin, backend="eager"), args=[x])
        thread.start()
        thread.join()
        time.sleep(0.5)  # a thread frees what is its own after it is joined
        (3 * x).sum().backward()
        print(x.grad.tolist())
    """
    assert python(code, folder=tmp_path).stdout.strip() == "[3.0, 3.0]"


@triton.jit
def add_rows(out, value, rows):
    row = tl.arange(0, 1)[:, None]
    tl.atomic_add(out + 8 * row + tl.arange(0, 8)[None, :], value, row < rows)


def test_an_atomic_whose_mask_and_value_are_broadcast(device):
    """As in an embedding's gradient, once Inductor has fused it with a norm's."""
    out = torch.zeros(8, device=device)
    add_rows[(1,)](out, 3.0, 2)
    assert out.tolist() == [3.0] * 8
