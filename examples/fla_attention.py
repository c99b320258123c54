"""Calls one of flash-linear-attention's kernels for prompts of several lengths, with no compile.

Start it with `inductor-dedup run examples/fla_attention.py`.
"""

import torch
from fla.ops.simple_gla import chunk_simple_gla

torch.manual_seed(0)
for length in (128, 1024):
    q, k, v = torch.randn(3, 1, length, 4, 64, dtype=torch.bfloat16, device="cuda")
    out, _ = chunk_simple_gla(q, k, v)
    scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()).tril() / 64**0.5
    wanted = torch.einsum("bhts,bshd->bthd", scores, v.float())
    print(f"{length} tokens: an error of {(out - wanted).norm() / wanted.norm():.4f}")
