"""Code that only launches kernels is not compiled again for each length."""

import functools

import pytest
import torch
from cases import launch, launch_tuned, ramp, scale
from support import autotuned
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import inductor_dedup
from inductor_dedup import testing

pytestmark = pytest.mark.usefixtures("installed")
LENGTHS = (8, 12, 16, 20)
CHUNK = 4


def doubled(x):
    return launch(scale, x.flatten(), 2.0).view(x.shape)


def in_chunks(x, weight):
    """Gives `2 * x @ weight`, with a launch for each chunk of rows."""
    out = x.new_empty(len(x), weight.shape[1])
    for start in range(0, len(x), CHUNK):
        out[start : start + CHUNK] = doubled(x[start : start + CHUNK] @ weight)
    return out


def decorated(forward):
    @functools.wraps(forward)
    def wrapper(ctx, x, *args):
        return forward(ctx, x.contiguous(), *args)

    return wrapper


class Base(torch.autograd.Function):
    """Each of these gives `2 * x @ weight`."""

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return doubled(upstream @ weight.t()), doubled(x.t() @ upstream)


class Broken(Base):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        one = (x[0, 0] == x[0, 0]).item()
        return in_chunks(x, weight) / one


class Decorated(Base):
    @staticmethod
    @decorated
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        out = doubled(x @ weight)
        return out if (x[0, 0] == x[0, 0]).item() else -out


class BrokenInTheLoop(Base):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.cat([doubled(rows @ weight) for rows in x.split(CHUNK) if rows.any().item()])


class Whole(Base):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return in_chunks(x, weight)


class MuchToFuse(Base):
    @staticmethod
    @decorated
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        one = (x[0, 0] == x[0, 0]).item()
        for _ in range(8):
            x = (x + 1) - 1
        return in_chunks(x, weight) / one


class NoKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        one = (x[0, 0] == x[0, 0]).item()
        return torch.cat([2 * rows @ weight for rows in x.split(CHUNK)]) / one

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return 2 * upstream @ weight.t(), 2 * x.t() @ upstream


def graphs_after_each(fn, device, lengths=LENGTHS, *, train=True, **options):
    """Compares `fn` with `2 * x @ weight`, and gives the number of graphs after each length."""
    compiled = torch.compile(fn, **{"backend": "aot_eager", **options})
    before = counters["stats"]["unique_graphs"]
    graphs = []
    for length in lengths:
        x = ramp(length * 8, device).view(length, 8).requires_grad_(train)
        weight = ramp(8 * 16, device).view(8, 16).requires_grad_(train)
        torch.compiler.cudagraph_mark_step_begin()
        got, wanted = compiled(x, weight), 2 * x @ weight
        torch.testing.assert_close(got, wanted)
        if train:
            gradients = (torch.autograd.grad(y.square().sum(), (x, weight)) for y in (got, wanted))
            torch.testing.assert_close(*gradients)
        graphs.append(counters["stats"]["unique_graphs"] - before)
    return graphs


def applying(function):
    return lambda x, weight: function.apply(x * 1, weight)


def uncompiled():
    frames = inductor_dedup.report().frames
    return {frame.name: frame.uncompiled_because for frame in frames if frame.uncompiled_because}


def as_with_the_stage_off(*args, **kwargs):
    ours = graphs_after_each(*args, **kwargs)
    assert not uncompiled()
    torch.compiler.reset()
    inductor_dedup.install(disable="loops")
    assert ours == graphs_after_each(*args, **kwargs)
    return ours


@pytest.mark.parametrize(
    ("function", "graphs"),
    [(Broken, [2, 3, 3, 3]), (Decorated, [2, 4, 4, 4]), (BrokenInTheLoop, [2, 3, 3, 3])],
)
def test_a_function_that_cannot_be_traced_whole_runs_as_written(function, graphs, device):
    assert graphs_after_each(applying(function), device) == graphs
    why = f"Dynamo cannot trace {function.__name__} whole, and it has little to fuse"
    assert uncompiled() == {"forward": why}


def test_switched_off_each_length_is_compiled(device):
    inductor_dedup.install(disable="loops")
    assert graphs_after_each(applying(Broken), device) == [3, 6, 7, 8]


def test_later_calls_do_not_reach_dynamo(device):
    fn = applying(Broken)
    graphs_after_each(fn, device, (8, 12))
    before = counters["frames"]["total"]
    graphs_after_each(fn, device, (16, 20), backend="aot_eager")
    assert counters["frames"]["total"] == before


