"""Tensors that share memory where torch does not see it, and faults of the `views` stage."""

import contextlib
import random
import warnings

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, launch, ramp, scale
from support import FLAG, TORCH, restart
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import inductor_dedup
from inductor_dedup import FallbackWarning, MiscompileWarning, testing
from inductor_dedup.mends.views import bases, copies, guards, inputs, launches, memory


@triton.jit(do_not_specialize=["first_down", "second_down"])
def add_then_use(first, second, out, first_down, second_down, WRITES: tl.constexpr):
    """Adds to a 2x4 block, and then copies a second one out. It may also double that."""
    row, column = tl.arange(0, 2)[:, None], tl.arange(0, 4)[None, :]
    at = first + row * first_down + column
    tl.store(at, tl.load(at) + 1)
    tl.debug_barrier()
    at = second + row * second_down + column
    tl.store(out + row * 4 + column, tl.load(at))
    if WRITES:
        tl.store(at, tl.load(at) * 2)


def run_kernel(kernel, first, second, writes):
    out = second.new_zeros(2, 4)
    kernel[(1,)](first, second, out, first.stride(0), second.stride(0), writes, num_warps=1)
    return out


def by_kernel(first, second, writes=True):
    return run_kernel(add_then_use, first, second, writes)


@torch.library.triton_op("overlaps::add_then_use", mutates_args=["first", "second"])
def by_op(first: torch.Tensor, second: torch.Tensor, writes: bool = True) -> torch.Tensor:
    return run_kernel(torch.library.wrap_triton(add_then_use), first, second, writes)


def in_torch(first, second, writes=True):
    first.detach()[:2, :4].add_(1)
    out = second.detach()[:2, :4].clone()
    second.detach()[:2, :4].mul_(2 if writes else 1)
    return out


def table(device, rows=8):
    return ramp(rows * 16, device).view(rows, 16).clone()


def blocks_at(row, column):
    """Two 2x4 blocks of one table: one at (0, 4), the other at this place."""
    return lambda t: (t[0:2, 4:8], t[row : row + 2, column : column + 4])


def apart(t):
    return t[0:2, 4:8], t.clone()[0:2, 4:8]


UNSEEN = blocks_at(1, 4)  # by AOTAutograd
SEEN = blocks_at(0, 6)


def agree(compiled, reference, take, device, rows=8):
    ours, theirs = table(device, rows), table(device, rows)
    torch.testing.assert_close(compiled(*take(ours)), reference(*take(theirs)))
    torch.testing.assert_close(ours, theirs)


