"""A kernel that runs between a graph and its backward pass leaves the gradients as in eager."""

import contextlib
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from stacks import Bend
from support import FLAG, restart
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.mends import saved


@triton.jit
def add_into(source, gain, target):
    at = tl.arange(0, 8)
    if gain > 0:
        tl.store(target + at, tl.load(target + at) + gain * tl.load(source + at))


@triton.jit
def add_into_pair(pair):
    add_into(pair[0], 1.0, pair[1])


@triton.jit
def add_in_assembly(target):
    at = tl.arange(0, 8)
    value = tl.load(target + at)
    if tl.num_programs(0) > 1:  # never, so the stand-in need not run it
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.float32, False, 1)
    tl.store(target + at, value + 1)


def bump(target, gain=1.0):
    return add_into[(1,)](torch.ones_like(target), gain, target)


def bump_by_binary(target):
    bump(target, gain=0.0)[1, 1, 1](torch.ones_like(target), 1.0, target)


OWN_STATE = []


@torch.library.custom_op("saved::bump_own", mutates_args=())
def bump_own_state(x: torch.Tensor) -> torch.Tensor:
    bump(OWN_STATE.pop())
    return x.clone()


bump_own_state.register_fake(torch.empty_like)


def bump_as_an_ops_own_state(state):
    OWN_STATE.append(state)
    torch.compile(lambda x: bump_own_state(x) + 1)(torch.ones_like(state))


def bump_under_a_transform(state):
    ones = torch.ones_like(state)
    torch.func.functionalize(lambda: add_into[(1,)](ones, 1.0, state) and None)()


def sine(x, state):
    return state.sin() * x


@pytest.fixture
def copies(monkeypatch):
    """The size in bytes of each copy that the stage makes."""
    sizes, elements = [], saved.copies._elements

    def noting(*args):
        sizes.append((copy := elements(*args)).untyped_storage().nbytes())
        return copy

    monkeypatch.setattr(saved.copies, "_elements", noting)
    return sizes


def gradient(function, device, write=bump, make_state=lambda device: ramp(8, device)):
    x, state = ramp(8, device).requires_grad_(), make_state(device)
    result = function(x, state)
    write(state)
    return torch.autograd.grad(result.sum(), x)[0], state


def test_the_gradient_is_eagers_where_stocks_is_not_also_from_a_cache(device):
    wanted = gradient(sine, device)
    with testing.record() as stocks:
        assert not torch.allclose(gradient(torch.compile(sine), device)[0], wanted[0])
    assert len(stocks.modules) == 2
    inductor_dedup.install(strict=True)
    for hits in (0, 1):
        restart()
        counters.clear()
        torch.testing.assert_close(gradient(torch.compile(sine), device), wanted)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        assert counters["inductor"]["fxgraph_cache_hit"] == 2  # the code is stock's


def test_a_graph_outlasts_a_new_installation(device, installed):
    def write(state):
        inductor_dedup.install(strict=True, tuning="key")
        bump(state)

    compiled = torch.compile(sine)
    torch.testing.assert_close(gradient(compiled, device, write), gradient(sine, device))
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(gradient(compiled, device), gradient(sine, device))


def test_with_the_flag_off_nothing_is_copied(device, installed, copies):
    gradient(torch.compile(sine, options={FLAG: False}), device)
    assert copies == []


READS = {
    "a copy": lambda x, state: state.clone() * x,
    "a view of a copy": lambda x, state: state.clone().view(2, 4).t() * x.view(4, 2),
    "a part that eager does not save": lambda x, state: state[:4] * x[:4] + state[4:].exp() * x[4:],
    "the value that the graph wrote": lambda x, state: state.mul_(2).sin() * x,
}


@pytest.mark.parametrize("read", READS)
def test_what_is_read(read, device, installed):
    def write(state):
        bump(state, 0.0)  # which shows nothing of later launches
        add_into[(1,)](torch.arange(8, device=device).ge(4).float(), 1.0, state)

    got = gradient(torch.compile(READS[read]), device, write)
    torch.testing.assert_close(got, gradient(READS[read], device, write))


WRITES = {
    "a kept binary": bump_by_binary,
    "a tuple": lambda state: add_into_pair[(1,)]((torch.ones_like(state), state)),
    "a reinterpreted tensor": lambda state: add_into[(1,)](
        torch.ones_like(state), 1.0, triton.reinterpret(state.view(torch.int32), tl.float32)
    ),
    "a kernel that torch cannot analyse": lambda state: add_in_assembly[(1,)](state),
    "a later graph's op that holds it": bump_as_an_ops_own_state,
    "a launch under a transform": bump_under_a_transform,
    "a later graph": lambda state: torch.compile(lambda t: bump(t) and None)(state),
}