def test_its_kernels_are_built_and_tuned_as_eager_ones(device):
    kernel = autotuned(16, 32, key=[])

    class Tuned(Base):
        @staticmethod
        def forward(ctx, x, weight):
            one = (x[0, 0] == x[0, 0]).item()
            return launch_tuned(kernel, (x @ weight).flatten(), 2.0 * one).view(len(x), -1)

    with testing.record() as seen:
        graphs_after_each(applying(Tuned), device, train=False, backend="inductor")
    assert [each.eager for each in seen.benchmarks] == [True, True]
    [row] = inductor_dedup.report().kernels
    assert row.eager and "Dynamo cannot trace Tuned whole" in row.eager_because


def test_its_backward_pass_runs_as_written_inside_a_compiled_step(device):
    def step(x, weight):
        Broken.apply(x, weight).sum().backward()

    x, weight = ramp(64, device).view(8, 8).requires_grad_(), ramp(64, device).view(8, 8)
    torch.compile(step, backend="aot_eager")(x, weight)
    torch.testing.assert_close(x.grad, 2 * weight.sum(1).expand(8, 8))
    assert not [frame for frame in inductor_dedup.report().frames if frame.name == "backward"]


def test_its_helpers_and_decorators_are_still_compiled_elsewhere(device):
    graphs_after_each(applying(Decorated), device, (8,))
    graphs_after_each(applying(Broken), device, (8,))
    assert graphs_after_each(in_chunks, device, (8,), train=False) == [1]
    assert graphs_after_each(applying(MuchToFuse), device, (8,)) == [4]


def test_a_reset_forgets_the_decision(device):
    graphs_after_each(applying(Broken), device, (8,))
    torch.compiler.reset()
    inductor_dedup.install(disable="loops")
    assert graphs_after_each(applying(Broken), device, (8,)) == [3]


def test_fragments_with_much_to_fuse_are_kept_until_their_loop_varies(device):
    fn = applying(MuchToFuse)
    graphs_after_each(fn, device, (8,))
    assert not uncompiled()
    graphs = graphs_after_each(fn, device, (12, 16, 20))
    assert graphs[0] == graphs[-1]
    assert f"the loop around {__file__}:" in uncompiled()["forward"]


@pytest.mark.parametrize(("fn", "graphs"), [(applying(Broken), [3, 6, 7]), (in_chunks, [1, 2, 3])])
def test_under_cuda_graphs_a_loop_stays_compiled(fn, graphs, device):
    options = {"backend": "inductor", "mode": "reduce-overhead"}
    assert graphs_after_each(fn, device, (8, 12, 16), train=False, **options) == graphs
    assert not uncompiled()
    assert "torch.compiler.disable on in_chunks" in str(inductor_dedup.report())


def test_a_function_that_traces_whole_is_untouched(device):
    assert as_with_the_stage_off(applying(Whole), device) == [1, 2, 3, 4]


def test_a_function_without_kernels_is_untouched(device):
    assert as_with_the_stage_off(applying(NoKernel), device) == [3, 6, 7, 8]


def test_a_function_that_runs_its_callers_code_is_untouched(device):
    class Running(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, run):
            torch._dynamo.graph_break()
            return run(x, weight)

    def fn(x, weight):
        return Running.apply(x, weight, in_chunks)

    assert as_with_the_stage_off(fn, device, (8,), train=False) == [1]


def test_under_fullgraph_the_error_is_stocks(device):
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"[Dd]ata-dep|Tensor\.item"):
        graphs_after_each(applying(Decorated), device, fullgraph=True)


def with_while(x, weight):
    parts = []
    while CHUNK * len(parts) < len(x):
        parts.append(doubled(x[CHUNK * len(parts) :][:CHUNK] @ weight))
    return torch.cat(parts)


def with_split(x, weight):
    parts = []
    for rows in x.split(CHUNK):
        out = x.new_empty(len(rows), 16)
        scale[(1,)](rows @ weight, out, out.numel(), 2.0, BLOCK=64)
        parts.append(out)
    return torch.cat(parts)


def around(x, weight):
    return in_chunks(x + 0, weight) * 1


def with_cat(x, weight):
    return torch.cat([doubled(rows @ weight) for rows in x.split(CHUNK)])


def with_a_function_each(x, weight):
    return torch.cat([Whole.apply(rows, weight) for rows in x.split(CHUNK)])


