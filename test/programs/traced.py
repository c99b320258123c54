"""One start of a small training job, or of one rank of it. Prints what it traced and computed.

It has what differs between real processes: addresses, and the order of a set of strings.
"""

import json
import keyword
import os

import torch
import torch.distributed as dist
from cases import Double
from torch.testing._internal.distributed.fake_pg import FakeStore

import inductor_dedup
from inductor_dedup import testing

KINDS = frozenset({"plain", "gated", "shifted", "scaled"})


class Layer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = Double.apply(x * self.gain)
        torch._dynamo.graph_break()
        is_known = self.kind in KINDS and KINDS.issuperset([self.kind])
        return x.sin() + dist.get_rank() if is_known and not keyword.iskeyword(self.kind) else x


def main():
    device = testing.enable()
    dist.init_process_group("fake", rank=int(os.environ["RANK"]), world_size=2, store=FakeStore())
    dist.new_group([0])  # which one rank is not in
    inductor_dedup.install(strict=True)
    model = torch.nn.Sequential(Layer("plain"), Layer("plain")).to(device)
    compiled = torch.compile(model)
    for size in (16, 24, 40):
        x = torch.linspace(-1, 1, size, device=device)
        results = [run(x) for run in (compiled, model)]
        gradients = [torch.autograd.grad(each.sum(), list(model.parameters())) for each in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True))
    frames = inductor_dedup.report().frames
    print(json.dumps([sum(getattr(f, n) for f in frames) for n in ("compiles", "reused")]))


if __name__ == "__main__":
    main()