@pytest.mark.parametrize("write", WRITES)
def test_what_writes(write, device, installed, copies):
    got = gradient(torch.compile(sine), device, WRITES[write])
    torch.testing.assert_close(got, gradient(sine, device))
    assert copies == [32]


def test_a_descriptor_counts_only_if_it_is_stored_to(device, installed, copies):
    @triton.jit
    def move(source, target):
        target.store([0], source.load([0]))

    def gradient_of(function):
        x, states = ramp(8, device).requires_grad_(), [ramp(8, device), 2 * ramp(8, device)]
        loss = sum(function(x, state).sum() for state in states)
        move[(1,)](*(TensorDescriptor.from_tensor(state, [8]) for state in states))
        return torch.autograd.grad(loss, x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))
    assert copies == [32]


def test_a_call_under_other_hooks_is_not_taken_for_a_checkpointed_one(device, installed):
    def gradient_of(function):
        x, state = ramp(8, device).requires_grad_(), ramp(8, device)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            y = function(x, state)
        bump(state)
        return torch.autograd.grad(in_a_checkpoint(function, y, state).sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))


def test_a_backward_pass_that_fails_leaves_nothing_watched(device, installed, copies):
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        in_a_checkpoint(torch.compile(sine), x, state).sum().backward()
    gc.collect()
    bump(state)
    assert copies == []


def test_memory_that_the_graph_reads_beside_a_tensor_is_not_lost(device, installed):
    compiled = torch.compile(lambda x, state: sine(x, state.as_strided([8], [1])))
    buffer = ramp(24, device)
    got, _ = gradient(compiled, device, lambda _: bump(buffer[16:]), lambda _: buffer[:16:2])
    torch.testing.assert_close(got, buffer[:8].sin())


def test_a_branch(device, installed):
    compiled = torch.compile(
        lambda x, state: torch.cond(x.sum() > -99, sine, torch.add, (x, state))
    )
    torch.testing.assert_close(gradient(compiled, device), gradient(sine, device))


def test_a_hook_may_look_at_the_saved_tensors(device, installed):
    def function(x, state):
        result = torch.compile(sine)(x, state)
        result.register_hook(lambda _: result.grad_fn.saved_tensors and None)
        return result

    torch.testing.assert_close(gradient(function, device), gradient(sine, device))


def test_a_launch_after_a_graph_break(device, installed):
    def program(x, state):
        y = sine(x, state)
        torch._dynamo.graph_break()
        bump(state)
        return y

    got = gradient(torch.compile(program, dynamic=True), device)
    torch.testing.assert_close(got, gradient(program, device))


def test_a_result_may_be_overwritten_in_a_backward_pass(device, installed):
    class Reuse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return y.sum()

        @staticmethod
        def backward(ctx, _):
            bump(*ctx.saved_tensors)
            return ctx.saved_tensors[0]

    def program(x):
        y = (x.view(2, 4).t() @ x.view(2, 4) / 8)[:2].flatten()
        return y, (2 * y).sin()

    def gradient_of(function):
        y, z = function(x := ramp(8, device).requires_grad_())
        return torch.autograd.grad(Reuse.apply(y) + z.sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(program)), gradient_of(program))


def in_a_checkpoint(block, *args):
    return checkpoint(block, *args, use_reentrant=False)


def offloaded(block, *args):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        return block(*args)


@pytest.mark.parametrize("run", [lambda block, *args: block(*args), in_a_checkpoint, offloaded])
def test_each_call_gets_the_values_of_its_time(run, device, installed):
    def gradients(function):
        def block(x, start):
            state = 2 * start
            for _ in range(3):
                x = function(x, state)
                bump(state)
            function(x, state)  # which gets no gradient
            return x.cos()

        loss = run(block, x := ramp(8, device).requires_grad_(), ramp(8, device)).sum()
        return [torch.autograd.grad(loss, x, retain_graph=again) for again in (True, False)]

    torch.testing.assert_close(gradients(torch.compile(sine)), gradients(sine))


def stack_of(layer):
    def program(x, states):
        for state in states:
            x = layer(x, state)
        return x

    return program


def layer_with_a_kernel(x, state):
    return Bend.apply((state[0].sin() * x).tanh() * state[1], 0.5)