@torch.library.triton_op("loops::doubled", mutates_args=())
def doubling_op(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(scale), x, 2.0)


def with_an_op_each(x, weight):
    return torch.cat([doubling_op(rows @ weight) for rows in x.split(CHUNK)])


@pytest.mark.parametrize(
    "fn", [with_split, with_while, around, with_cat, with_a_function_each, with_an_op_each]
)
def test_another_loop_forces_one_recompile(fn, device):
    train = fn is with_a_function_each
    assert graphs_after_each(fn, device, (*LENGTHS, 24), train=train) == [1, 2, 2, 2, 2]
    assert set(uncompiled()) == {fn.__name__}


def test_its_graphs_stay_in_use_and_fullgraph_still_compiles_it(device):
    calls = []

    def backend(gm, _):
        return lambda *args: calls.append(None) or gm.forward(*args)

    graphs_after_each(in_chunks, device, (8, 12, 16, 8, 12, 20), train=False, backend=backend)
    assert len(calls) == 4
    assert graphs_after_each(in_chunks, device, (24,), train=False, fullgraph=True) == [1]


@pytest.mark.parametrize("meanwhile", [None, "a whole graph", "a callee"])
def test_a_checkpoint_around_it_recomputes_what_it_computed(meanwhile, device):
    """The third length closes the frame while the first two await their backward pass."""

    identity = torch.eye(16, device=device)

    def last(y):
        return (y @ identity).cos()  # which leaves little to fuse

    def block(x, weight):
        return last(with_a_function_each(x.sin(), weight))

    compiled = torch.compile(block, backend="aot_eager", dynamic=True)
    xs = [ramp(length * 8, device).view(length, 8).requires_grad_() for length in (8, 12, 24, 4)]
    weight = ramp(8 * 16, device).view(8, 16) / 16
    loss = sum(checkpoint(compiled, x, weight, use_reentrant=False).sum() for x in xs)
    if meanwhile:
        other = last if meanwhile == "a callee" else lambda y: y + 1
        y = torch.ones(24, 16, device=device, requires_grad=True) * 1
        torch.compile(other, backend="aot_eager", dynamic=True, fullgraph=other is not last)(y)
    wanted = sum(last(2 * x.sin() @ weight).sum() for x in xs)
    gradients = (torch.autograd.grad(each, xs) for each in (loss, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert set(uncompiled()) == {"block"}


def test_a_function_whose_graphs_save_tensors_stays_compiled(device):
    class WithGradient(Base):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            with torch.enable_grad():
                ctx.inner = weight.sin()
            torch._dynamo.graph_break()
            return doubled(x @ weight)

    as_with_the_stage_off(applying(WithGradient), device, (8,))


def test_the_remedy_for_a_loop_in_a_larger_graph(device):
    def model(chunks, x, weight):
        for _ in range(30):
            x = -(-x)  # noqa: B002
        return chunks(x, weight)

    fn = functools.partial(model, in_chunks)
    assert graphs_after_each(fn, device, train=False) == [1, 2, 3, 4]
    assert "torch.compiler.disable on in_chunks" in str(inductor_dedup.report())
    torch.compiler.reset()
    fn = functools.partial(model, torch.compiler.disable(in_chunks))
    assert graphs_after_each(fn, device, train=False) == [1, 2, 2, 2]


def test_a_helper_keeps_its_share_of_recompiles(device):
    with torch._dynamo.config.patch(accumulated_recompile_limit=4):
        graphs_after_each(applying(BrokenInTheLoop), device, (32,))
        x = ramp(16, device)
        torch.testing.assert_close(
            torch.compile(doubled, backend="eager", fullgraph=True)(x), 2 * x
        )


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"dynamic": False}])
def test_a_loop_stays_where_the_user_asked_for_that(options, device):
    assert as_with_the_stage_off(in_chunks, device, train=False, **options) == [1, 2, 3, 4]


def test_models_of_several_depths_stay_whole(device):
    def model(x, weights):
        for weight in weights:
            x = doubled(x @ weight)
        return x

    backend = CompileCounterWithBackend("aot_eager")
    x = ramp(16, device).view(4, 4)
    for depth in (2, 3, 4, 5):
        weights = [torch.eye(4, device=device) for _ in range(depth)]
        torch.testing.assert_close(torch.compile(model, backend=backend)(x, weights), 2**depth * x)
    assert backend.frame_count == 4
    assert not uncompiled()
