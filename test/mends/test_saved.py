"""What is written between a graph and its backward pass leaves the gradients as in eager."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from overwrites import (
    Times,
    as_if_large,
    bump,
    check_either_size,
    gradient,
    in_a_checkpoint,
    noting_copies,
    sine,
)
from stacks import Bend
from support import FLAG, TORCH, restart
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.mends.saved.steps import CHECKED_STEPS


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


def test_with_the_flag_off_the_gradient_is_stocks(device, installed):
    got, state = gradient(torch.compile(sine, options={FLAG: False}), device)
    torch.testing.assert_close(got, state.sin())


@triton.jit
def add_by_address(table):
    target = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 8)
    tl.store(target, tl.load(target) + 1)


def change_and_restore(state):
    state.data.sub_(1)
    bump(state)


HIDDEN = {
    "data": lambda state: state.data.add_(1),
    "new data": lambda state: setattr(state, "data", state + 1),
    "a table of addresses": lambda state: add_by_address[(1,)](
        torch.tensor([state.data_ptr()], device=state.device)
    ),
    "a kernel restores it": change_and_restore,
}


def test_a_small_mask_may_be_given_other_data(device, installed):
    def masked(x, mask):
        return x * ~mask

    def gradient_of(function):
        return gradient(
            function,
            device,
            lambda t: setattr(t, "data", ~t),
            lambda device: ramp(8, device) > ramp(8, device).mean(),
        )

    torch.testing.assert_close(gradient_of(torch.compile(masked)), gradient_of(masked))


def test_a_small_tensor_may_be_written_in_any_way_at_any_step(device, installed):
    compiled = torch.compile(sine)
    for write in [*[lambda _: None] * (CHECKED_STEPS + 1), *HIDDEN.values(), bump]:
        torch.testing.assert_close(gradient(compiled, device, write), gradient(sine, device, write))


PRODUCT = torch.compiler.nested_compile_region(lambda x, y: x * y)
READS = {
    "a copy": lambda x, state: state.clone() * x,
    "a view of a copy": lambda x, state: state.clone().view(2, 4).t() * x.view(4, 2),
    "a view of a copy of a part": lambda x, state: state[4:].clone().view(2, 2) * x[:4].view(2, 2),
    "a part, and eager another": lambda x, state: state[:4] * x[:4] + state[4:].exp() * x[4:],
    "the value that the graph wrote": lambda x, state: state.mul_(2).sin() * x,
    "a copy, in a region": lambda x, state: PRODUCT(x, state.clone()),
    "bytes": lambda x, state: state.view(torch.int8)[3::4].float().sin() * x,
}


@pytest.mark.parametrize("read", READS)
def test_what_is_read(read, device, installed):
    def write(state):
        bump(state, 0.0)  # which shows nothing of later launches
        bump(state)

    def gradient_of(function):
        return gradient(function, device, write, lambda device: ramp(12, device)[4:])

    check_either_size(gradient_of, torch.compile(READS[read]), READS[read])


def test_an_error_if_the_part_that_eager_saves_has_no_fixed_place(device, installed):
    def halves(x, state):
        first, second = state.chunk(2)
        return x[: len(first)] * first + x[len(first) :] * second.exp()

    compiled, idle = torch.compile(halves, dynamic=True), lambda state: bump(state, 0.0)
    torch.testing.assert_close(gradient(compiled, device, idle), gradient(halves, device, idle))
    with pytest.raises(RuntimeError, match=r"of shape \[8\] and torch.float32"):
        gradient(compiled, device)


def test_memory_that_the_graph_reads_beside_a_tensor(device, installed):
    def beside(x, state):
        return sine(x, state.as_strided([8], [1]))

    def gradient_of(function):
        buffer = ramp(24, device)
        return gradient(function, device, lambda _: bump(buffer), lambda _: buffer[:16:2])

    check_either_size(gradient_of, torch.compile(beside), beside)


def test_a_branch(device, installed):
    compiled = torch.compile(
        lambda x, state: torch.cond(x.sum() > -99, sine, torch.add, (x, state))
    )
    torch.testing.assert_close(gradient(compiled, device), gradient(sine, device))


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

    check_either_size(gradient_of, torch.compile(program), program)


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

    check_either_size(gradients, torch.compile(sine), sine)


@pytest.mark.skipif(TORCH < (2, 10), reason="has no GraphExecGroup")
def test_a_checkpoint_whose_second_run_serves_two_backward_passes(device, installed):
    def gradients(function):
        def block(x, y, start):
            results = function(x, state := 2 * start), y.cos()
            bump(state)
            return results[0], results[1].cos()

        x, y = (ramp(8, device).requires_grad_() for _ in "xy")
        of_x, of_y = in_a_checkpoint(block, x, y, ramp(8, device))
        with torch.utils.checkpoint.GraphExecGroup():
            return torch.autograd.grad(of_y.sum(), y), torch.autograd.grad(of_x.sum(), x)

    check_either_size(gradients, torch.compile(sine), sine)


@pytest.mark.parametrize(
    "view", [lambda state: state, lambda state: state[::2]], ids=["all", "gaps"]
)
def test_a_hook_may_pass_on_a_tensor_that_gets_other_data(view, device, installed):
    def gradient_of(function):
        state = view(ramp(16, device)).detach()
        x = ramp(len(state), device).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            result = function(x, state)
        state.data = state + 1
        return torch.autograd.grad(result.sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))


def stack_of(layer):
    def program(x, states):
        for state in states:
            x = layer(x, state)
        return x

    return program


def layer_with_a_kernel(x, state):
    return Bend.apply((state[0].sin() * x).tanh() * state[1], 0.5)


@pytest.mark.parametrize("is_region", [False, True], ids=["pieces", "regions"])
def test_repeated_layers_copy_only_what_eager_does_not_save(is_region, device, installed):
    def gradient_of(program):
        states = [(ramp(8, device) + i, ramp(8, device) + 1) for i in range(8)]
        result = program(x := ramp(8, device).requires_grad_(), states)
        for exposed, saved_in_eager in states:
            bump(exposed)
            bump(saved_in_eager, 0.0)
        return torch.autograd.grad(result.sum(), x)

    layer = layer_with_a_kernel
    program = stack_of(torch.compiler.nested_compile_region(layer) if is_region else layer)
    compiled = torch.compile(program)
    with noting_copies() as copies:
        gradient_of(compiled)
    check_either_size(gradient_of, compiled, stack_of(layer), rtol=1e-4, atol=0)
    assert copies == [32] * 8
    assert bool(inductor_dedup.report().to_dict()["layers"].get("found")) != is_region


def test_a_tensor_subclass(device, installed):
    def gradient_of(function):
        x = TwoTensor(ramp(8, device), ramp(8, device)).requires_grad_()
        result = function(x, state := TwoTensor(ramp(8, device), 2 * ramp(8, device)))
        bump(state.b)
        return torch.autograd.grad(result.sum(), x)[0].b

    for _ in ("compiled", "cached"):
        check_either_size(gradient_of, torch.compile(sine), sine)
        restart()


class Negated(Times):
    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].neg() * gradient, None


AS_EAGER = {
    "a Function saves it": lambda x, state: Times.apply(x, state),
    "its backward begins without the gradient": lambda x, state: Negated.apply(x, state),
    "eager reads the new values too": torch.mul,
    "eager reads a part of them": lambda x, state: x[:6] * state[1:7],
    "a checkpoint reads them": lambda x, state: in_a_checkpoint(sine, x, state),
}


@pytest.mark.parametrize("case", AS_EAGER)
def test_nothing_is_copied_if(case, device, installed):
    with noting_copies() as copies:
        check_either_size(
            lambda f: gradient(f, device), torch.compile(AS_EAGER[case]), AS_EAGER[case]
        )
    assert copies == []


@pytest.mark.parametrize("exposed", ["an input", "a result"])
def test_a_double_backward_is_refused_as_in_stock(exposed, device, installed):
    def program(x):
        y = x if exposed == "an input" else x @ x
        return y, (2 * y).sin().sum()

    loss = torch.compile(program)(x := ramp(16, device).view(4, 4).clone().requires_grad_())[1]
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss + slope.square().sum(), x)


def test_a_jagged_gradient_keeps_its_offsets(device, installed):
    def loss(jagged):
        return (2 * jagged).values().square().mean()

    def gradient_of(function):
        values = ramp(24, device).view(6, 4).requires_grad_()
        offsets = torch.tensor([0, 2, 6], device=device)
        jagged = torch.nested.nested_tensor_from_jagged(values, offsets)
        return torch.autograd.grad(function(jagged), values)

    torch.testing.assert_close(gradient_of(torch.compile(loss)), gradient_of(loss))


def test_a_hook_is_given_the_parameter_itself(device, installed):
    state, packed = torch.nn.Parameter(ramp(8, device), requires_grad=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        got, _ = gradient(torch.compile(sine), device, make_state=lambda _: state)
    assert packed[0] is state
    torch.testing.assert_close(got, ramp(8, device).sin())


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
    for size in [contextlib.nullcontext, *[as_if_large] * 5]:
        wanted = state.sin()
        with size():
            got, _ = gradient(compiled, device, write, lambda _: state)
        torch.cuda.synchronize()
        torch.testing.assert_close(got, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [contextlib.nullcontext, as_if_large])
def test_a_step_that_the_program_captures(size, device, installed):
    compiled, graph, stream = torch.compile(sine), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with size():
        with torch.cuda.stream(stream):
            gradient(compiled, device)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            got = gradient(compiled, device)
    graph.replay()
    torch.testing.assert_close(got, gradient(sine, device))