@pytest.mark.parametrize("is_region", [False, True], ids=["pieces", "regions"])
def test_repeated_layers_copy_only_what_eager_does_not_save(is_region, device, installed, copies):
    def gradient_of(program):
        states = [(ramp(8, device) + i, ramp(8, device) + 1) for i in range(8)]
        result = program(x := ramp(8, device).requires_grad_(), states)
        for exposed, saved_in_eager in states:
            bump(exposed)
            bump(saved_in_eager, 0.0)
        return torch.autograd.grad(result.sum(), x)

    layer = layer_with_a_kernel
    program = stack_of(torch.compiler.nested_compile_region(layer) if is_region else layer)
    got, wanted = gradient_of(torch.compile(program)), gradient_of(stack_of(layer))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)
    assert copies == [32] * 8
    assert bool(inductor_dedup.report().to_dict()["layers"].get("found")) != is_region


def test_a_tensor_subclass(device, installed):
    def gradient_of(function):
        x = TwoTensor(ramp(8, device), ramp(8, device)).requires_grad_()
        result = function(x, state := TwoTensor(ramp(8, device), 2 * ramp(8, device)))
        bump(state.b)
        return torch.autograd.grad(result.sum(), x)[0].b

    for _ in ("compiled", "cached"):
        torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))
        restart()


def refill(state):
    """As FSDP does with a parameter."""
    state.untyped_storage().resize_(0)
    state.untyped_storage().resize_(32)
    state.data.zero_()
    add_into[(1,)](ramp(8, state.device), 1.0, state)


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.save_for_backward(state)
        return x * state

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


UNHARMED = {
    "a Function saves it": (lambda x, state: Times.apply(x, state), bump),
    "it is only read": (sine, lambda state: add_into[(1,)](state, 1.0, torch.ones_like(state))),
    "eager reads the new values too": (torch.mul, bump),
    "eager reads a part of them": (lambda x, state: x[:6] * state[1:7], bump),
    "a checkpoint reads them": (lambda x, state: in_a_checkpoint(sine, x, state), bump),
    "its memory is freed and filled again": (sine, refill),
}


@pytest.mark.parametrize("case", UNHARMED)
def test_nothing_is_copied_if(case, device, installed, copies):
    function, write = UNHARMED[case]
    got = gradient(torch.compile(function), device, write)
    torch.testing.assert_close(got, gradient(function, device, write))
    assert copies == []


def test_a_copy_has_no_gaps_and_no_repeats(device, installed, copies):
    def gradient_of(function):
        buffer = ramp(1000, device)
        result = function(x := ramp(8, device).requires_grad_(), buffer[100:900:100].expand(3, 8))
        bump(buffer[200:208])
        return torch.autograd.grad(result.sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))
    assert copies == [32]


def test_inputs_that_shared_memory_only_in_the_first_call(device, installed):
    compiled = torch.compile(lambda x, state, other: sine(x, state) + other * x.square())
    x, other = ramp(8, device).requires_grad_(), ramp(8, device)
    compiled(x, other.detach(), other)
    got, _ = gradient(lambda x, state: compiled(x, state, other), device)
    torch.testing.assert_close(got, other.sin() + 2 * other * x)


def test_a_graph_that_is_split_for_ddp(device, installed):
    class Model(torch.nn.ModuleList):
        def forward(self, x, state):
            for layer in self:
                x = sine(layer(x).view(-1, 8), state).flatten()
            return x

    def gradients(run):
        loss = run(ramp(512, device) / 512, state := ramp(8, device)).sum()
        bump(state)
        model.zero_grad()
        loss.backward()
        return [each.grad.clone() for each in model.parameters()]

    model = Model(torch.nn.Linear(512, 512) for _ in range(3)).to(device)
    wanted = gradients(model)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        with testing.record() as seen, ddp.no_sync():
            got = gradients(torch.compile(ddp))
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert len(seen.modules) > 2


def test_nothing_is_watched_or_kept_after_the_backward_pass(device, installed, copies):
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    compiled = torch.compile(sine)
    result = compiled(x, state)
    result.sum().backward()
    compiled(x, state)  # and thrown away
    bump(state)
    assert copies == []
    memory = weakref.ref(state.untyped_storage())
    del state
    assert memory() is None
    assert result.grad_fn is not None


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["a side stream", "CUDA graphs"])
def test_on_a_gpu_with(way, device, installed):
    stream = torch.cuda.Stream()

    def write(state):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream) if way == "a side stream" else contextlib.nullcontext():
            torch.cuda._sleep(10**8)
            bump(state)

    state = ramp(8, device)
    torch._dynamo.mark_static_address(state)
    compiled = torch.compile(sine, mode="reduce-overhead" if way == "CUDA graphs" else None)
    for _ in range(5):
        wanted = state.sin()
        got, _ = gradient(compiled, device, write, lambda _: state)
        torch.cuda.synchronize()
        torch.testing.assert_close(got, wanted)
