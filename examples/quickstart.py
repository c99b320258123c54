import torch
import triton
import triton.language as tl

import inductor_dedup

inductor_dedup.install()  # before the first compile


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256, 512)], key=["n"])
@triton.jit
def scale(x, out, n, gain, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * gain, mask=at < n)


@torch.compile
def model(x):
    for layer in range(16):
        out = torch.empty_like(x)
        scale[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, out, 1000, 1 + layer / 8)
        x = out.tanh()
    return x


print(model(torch.ones(1000, device="cuda"))[0].item())
print(inductor_dedup.report())  # 16 call sites, 1 definition, 1 tuning
