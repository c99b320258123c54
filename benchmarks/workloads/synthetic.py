"""Decoder models that spend their cold compile on user-defined Triton kernels.

Attention is a cudagraph-unsafe custom op, as in vLLM, so each layer ends a partition.
`opaque=True` hides every user kernel in a custom op that does no Triton work: its cold
compile is the floor that no kernel deduplication can go under.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

WIDTH = 512
HEADS = 4


@torch.library.custom_op("probe::attention", mutates_args=(), tags=(torch._C.Tag.cudagraph_unsafe,))
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = [t.reshape(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2) for t in (q, k, v)]
    out = F.scaled_dot_product_attention(*heads, is_causal=True)
    return out.transpose(1, 2).reshape(q.shape).contiguous()


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("probe::stand_in", mutates_args=())
def stand_in(x: Tensor, other: Tensor, columns: int) -> Tensor:
    return x.new_zeros(x.shape[0], columns)


@stand_in.register_fake
def _(x: Tensor, other: Tensor, columns: int) -> Tensor:
    return x.new_empty(x.shape[0], columns)


def make_kernels() -> tuple[Any, Any]:
    """Returns fresh kernel objects with the same source on every call."""

    @triton.jit
    def rms_norm(x, weight, out, n, eps, BLOCK: tl.constexpr):
        cols = tl.arange(0, BLOCK)
        at = tl.program_id(0) * n + cols
        row = tl.load(x + at, mask=cols < n, other=0.0).to(tl.float32)
        gain = tl.load(weight + cols, mask=cols < n)
        tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / n + eps) * gain, mask=cols < n)

    tiles = [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=4, num_stages=3)
        for m in (32, 64, 128)
        for n in (64, 128)
        for k in (32, 64)
    ]

    @triton.autotune(configs=tiles, key=["M", "N", "K"])
    @triton.jit
    def matmul(a, b, out, M, N, K, scale, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
        cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            inner = start + tl.arange(0, BK)
            left = tl.load(
                a + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0
            )
            right = tl.load(
                b + inner[:, None] * N + cols, mask=(inner[:, None] < K) & (cols < N), other=0.0
            )
            total = tl.dot(left, right, total)
        tl.store(out + rows * N + cols, total * scale, mask=(rows < M) & (cols < N))

    return rms_norm, matmul


def weight(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5)


class Layer(nn.Module):
    """Five user-kernel call sites: two norms and three autotuned matmuls."""

    def __init__(self, kernels: tuple[Any, Any], scale: float, opaque: bool) -> None:
        super().__init__()
        self.norm_kernel, self.matmul_kernel = kernels
        self.scale = scale
        self.opaque = opaque
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.qkv = weight(WIDTH, 3 * WIDTH)
        self.up = weight(WIDTH, 2 * WIDTH)
        self.down = weight(2 * WIDTH, WIDTH)

    def norm(self, x: Tensor) -> Tensor:
        if self.opaque:
            return stand_in(x, self.gain, WIDTH)
        out = torch.empty_like(x)
        self.norm_kernel[(x.shape[0],)](x, self.gain, out, WIDTH, 1e-6, BLOCK=WIDTH)
        return out

    def project(self, x: Tensor, w: Tensor, scale: float = 0.5) -> Tensor:
        m = x.shape[0]
        (k, n) = w.shape
        if self.opaque:
            return stand_in(x, w, n)
        out = x.new_empty(m, n)
        self.matmul_kernel[lambda c: (triton.cdiv(m, c["BM"]), triton.cdiv(n, c["BN"]))](
            x, w, out, m, n, k, scale
        )
        return out

    def forward(self, x: Tensor) -> Tensor:
        x = x + attention(*self.project(self.norm(x), self.qkv, self.scale).chunk(3, dim=1))
        return x + self.project(F.silu(self.project(self.norm(x), self.up)), self.down)


class LigerLayer(nn.Module):
    """A Qwen-VL-style layer on Liger's own RMSNorm, multimodal RoPE and SwiGLU kernels."""

    def __init__(self, tokens: int, opaque: bool) -> None:
        super().__init__()
        from liger_kernel.ops.qwen2vl_mrope import LigerQwen2VLMRopeFunction
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        self.rms_norm = LigerRMSNormFunction
        self.rope = LigerQwen2VLMRopeFunction
        self.swiglu = LigerSiLUMulFunction
        self.opaque = opaque
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.q, self.k, self.v, self.gate, self.up, self.down = (
            weight(WIDTH, WIDTH) for _ in range(6)
        )
        angles = torch.randn(3, 1, tokens, WIDTH // HEADS)  # a shorter input uses their start
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def norm(self, x: Tensor) -> Tensor:
        return (
            stand_in(x, self.gain, WIDTH)
            if self.opaque
            else self.rms_norm.apply(x, self.gain, 1e-6)
        )

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.opaque:
            return stand_in(q, k, WIDTH), k
        heads = [t.view(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2) for t in (q, k)]
        q, k = self.rope.apply(*heads, self.cos, self.sin, [16, 24, 24])
        return q.transpose(1, 2).reshape(-1, WIDTH), k.transpose(1, 2).reshape(-1, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        x = x + attention(*self.rotate(h @ self.q, h @ self.k), h @ self.v)
        h = self.norm(x)
        gate = h @ self.gate
        up = h @ self.up
        return (
            x
            + (stand_in(gate, up, WIDTH) if self.opaque else self.swiglu.apply(gate, up))
            @ self.down
        )


class FlaLayer(nn.Module):
    """A layer on flash-linear-attention's L2-norm (25 configs) and SwiGLU (30 configs)."""

    def __init__(self, opaque: bool) -> None:
        super().__init__()
        from fla.modules.activations import swiglu_fwd
        from fla.modules.l2norm import l2norm_fwd

        self.l2norm = l2norm_fwd
        self.swiglu = swiglu_fwd
        self.opaque = opaque
        self.q, self.k, self.v, self.gate, self.up, self.down = (
            weight(WIDTH, WIDTH) for _ in range(6)
        )

    def norm(self, x: Tensor) -> Tensor:
        if self.opaque:
            return stand_in(x, x, WIDTH)
        return self.l2norm(x.view(-1, WIDTH // HEADS))[0].view(-1, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + attention(self.norm(x @ self.q), self.norm(x @ self.k), x @ self.v)
        gate = x @ self.gate
        up = x @ self.up
        return (
            0.5 * x
            + 0.1
            * (stand_in(gate, up, WIDTH) if self.opaque else self.swiglu(gate, up))
            @ self.down
        )


class PlainLayer(Layer):
    """The decoder's layer in plain torch, with no user kernel in it."""

    def norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (WIDTH,), self.gain, 1e-6)

    def project(self, x: Tensor, w: Tensor, scale: float = 0.5) -> Tensor:
        return x @ w * scale


@dataclass(frozen=True)
class Workload:
    layers: int
    tokens: tuple[int, ...]  # one static graph for each, or one dynamic graph for all
    layer: Callable[[int, bool], nn.Module]  # (index, opaque)
    serving: str | None = None  # one of vLLM's ways to compile it, with a dynamic token count

    def build(
        self, device: str, dtype: torch.dtype, opaque: bool = False, layers: int | None = None
    ) -> tuple[nn.Sequential, list[Tensor]]:
        torch.manual_seed(0)
        model = nn.Sequential(*(self.layer(i, opaque) for i in range(layers or self.layers)))
        return model.to(device, dtype), [
            torch.randn(n, WIDTH).to(device, dtype) for n in self.tokens
        ]


SHARED = make_kernels()
WORKLOADS = {
    "decoder": Workload(32, (256,), lambda i, opaque: Layer(SHARED, 0.5, opaque)),
    "scalars": Workload(32, (256,), lambda i, opaque: Layer(SHARED, 1 / (i + 2), opaque)),
    "factory": Workload(16, (256,), lambda i, opaque: Layer(make_kernels(), 0.5, opaque)),
    "buckets": Workload(4, (8, 16, 32, 64, 128, 256), lambda i, opaque: Layer(SHARED, 0.5, opaque)),
    "liger": Workload(32, (256,), lambda i, opaque: LigerLayer(256, opaque)),
    "fla": Workload(8, (32, 64, 128, 256), lambda i, opaque: FlaLayer(opaque)),
    "vllm-graph": Workload(94, (256, 100), lambda i, opaque: LigerLayer(256, opaque), "graph"),
    "vllm-split": Workload(94, (256, 100), lambda i, opaque: LigerLayer(256, opaque), "split"),
    "spread": Workload(2, (32, 128, 512, 2048, 8192, 32768), lambda i, opaque: FlaLayer(opaque)),
    "plain": Workload(16, (256,), lambda i, opaque: PlainLayer(SHARED, 0.5, opaque)),
}
