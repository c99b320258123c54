"""Layers that are the same are compiled once, and compute what they did."""

import functools
import re

import pytest
import torch
import triton
from cases import module, split
from stacks import (
    WIDTH,
    Bend,
    Layer,
    attend,
    bend,
    check,
    kept_apart,
    pieces,
    run_bend,
    stack,
    through,
    with_split,
)
from support import TORCH, restart, stable, start_cold
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils.checkpoint import checkpoint

import inductor_dedup
from inductor_dedup.reporting import observer

pytestmark = pytest.mark.usefixtures("installed")
both = pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])


def count(pattern, seen):
    """How often each generated module has a line of code with `pattern`."""
    return [len(re.findall(rf"(?m)^[^#\n]*{pattern}", text)) for text in seen.modules]


def as_stock(layers, **settings):
    start_cold()
    inductor_dedup.install(disable="layers")
    return check(layers, **settings)


@both
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_stack_is_one_piece(device, train, dynamic):
    seen = check(stack(device), train=train, dynamic=None, rows=(5, 7) if dynamic else (4,))
    assert pieces() == (6, 1)
    assert count(r"bend_\d\.run\(", seen) == [1] * (1 + train)
    assert count(r"= repeated_layer_0\(", seen) == [6] * (1 + train)


@both
def test_a_step_launches_the_kernels_that_it_did(device, train):
    layers = stack(device, lambda _: Layer(attend))
    ours, stock = check(layers, train=train), as_stock(layers, train=train)
    assert pieces() == (6, 1)
    assert [each.kernel for each in ours.launches].count("bend") == 6 * (1 + train)
    assert len(ours.launches) <= len(stock.launches)
    assert count(r"bend_\d\.run\(", stock) == [6] * (1 + train)


@both
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_partitions_stay_as_they_are_and_share_the_piece(device, train, dynamic):
    layers = stack(device, lambda _: Layer(with_split))
    settings = {"train": train, "mode": "reduce-overhead", "dynamic": dynamic, "rows": (4, 4, 4)}
    ours = check(layers, **settings)
    assert pieces() == (5, 1)
    assert kept_apart() == {"split: it cannot be captured in a CUDA graph": 6}
    assert count("def repeated_layer", ours) == [1] * (1 + train)
    assert count(r"= torch.ops.cases.split", ours) == [6] * (1 + train)
    stock = as_stock(layers, **settings)
    assert count("def partition_", ours) == count("def partition_", stock) == [7] * (1 + train)


