"""Shared layers under DDP and FSDP2, on a process group of one rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from cases import STATIC
from stacks import WIDTH, Layer, check, kept_apart, pieces, stack
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from inductor_dedup import testing

pytestmark = pytest.mark.usefixtures("installed", "process_group")


@pytest.fixture
def process_group(device):
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def test_slices_of_a_sharded_input_leave_its_graph_whole(device):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    sharded = DTensor.from_local(2 * x, init_device_mesh(device, (1,)), [Shard(0)])
    halves = torch.compile(lambda d: ((local := d.to_local())[:2], local[2:]), fullgraph=True)
    first, second = halves(sharded)
    (first.sum() + 3 * second.sum()).backward()
    assert x.grad[:, 0].tolist() == [2, 2, 6, 6]


def two_blocks(device):
    return Block(stack(device, lambda _: Block(Layer() for _ in range(6)), depth=2))


class Block(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def trained(model, run, device):
    """The weights after two steps."""
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, WIDTH, device=device)
    with testing.record():
        for _ in range(2):
            optimizer.zero_grad()
            run(x.clone().requires_grad_()).square().mean().backward()
            optimizer.step()
    return [getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters()]


def test_ddp_shares_within_each_bucket(device, monkeypatch):
    model = two_blocks(device)
    expected = trained(reference := copy.deepcopy(model), reference, device)
    bucket = 12 * WIDTH * WIDTH * 4  # the bytes of one block
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", bucket)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket / 2**20)
    got = trained(model, torch.compile(wrapped, dynamic=False), device)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert pieces() == (11, 2)  # a bucket ends at a weight, in the middle of a layer


def test_fsdp2_shares_within_each_unit(device):
    model = two_blocks(device)
    expected = trained(reference := copy.deepcopy(model), reference, device)
    for block in model.layers:
        block.forward = torch.compile(block.forward, **STATIC)
        fully_shard(block, mesh=init_device_mesh(device, (1,)))
    fully_shard(model, mesh=init_device_mesh(device, (1,)))
    torch.testing.assert_close(trained(model, model, device), expected, rtol=1e-4, atol=1e-4)
    assert pieces() == (6, 1)  # the second block runs the first one's graph


def test_a_collective_stays_between_the_pieces(device):
    def reduced(x):
        return collectives.all_reduce(x, "sum", dist.group.WORLD).tanh()

    check(stack(device, lambda _: Layer(reduced), depth=7))
    assert pieces() == (6, 1)
    assert kept_apart()["all_reduce: it is a collective"] == 7