@contextlib.contextmanager
def warned(kind, match):
    """Exactly one warning of this kind. An overlap alone is no fault of ours."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [w for w in caught if w.category in (FallbackWarning, kind)]
    assert [w.category for w in ours] == [kind], [str(w.message) for w in ours]
    assert match in str(ours[0].message)


def test_overlap_is_decided_exactly():
    rng, storage = random.Random(0), torch.zeros(4096, dtype=torch.uint8)

    def draw():
        dimensions = range(rng.randint(0, 3))
        size = [rng.randint(0, 4) for _ in dimensions]
        stride = [rng.choice([0, 1, 2, 3, 8, 8, 20]) for _ in dimensions]
        kind = rng.choice([torch.uint8, torch.int16, torch.int32])
        return storage.view(kind).as_strided(size, stride, rng.randrange(12))

    def bytes_of(t):
        first = torch.arange(1024).as_strided(t.shape, t.stride(), t.storage_offset())
        width = t.element_size()
        return {i * width + byte for i in first.flatten().tolist() for byte in range(width)}

    for _ in range(2000):
        a, b = draw(), draw()
        expected = bool(bytes_of(a) & bytes_of(b))
        assert memory.may_overlap(memory.place_of(a), memory.place_of(b)) == expected


HIDDEN = {
    "rows and columns": UNSEEN,
    "one detached": lambda t: (t[0:2, 4:8], t[0:2, 6:10].detach()),
    "two dtypes": lambda t: (t[0:2, 4:8], t.view(torch.int32)[0:2, 6:10]),
}


@pytest.mark.parametrize(
    ("name", "function", "writes", "dynamic"),
    [
        ("rows and columns", by_kernel, True, False),
        ("rows and columns", by_kernel, False, False),
        ("rows and columns", by_op, True, False),
        ("one detached", by_kernel, True, True),
        ("two dtypes", by_kernel, False, False),
    ],
)
def test_inputs_that_torch_cannot_merge_run_eagerly(
    installed, device, name, function, writes, dynamic
):
    compiled = torch.compile(lambda a, b: function(a, b, writes), dynamic=dynamic)
    with warned(MiscompileWarning, "shares memory with another input"):
        for _ in range(2):
            agree(compiled, lambda a, b: in_torch(a, b, writes), HIDDEN[name], device)
    assert list(inductor_dedup.report().hazards) == ["add_then_use"]


def test_under_fullgraph_the_error_names_the_cause(installed, device):
    with pytest.raises(Unsupported, match="add_then_use: its graph writes an input that shares"):
        torch.compile(by_kernel, **STATIC)(*UNSEEN(table(device)))


def test_an_input_that_only_torch_reads_after_the_launch(installed, device):
    def program(write):
        return lambda a, b: write(a, torch.ones_like(a)) + b

    with warned(MiscompileWarning, "does not see that they overlap"):
        agree(torch.compile(program(by_kernel)), program(in_torch), UNSEEN, device)


@pytest.mark.parametrize("function", [by_kernel, by_op])
def test_later_calls_that_share_memory_in_another_way(installed, device, function):
    """The second round finds every graph in the caches, and must be guarded as well."""
    calls = [apart, blocks_at(0, 8), blocks_at(4, 4), SEEN, blocks_at(0, 7), apart, SEEN]
    for hits in (0, 3):
        restart()
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        counters.clear()
        compiled = torch.compile(lambda a, b: function(a, b), dynamic=False)
        for take in calls:
            agree(compiled, in_torch, take, device)
        assert counters["stats"]["unique_graphs"] == 3
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
    with warned(MiscompileWarning, "does not see that they overlap"):
        agree(compiled, in_torch, UNSEEN, device)


def test_a_cached_graph_is_not_served_to_inputs_that_overlap(installed, device):
    for take in (apart, SEEN, blocks_at(0, 7), apart):
        restart()
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        agree(torch.compile(by_kernel, **STATIC), in_torch, take, device)


def test_dynamic_sizes_and_offsets_keep_their_graph(installed, device):
    counters.clear()
    compiled = torch.compile(by_kernel, fullgraph=True, dynamic=True)
    for take in (lambda t: (t[:, 4:9], t[:, 9:14]), lambda t: (t[:, 4:9], t[:, 6:11])):
        for rows in (8, 11, 13):
            agree(compiled, in_torch, take, device, rows)
    assert counters["stats"]["unique_graphs"] == 2
    agree(compiled, in_torch, lambda t: (t[:, 5:10], t[:, 7:12]), device)
    agree(compiled, in_torch, lambda t: (t[2:, 5:10], t[2:, 7:12]), device)


def test_in_inference_mode(installed, device):
    compiled = torch.compile(by_kernel, **STATIC)
    with torch.inference_mode():
        for take in (apart, SEEN, blocks_at(0, 7)):
            agree(compiled, in_torch, take, device)


def test_in_training(installed, device):
    def gradients(write, wrap):
        step = wrap(lambda weight, a, b: (weight * write(a, b) * a.clone()).sum())
        found = []
        for take in (apart, SEEN, UNSEEN):
            weight, state = torch.ones(2, 4, device=device, requires_grad=True), table(device)
            found.append((torch.autograd.grad(step(weight, *take(state)), weight), state))
        return found

    with warned(MiscompileWarning, "does not see that they overlap"):
        got = gradients(by_kernel, lambda fn: torch.compile(fn, dynamic=False))
    torch.testing.assert_close(got, gradients(in_torch, lambda fn: fn))


def test_a_buffer_of_a_module_is_guarded_too(installed, device):
    class Holder(torch.nn.Module):
        def __init__(self, write):
            super().__init__()
            self.write, self.state = write, torch.nn.Buffer(table(device))

        def forward(self, x):
            return self.write(self.state, torch.ones_like(x)) + x

    ours, theirs = Holder(by_kernel), Holder(in_torch)
    compiled = torch.compile(ours, **STATIC)
    for take in (lambda t: t.clone()[0:2, 2:6], lambda t: t[0:2, 2:6]):
        torch.testing.assert_close(compiled(take(ours.state)), theirs(take(theirs.state)))


def test_the_tensors_inside_a_subclass_are_guarded_too(installed, device):
    def program(write):
        return lambda a, pair: write(a, torch.ones_like(a)) + pair.b

    def paired(take):
        return lambda t: (take(t)[0], TwoTensor(*[take(each)[1] for each in (t.clone(), t)]))

    compiled = torch.compile(program(by_kernel), dynamic=False)
    agree(compiled, program(in_torch), paired(apart), device)
    with warned(MiscompileWarning, "shares memory with another input"):
        agree(compiled, program(in_torch), paired(UNSEEN), device)


@pytest.mark.parametrize(
    ("function", "options", "guarded"),
    [
        (by_kernel, {}, True),
        (by_kernel, {FLAG: False}, False),
        (in_torch, {}, False),
        (lambda a, b: by_kernel(a + 1, b, False), {}, False),
    ],
    ids=["writes an input", "flag off", "no kernel", "only reads its inputs"],
)
def test_which_graphs_get_a_guard(installed, device, function, options, guarded):
    def fn(a, b):
        return function(a, b)

    torch.compile(fn, **STATIC, options=options)(*apart(table(device)))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__)
    assert ("share_memory" in str(entry.guard_manager)) == guarded


def test_switched_off_a_store_is_lost(device):
    inductor_dedup.install(strict=True, disable="views")
    with pytest.raises(AssertionError, match="not close"):
        agree(torch.compile(by_kernel), in_torch, UNSEEN, device)


# Within a graph.


def within(write, take, writes=True):
    def program(x):
        y = x * 2
        return write(*take(y), writes), y

    return program


def check_within(take, device, writes=True, **options):
    compiled = torch.compile(within(by_kernel, take, writes), **options)
    with testing.record() as seen:
        agree(compiled, within(in_torch, take, writes), lambda t: [t], device)
    return seen


JOINED = {
    "both detached": lambda t: (t[0:2, 4:8].detach(), t[1:3, 6:10].detach()),
    "through .data": lambda t: (t[0:2].data[:, 4:8], t[1:3].data[:, 6:10]),
    "dtypes of one size": lambda t: (t[0:2, 4:8].view(torch.int32), t[1:3, 6:10]),
    "two sizes, interleaved": lambda t: (t[:, 4:8], t.view(torch.int16)[:, 16:20]),
}


@pytest.mark.parametrize(("writes", "dynamic"), [(True, False), (False, True)])
@pytest.mark.parametrize("name", JOINED)
def test_a_hidden_base_is_found(installed, device, name, writes, dynamic):
    seen = check_within(JOINED[name], device, writes, fullgraph=True, dynamic=dynamic)
    assert seen.definitions == [1]


@pytest.mark.parametrize("writes", [True, False])
def test_elements_of_two_sizes_run_eagerly(installed, device, writes):
    def take(t):
        return t[0:2, 4:8], t.view(torch.int16)[1:3, 10:14]

    with pytest.raises(Unsupported, match="`first` and `second` overlap"):
        check_within(take, device, writes, fullgraph=True)
    with warned(MiscompileWarning, "`first` and `second` overlap"):
        check_within(take, device, writes)


@pytest.mark.skipif(TORCH < (2, 10), reason="these passes always run")
def test_without_post_grad_passes_an_overlap_runs_eagerly(installed, device):
    with warned(MiscompileWarning, "without Inductor's post-grad passes"):
        check_within(UNSEEN, device, options={"use_post_grad_passes": False})


# Faults of the stage.


def broken(*args, **kwargs):
    raise KeyError("torch has changed")


def two_views_and_a_copy(write):
    def program(state, history):
        history.copy_(state)
        y = state * 2
        return write(*UNSEEN(y)), y, write(state, history[4:], False)

    return program


def check_faulty(device, **options):
    compiled = torch.compile(two_views_and_a_copy(by_kernel), **options)
    agree(compiled, two_views_and_a_copy(in_torch), lambda t: (t, t * 0), device)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (bases, "_holds"),
        (inputs, "sharing_groups"),
        (copies, "overwritten_inputs"),
        (launches, "_rewrite"),
        (launches, "_FixedLayout"),
        (guards, "_Guard"),
    ],
    ids=lambda each: getattr(each, "__name__", each).split(".")[-1],
)
def test_a_fault_leaves_the_frame_to_eager(device, monkeypatch, module, name):
    inductor_dedup.install()
    monkeypatch.setattr(module, name, broken)
    with warned(FallbackWarning, "views left a graph to eager mode (KeyError"):
        check_faulty(device)
    assert "torch has changed" in str(inductor_dedup.report())


@pytest.mark.parametrize("strict", [False, True])
def test_under_fullgraph_or_strict_a_fault_is_raised(device, monkeypatch, strict):
    inductor_dedup.install(strict=strict)
    monkeypatch.setattr(launches, "_rewrite", broken)
    with pytest.raises(Exception, match=r"views stage failed.*torch has changed"):
        check_faulty(device, fullgraph=not strict)


def test_a_fault_in_a_backward_graph_leaves_it_uncompiled(device, monkeypatch):
    def gradient(write, wrap):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 3

            @staticmethod
            def backward(ctx, grad):
                result = grad * 3
                return write(*UNSEEN(result)).sum() + result

        x, step = table(device).requires_grad_(), wrap(lambda x: Function.apply(x) * x)
        return [torch.autograd.grad(step(x).sum(), x) for _ in range(2)]

    inductor_dedup.install()
    monkeypatch.setattr(launches, "_FixedLayout", broken)
    with warned(FallbackWarning, "views left a graph to eager mode"):
        got = gradient(by_kernel, lambda fn: torch.compile(fn, **STATIC))
    torch.testing.assert_close(got, gradient(in_torch, lambda fn: fn))


@pytest.mark.parametrize("name", ["_rewrite", "_FixedLayout"])
def test_a_fault_inside_repeated_layers(device, monkeypatch, name):
    def layers(write, double):
        def program(x):
            for _ in range(8):
                x = double(double(x) * 0.25)
                write(*UNSEEN(x))
                x = torch.mm(x, torch.eye(16, device=x.device))
            return x

        return program

    inductor_dedup.install(layers="all")
    monkeypatch.setattr(launches, name, broken)
    compiled = torch.compile(layers(by_kernel, lambda x: launch(scale, x, 2.0)), dynamic=False)
    with warned(FallbackWarning, "views left a graph to eager mode"):
        agree(compiled, layers(in_torch, lambda x: x * 2), lambda t: [t], device)
