"""A layer that differs from the rest in one way, or cannot be shared, still computes the same."""

import functools

import pytest
import torch
import torch.nn.functional as F
from cases import STATIC, module, split
from stacks import (
    WIDTH,
    Bend,
    Layer,
    check,
    kept_apart,
    pieces,
    results,
    run_bend,
    stack,
    through,
    with_split,
)
from support import TORCH, start_cold
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import inductor_dedup
from inductor_dedup import FallbackWarning, testing

pytestmark = pytest.mark.usefixtures("installed")
DEPTH, ODD = 9, 4
SAME_NAME = """
    @triton.jit
    def bend(x, out, n, gain, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n) * gain - SHIFT, mask=at < n)
"""


class OtherBackward(Bend):
    @staticmethod
    def backward(ctx, grad):
        return run_bend(grad.contiguous(), 2 * ctx.gain, 0.0), None


class Within(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.layer = block, Layer()

    def forward(self, x):
        with self.block():
            return self.layer(x)


class Rewired(Layer):
    def forward(self, x):
        bent = self.first(x)
        return bent + F.linear(self.middle(F.linear(bent, self.up)), self.down)


def edited(change):
    layer = Layer()
    change(layer)
    return layer


def other_kernel(device):
    kernel = module(SAME_NAME).bend
    return Layer(first=lambda x: run_bend(x, kernel=kernel))


def plain_kernel(**given):
    return Layer(first=lambda x: run_bend(x, **given))


# Each gives the odd layer. Those with a kernel of their own are compared with `plain_kernel`.
IN_TRAINING = {
    "op": lambda _: Layer(torch.sin),
    "scalar": lambda _: Layer(first=lambda x: Bend.apply(x, 0.75)),
    "backward": lambda _: Layer(first=lambda x: OtherBackward.apply(x, 0.5)),
    "wiring": lambda _: Rewired(),
    "strides": lambda _: edited(lambda m: setattr(m, "up", nn.Parameter(m.up.detach().t()))),
    "tied weights": lambda _: edited(lambda m: setattr(m, "up", m.down)),
    "frozen": lambda _: edited(lambda m: m.up.requires_grad_(False)),
    "autocast": lambda device: Within(lambda: torch.autocast(device, torch.float16)),
}
IN_INFERENCE = {
    "constexpr": lambda _: plain_kernel(shift=0.5),
    "kernel body": other_kernel,
    "in place": lambda _: Layer(first=lambda x: run_bend(x, out=x)),
}


@pytest.mark.parametrize("way", IN_TRAINING)
def test_one_layer_differs_in_training(device, way):
    layers = stack(device, lambda i: IN_TRAINING[way](device) if i == ODD else Layer(), DEPTH)
    check(layers, train=True, tolerance=3e-3 if way == "autocast" else 1e-4)
    assert pieces() == (8, 1)


@pytest.mark.parametrize("way", IN_INFERENCE)
def test_one_layer_differs_in_inference(device, way):
    check(stack(device, lambda i: IN_INFERENCE[way](device) if i == ODD else plain_kernel(), DEPTH))
    assert pieces() == (7 if way == "in place" else 8, 1)  # it writes the layer before's result


def test_one_layer_gives_attention_another_view(device):
    def middle(x, turned):
        squares = x.view(-1, 4, 4)
        return split(squares.transpose(1, 2) if turned else squares[:]).tanh().sum(2).repeat(1, 4)

    check(stack(device, lambda i: Layer(functools.partial(middle, turned=i == 3)), depth=7))
    assert pieces() == (5, 1)  # of six stretches, the one after the turn reads other strides


def test_constants_that_python_finds_equal(device):
    def layer(index):
        zero = -0.0 if index == ODD else 0.0
        return Layer(lambda x: x.tanh() * (1 / torch.full_like(x, zero)).clamp(-1, 1))

    check(stack(device, layer, DEPTH))
    assert pieces() == (8, 1)
    assert kept_apart() == {"full_like: its argument 1 differs": 1}


def test_frozen_layers_come_first(device):
    layers = stack(device, depth=DEPTH)

    def fn(x):
        with torch.no_grad():
            frozen = through(layers[:ODD])(x)
        return through(layers[ODD:])(frozen + x)

    check(layers, train=True, fn=fn)
    assert pieces() == (7, 2)  # the first frozen layer has another input, and the last one fuses


def test_a_weight_that_is_not_aligned(device):
    layers = stack(device, depth=DEPTH)
    memory = torch.randn(WIDTH * WIDTH + 1, device=device) / 8
    layers[ODD].up = nn.Parameter(memory[1:].view(WIDTH, WIDTH))
    check(layers)
    assert pieces() == (8, 1)
    assert kept_apart() == {"a repeated layer: an input is not aligned": 1}


class Caching(Layer):
    """Writes a buffer of its own between two runs of shareable work."""

    def __init__(self):
        super().__init__()
        self.inner = Layer()
        self.register_buffer("cache", torch.zeros(4, WIDTH))

    def forward(self, x):
        x = self.inner(x)
        run_bend(x, out=self.cache)
        return super().forward(x + self.cache)


def test_layers_that_write_their_buffers(device):
    check(stack(device, lambda _: Caching()))
    assert pieces()[1] == 1
    assert kept_apart() == {"bend: it writes a tensor from outside": 6}


def test_a_write_that_only_tracing_shows(device):
    class Normed(Layer):
        def __init__(self):
            super().__init__()
            self.middle = nn.BatchNorm1d(WIDTH)
            self.middle.num_batches_tracked = None

    check(stack(device, lambda _: Normed()), train=True, tolerance=1e-3)
    assert pieces() == (0, 0)
    assert kept_apart() == {"a repeated layer: it writes one of its inputs": 6}


def test_a_shared_tensor_that_is_written_between_layers(device):
    def masked(x):
        heads = x.view(1, 1, *x.shape)
        return F.scaled_dot_product_attention(heads, heads, heads, holder.mask > 0.3).view(x.shape)

    holder = layers = stack(device, lambda _: Layer(masked), depth=8)
    holder.register_buffer("mask", torch.eye(4, device=device))

    def fn(x):
        for index, layer in enumerate(layers):
            if index == ODD:
                run_bend(holder.mask, 1.0, 0.5, out=holder.mask)
            x = layer(x)
        return x

    check(layers, fn=fn)
    assert pieces() == (8, 1)


@pytest.mark.parametrize("train", [False, True])
def test_random_numbers_are_stocks(device, train):
    if TORCH < (2, 10) and device != "cuda":
        pytest.skip("this torch asks the driver for random seeds as it compiles")

    def layer(_):
        return nn.Sequential(Layer(lambda x: F.dropout(x, 0.5)), Layer())

    def run():
        start_cold()
        with testing.record():
            return results(torch.compile(through(layers), **STATIC), layers, 4, train=train)

    layers = stack(device, layer)
    ours = run()
    assert pieces() == (6, 1)
    assert kept_apart() == {"dropout: it draws random numbers": 6}
    inductor_dedup.uninstall()
    torch.testing.assert_close(ours, run())


def test_a_hook_on_a_tensor_between_layers_still_runs(device):
    layers = stack(device, depth=DEPTH)

    def fn(x):
        middle = through(layers[:ODD])(x)
        middle.register_hook(lambda grad: 2 * grad)
        return through(layers[ODD:])(middle)

    check(layers, train=True, fn=fn, fullgraph=False)


def test_hidden_states_that_are_returned_too(device):
    layers = stack(device)

    def fn(x):
        states = [x := layer(x) for layer in layers]
        return torch.cat([state[:, 1:4] for state in states], dim=1)

    check(layers, train=True, fn=fn)
    assert pieces() == (5, 1)  # the last one fuses with `cat`


def test_a_result_that_gets_no_gradient(device):
    """Its weights get None, which an optimiser treats otherwise than zeros."""
    layers = stack(device, lambda _: nn.ModuleList([Layer(), nn.Linear(WIDTH, WIDTH)]))

    def fn(x):
        sides = []
        for layer, side in layers:
            sides.append(side(Bend.apply(x, 0.5)))
            x = layer(x)
        return x + torch.stack([run_bend(side) for side in sides]).sum(0)

    check(layers, train=True, fn=fn)
    why = "the whole graph: a result of a layer needs a gradient, and is given none"
    assert (pieces(), kept_apart()) == ((0, 0), {why: 1})


def test_a_kernel_writes_a_layers_input_before_the_backward_pass(device):
    """Autograd saves the result of `exp`, which a partitioner may prefer to compute again."""

    class Exponential(Layer):
        def forward(self, x):
            return Bend.apply(Bend.apply(x.exp(), 0.1) @ self.up @ self.down, 0.5)

    layers = stack(device, lambda _: Exponential())

    def fn(x):
        start = Bend.apply(x, 0.5)
        out = through(layers[1:])(second := layers[0](start))
        run_bend(out, out=second)
        return out + second.detach()

    check(layers, train=True, fn=fn)
    why = "the whole graph: a tensor of a layer is written before its backward pass"
    assert (pieces(), kept_apart()) == ((0, 0), {why: 1})


def test_selective_checkpointing_is_left_to_stock(device):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    layers = stack(device)
    calls = [
        lambda x, f=f: checkpoint(f, x, use_reentrant=False, context_fn=contexts) for f in layers
    ]

    def fn(x):
        return through(calls if torch.compiler.is_compiling() else layers)(x)

    check(layers, train=True, fn=fn)
    assert pieces() == (0, 0)


def test_a_custom_pass_sees_the_whole_graph(device):
    matmuls = []

    def count(graph):
        matmuls.append(sum("mm" in str(node.target) for node in graph.nodes))

    check(stack(device), options={"post_grad_custom_pre_pass": count})
    assert matmuls == [12]
    why = "the whole graph: a custom pass might match nodes on both sides of a cut"
    assert kept_apart() == {why: 1}


def as_vllms(function):
    """A pass that is trusted as vLLM's own are, which allows cuts at partitions."""
    members = {"__call__": staticmethod(function), "uuid": lambda _: None, "passes": []}
    return type("Manager", (CustomGraphPass,), {**members, "__module__": "vllm.passes"})()


def partitioned(device):
    return stack(device, lambda _: Layer(with_split), depth=7)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("by", ["dce", "post_grad_custom_post_pass"])
def test_removing_dead_code_leaves_a_layers_launches(device, by, train):
    value = by == "dce" or as_vllms(lambda graph: graph.eliminate_dead_code())
    with torch._inductor.config.patch({by: value}):
        check(partitioned(device), train=train)
    assert pieces() == (6, 1)


def writes_an_input(graph):
    given = graph.find_nodes(op="placeholder")[0], graph.output_node().args[0][0]
    with graph.inserting_before(graph.output_node()):
        if not graph.find_nodes(op="call_function", target=torch.ops.cases.split.default):
            graph.call_function(torch.ops.aten.copy_.default, given).meta = dict(given[0].meta)


def removes_inner_launches(graph):
    for inner in graph.owning_module.children():
        for node in [node for node in inner.graph.nodes if "mutation" in str(node.target)]:
            inner.graph.erase_node(node)


@pytest.mark.parametrize(
    ("function", "why"), [(writes_an_input, "write one"), (removes_inner_launches, "has changed")]
)
def test_a_pass_that_spoils_a_shared_layer_costs_only_time(device, function, why):
    inductor_dedup.install(strict=False)
    with pytest.warns(FallbackWarning, match=why):
        check(partitioned(device), options={"post_grad_custom_post_pass": as_vllms(function)})


def test_a_users_error_in_a_layer_is_stocks(device):
    class Broken(Bend):
        @staticmethod
        def backward(ctx, grad):
            return grad[:, :3], None

    def error():
        start_cold()
        with pytest.raises(Exception, match="invalid gradient") as caught:
            results(torch.compile(through(layers), **STATIC), layers, 4, train=True)
        return caught.type, str(caught.value).splitlines()[:2]

    layers = stack(device, lambda _: Layer(first=lambda x: Broken.apply(x, 0.5)))
    ours = error()
    inductor_dedup.uninstall()
    assert ours == error()


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "moved",
    [
        "torch._inductor.utils.get_first_incompatible_cudagraph_node",  # which tracing a piece uses
        "torch._inductor.graph.SubgraphLowering",  # which lowering one uses
    ],
)
def test_a_torch_that_has_changed_costs_only_time(device, monkeypatch, moved, train):
    inductor_dedup.install(strict=False)
    monkeypatch.delattr(moved)
    with pytest.warns(FallbackWarning, match="layers fell back") as warned:
        check(stack(device), train=train)
    assert [w.category for w in warned].count(FallbackWarning) == 1
    assert list(inductor_dedup.report().fallbacks) == ["layers"]