@pytest.mark.parametrize(("train", "whole"), [(True, True), (False, False)])
def test_the_views_that_lead_to_attention_are_part_of_the_piece(device, train, whole):
    def middle(x):
        halves = x.view(-1, 2, WIDTH // 2).transpose(0, 1)
        given = halves.permute(1, 0, 2) if whole else halves[:1].transpose(0, 1).expand(-1, 2, -1)
        return split(given).reshape(x.shape).tanh()

    graphs = []

    def keep(gm, *args, **kwargs):
        graphs.append([node.target for node in gm.graph.nodes])
        return compile_fx_inner(gm, *args, **kwargs)

    layers = stack(device, lambda _: Layer(middle))
    backend = functools.partial(compile_fx, inner_compile=keep)
    check(layers, train=train, backend=backend, mode=None, dynamic=None, rows=(5, 7))
    assert pieces() == (5, 1)
    outside = (2 if whole else 14) + (TORCH < (2, 10))
    assert graphs[0].count(torch.ops.aten.permute.default) == outside


@both
def test_kinds_of_layer_that_alternate(device, train):
    kinds = [torch.tanh, torch.tanh, torch.sin]
    check(stack(device, lambda i: Layer(kinds[i % 3]), depth=9), train=train)
    assert pieces() == (9, 2)


@pytest.mark.parametrize("odd", [0, 7], ids=["first", "last"])
def test_one_end_differs(device, odd):
    check(stack(device, lambda i: Layer(torch.sin if i == odd else torch.tanh), depth=8))
    assert pieces() == (7, 1)


def test_kernels_from_a_factory(device):
    def layer(_):
        kernel = triton.jit(bend.fn)
        return Layer(first=lambda x: run_bend(x, kernel=kernel))

    check(stack(device, layer))
    assert pieces() == (6, 1)


def test_layers_that_differ_in_a_runtime_scalar(device):
    check(stack(device, lambda i: Layer(first=lambda x: run_bend(x, 1 / (i + 2))), depth=8))
    assert pieces() == (8, 1)
    assert kept_apart() == {"bend: its constant gain differs": 6}  # of those within the stack


@torch.library.custom_op("stacks::named", mutates_args=["out"], tags=[torch.Tag.cudagraph_unsafe])
def named(x: torch.Tensor, out: torch.Tensor, name: str) -> None:
    out.copy_(x * (1 + int(name) / 8))


def test_attention_that_takes_its_layers_name_and_writes_its_output(device):
    def attention(x, name):
        out = torch.empty_like(x)
        run_bend(x[:, :], out=x)  # as RoPE does, after the allocation
        named(x, out, name)
        return out

    layers = stack(device, lambda i: Layer(lambda x: attention(x, str(i))))
    check(layers, mode="reduce-overhead")
    assert pieces() == (5, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    layers = stack(device)
    calls = [lambda x, f=layer: checkpoint(f, x, use_reentrant=False) for layer in layers]
    compiled = [lambda x, f=layer: checkpoint(f, x, use_reentrant=reentrant) for layer in layers]

    def fn(x):
        return through(compiled if torch.compiler.is_compiling() else calls)(x)

    ours = check(layers, train=True, fn=fn)
    assert pieces() == (6, 1)
    stock = as_stock(layers, train=True, fn=fn)
    bends = [[each.kernel for each in seen.launches].count("bend") for seen in (ours, stock)]
    assert bends[0] == bends[1]


def test_attention_is_recomputed_in_a_checkpoint(device):
    layers = stack(device, lambda _: Layer(attend))
    calls = [lambda x, f=layer: checkpoint(f, x, use_reentrant=False) for layer in layers]
    check(layers, train=True, fn=through(calls))
    assert pieces() == (6, 1)


@both
def test_autocast_that_starts_inside_the_graph(device, train):
    layers = stack(device)

    def fn(x):
        with torch.autocast(device, torch.float16):
            return through(layers)(x)

    check(layers, train=train, fn=fn, tolerance=1e-2)
    assert pieces() == (6, 1)


def test_a_mask_that_all_layers_share_is_prepared_once(device):
    def masked(x, mask):
        heads = x.view(1, -1, 2, WIDTH // 2).transpose(1, 2)
        out = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)
        return out.transpose(1, 2).reshape(x.shape)

    mask = torch.ones(4, 4, dtype=torch.bool, device=device).tril()
    seen = check(stack(device, lambda _: Layer(lambda x: masked(x, mask))))
    assert pieces() == (6, 1)
    body = re.search(r"(?s)def repeated_layer_0.*?return", seen.modules[0])[0]
    assert "where" in seen.modules[0] and not re.search(r"where\w*\.run", body)


def test_kernels_inside_a_triton_op(device):
    source = """
        import torch
        from stacks import bend, run_bend

        @torch.library.triton_op("stacks::bent", mutates_args=())
        def bent(x: torch.Tensor) -> torch.Tensor:
            return run_bend(x, kernel=torch.library.wrap_triton(bend))
    """
    op = module(source).bent
    seen = check(stack(device, lambda _: Layer(first=op)))
    assert pieces() == (6, 1)
    assert count(r"bend_\d\.run\(", seen) == [1]


@both
def test_a_second_process_finds_the_graph_in_the_cache(device, train):
    layers = stack(device)
    check(layers, train=train)
    restart()
    torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
    start_cold()
    check(layers, train=train)
    restart()
    torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
    counters.clear()
    check(layers, train=train)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1 + train
    assert counters["inductor"]["fxgraph_cache_miss"] == 0


def test_a_short_stack_is_left_as_it_is(device):
    layers = stack(device, depth=3)
    ours = check(layers)
    assert pieces() == (0, 0)
    assert count(r"bend_\d\.run\(", ours) == [3]


def normed(x):
    return torch.nn.functional.layer_norm(x, x.shape[1:])


def test_a_model_without_kernels_only_when_asked(device):
    layers = stack(device, lambda _: Layer(attend, first=normed))
    ours = check(layers)
    assert pieces() == (0, 0)
    inductor_dedup.install(layers="all")
    restart()  # the cache holds the graph that was compiled whole
    check(layers)
    assert pieces() == (5, 1)
    inductor_dedup.uninstall()
    start_cold()
    assert list(map(stable, check(layers).modules)) == list(map(stable, ours.modules))


def test_the_flag_turns_it_off_for_one_compile(device):
    seen = check(stack(device), options={"dedup_user_triton_kernels": False})
    assert pieces() == (0, 0)
    assert count("repeated_layer", seen) == [0]


def test_no_cut_separates_what_inductor_fuses(device):
    """Here each layer ends with a product that fuses with the sum at the start of the next."""

    class Fused(Layer):
        def forward(self, x):
            return Bend.apply(split(Bend.apply((x + 1) @ self.up, 0.5).sin() @ self.down), 0.5) * 2

    layers = stack(device, lambda _: Fused(), depth=8)
    ours, stock = check(layers), as_stock(layers)
    assert pieces() == (7, 1)
    assert len(ours.launches) == len(stock.launches)


def test_the_report_says_it(device):
    check(stack(device, lambda _: Layer(with_split)))
    report = inductor_dedup.report()
    assert "Repeated layers: 5 pieces found, 1 compiled." in str(report)
    assert "Not shared (6x), split: it cannot be captured in a CUDA graph." in str(report)
    assert report.to_dict()["layers"] == {"found": 5, "compiled": 1}


def test_a_long_chain_of_views_that_each_read_two(device):
    """Walking it afresh from every user would take 2**300 steps, and recursing would overflow."""
    layers = stack(device, depth=8)

    def fn(x):
        first, second = x, x + 1
        for _ in range(300):
            first = first.view_as(second)
            second = second.view_as(first)
        return through(layers)(first) + second

    check(layers, fn=fn)
    assert pieces() == (6, 1)


def test_the_report_is_logged_for_a_graph_without_user_kernels(device, monkeypatch):
    lines = []
    monkeypatch.setattr(observer.log, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(observer.log, "handle", lambda record: lines.append(record.getMessage()))
    inductor_dedup.install(strict=True, layers="all")
    check(stack(device, lambda _: Layer(attend, first=normed), depth=7))
    (line,) = lines
    assert "Repeated layers: 6 pieces found, 1 compiled." in line
