"""What is written between a graph and its backward pass leaves the gradients as in eager."""

import functools
import re
import weakref

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from overwrites import Times, bump, check, gradient, in_a_checkpoint, saved_beside, sine
from stacks import Bend
from support import FLAG, TORCH, restart
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import inductor_dedup
from inductor_dedup import testing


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


WRITES = {
    "a kernel": bump,
    "an op": lambda state: state.add_(1),
    "data": lambda state: state.data.add_(1),
    "new data": lambda state: setattr(state, "data", state + 1),
    "a table of addresses": lambda state: add_by_address[(1,)](
        torch.tensor([state.data_ptr()], device=state.device)
    ),
    "a kernel restores it": change_and_restore,
    "a later graph": lambda state: torch.compile(lambda t: bump(t) and None)(state),
    "its memory is freed": lambda state: state.untyped_storage().resize_(0),
}


def test_a_mask_may_be_given_other_data(device, installed):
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


@pytest.mark.parametrize("size", [8, 1 << 17])
def test_a_tensor_may_be_written_in_any_way_at_any_step(size, device, installed):
    def gradient_of(function, write):
        x, state = (torch.linspace(0, 1, size, device=device) for _ in range(2))
        result = function(x.requires_grad_(), state)
        write(state)
        return torch.autograd.grad(result.sum(), x)

    compiled = torch.compile(sine)
    for write in [*[lambda _: None] * 5, *WRITES.values()]:
        torch.testing.assert_close(gradient_of(compiled, write), gradient_of(sine, write))


PRODUCT = torch.compiler.nested_compile_region(lambda x, y: x * y)
SINE = torch.compiler.nested_compile_region(sine)
NESTED = torch.compiler.nested_compile_region(lambda x, y: SINE(SINE(x, y).cumsum(0), y))
HALVES = torch.compiler.nested_compile_region(lambda x, y: y[:4] * x[:4] + y[4:].exp() * x[4:])
READS = {
    "a copy": lambda x, state: state.clone() * x,
    "a view of a copy": lambda x, state: state.clone().view(2, 4).t() * x.view(4, 2),
    "a view of a copy of a part": lambda x, state: state[4:].clone().view(2, 2) * x[:4].view(2, 2),
    "a part, and eager another": lambda x, state: state[:4] * x[:4] + state[4:].exp() * x[4:],
    "a part, also of a copy": lambda x, state: state.clone()[2:6].sum() + x[:4] * state[2:6],
    "a part of a copy of a part": lambda x, state: x[:2] * state[4:].clone()[:2] + x[2] * state[:2],
    "the value that the graph wrote": lambda x, state: state.mul_(2).sin() * x,
    "a copy, in a region": lambda x, state: PRODUCT(x, state.clone()),
    "a region's operand": lambda x, state: SINE(x, state),
    "a part of a region's operand": lambda x, state: HALVES(x, state),
    "a region's copy in one call of two": lambda x, state: PRODUCT(PRODUCT(x, x), state.clone()),
    "a region in a region": lambda x, state: NESTED(NESTED(x, state), state),
    "rows": lambda x, state: state[torch.arange(2, device=x.device) * 3].sin() * x[:2],
    "complex numbers": lambda x, state: (state.view(torch.complex64).conj().exp() * x[:4]).imag,
    "bytes": lambda x, state: state.view(torch.int8)[3::4].float().sin() * x,
}


@pytest.mark.parametrize("read", READS)
def test_what_is_read(read, device, installed):
    if read == "a region in a region" and TORCH < (2, 10):
        pytest.skip("stock cannot compile it")

    def gradient_of(function):
        return gradient(function, device, make_state=lambda device: ramp(12, device)[4:])

    check(gradient_of, torch.compile(READS[read]), READS[read])


DROPPED = {  # eager mode saves new memory, which Inductor's passes replace with their operand's
    "a copy": torch.clone,
    "a view of a copy": lambda t: t.clone().view(2, 4),
    "a part of a copy": lambda t: t.clone()[2:6],
    "a view of two casts": lambda t: t.double().float().view(2, 4),
    "a product with one": lambda t: t * 1,
    "a product with ones": lambda t: t * torch.ones_like(t),
    "a view of a sum with zeros": lambda t: (t + t.new_zeros(8)).view(2, 4).t(),
}
REACHED = {
    "an input": lambda state: state,
    "a result": lambda state: state.cumsum(0),
    "a written input": lambda state: state.copy_(state.cumsum(0)),
}


@pytest.mark.parametrize("reached", REACHED)
@pytest.mark.parametrize("dropped", DROPPED)
def test_eager_saves_what_an_op_that_changes_nothing_gives(dropped, reached, device, installed):
    def program(x, state):
        tensor = REACHED[reached](state)
        factor = DROPPED[dropped](tensor)
        return x[: factor.numel()].view(factor.shape) * factor, tensor

    def gradient_of(function):
        x = ramp(8, device).requires_grad_()
        product, tensor = function(x, ramp(8, device))
        tensor.data.add_(1)
        return torch.autograd.grad(product.sum(), x)

    check(gradient_of, torch.compile(program), program)


@pytest.mark.parametrize("dropped", DROPPED)
def test_the_program_gets_what_such_an_op_gives_of_a_saved_tensor(dropped, device, installed):
    def program(x):
        hidden = x.cumsum(0)
        return hidden.sin(), DROPPED[dropped](hidden.detach())

    def gradient_of(function):
        result, snapshot = function(x := ramp(8, device).requires_grad_())
        snapshot.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(program), program)


@pytest.mark.parametrize("dropped", DROPPED)
def test_eager_saves_and_returns_what_such_an_op_gives(dropped, device, installed):
    def program(x):
        shared = DROPPED[dropped](x.cumsum(0))
        return shared.sin(), shared

    def gradient_of(function):
        result, shared = function(x := ramp(8, device).requires_grad_())
        shared.data.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(program), program)


def test_a_result_is_computed_like_a_saved_tensor(device, installed):
    def program(x):
        return x.max(1).values, x.max(1).indices

    def gradient_of(function):
        values, indices = function(x := ramp(8, device).view(2, 4).requires_grad_())
        indices.data.zero_()
        return torch.autograd.grad(values.sum(), x)

    check(gradient_of, torch.compile(program), program)


def test_the_part_that_eager_saves_may_have_no_fixed_place(device, installed):
    def halves(x, state):
        first, second = state.chunk(2)
        return x[: len(first)] * first + x[len(first) :] * second.exp()

    check(lambda f: gradient(f, device), torch.compile(halves, dynamic=True), halves)


LAYOUTS = {  # of 4 by 6 elements, and the elements from the first to the last
    "transposed": (lambda buffer: buffer[2:26].view(6, 4).t(), 24),
    "gaps": (lambda buffer: buffer[:40].view(4, 10)[:, 1:7], 36),
    "repeats": (lambda buffer: buffer[3:9].expand(4, 6), 6),
    "gaps and repeats": (lambda buffer: buffer[:8:2, None].expand(4, 6), 7),
    "windows": (lambda buffer: buffer[4:13].unfold(0, 6, 1), 9),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_keeps_its_strides_or_takes_less_memory(layout, dynamic, device, installed):
    view, elements = LAYOUTS[layout]
    buffer, x = ramp(48, device), ramp(24, device).view(4, 6).clone().requires_grad_()
    state = view(buffer)
    wanted, result = state.sin(), torch.compile(sine, dynamic=dynamic)(x, state)
    buffer.data.add_(1)
    assert saved_beside(result) == [4 * min(elements, 24)]
    if elements <= 24:
        assert result.grad_fn.saved_tensors[0].stride() == state.stride()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], wanted)


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, pytest.param(torch.float8_e8m0fnu, marks=pytest.mark.gpu)]
)
def test_float8_scales_with_gaps(dtype, device, installed):
    def scaled(x, scales):
        return scales.float() * x.view(2, 4)

    def gradient_of(function):
        scales = (2 ** torch.arange(10.0, device=device) / 16).to(dtype).view(2, 5)
        result = function(x := ramp(8, device).requires_grad_(), scales[:, 1:])
        scales.data.view(torch.uint8).add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(scaled), scaled)


@pytest.mark.skipif(TORCH < (2, 10), reason="its fake `index` needs a driver for a mask")
@pytest.mark.parametrize("rows", [0, 3])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_data(rows, device, installed):
    def some_rows(x, state):
        kept = (x[:, :2] * state[:, :2])[state[:, 2] < rows]
        return kept, (2 * kept).sin()

    def gradient_of(function):
        x = ramp(16, device).view(4, 4).clone().requires_grad_()
        state = torch.arange(4.0, device=device)[:, None].repeat(1, 4)
        kept, result = function(x, state)
        kept.data.add_(1)
        return torch.autograd.grad(result.sum(), x)

    check(gradient_of, torch.compile(some_rows, fullgraph=True), some_rows)


SMALLER = {  # what is computed from a table of 64 by 8 floats, and the bytes to save for it
    "rows": (lambda table, ids: table[ids].sin(), 2 * 8 * 4),
    "a slice": (lambda table, ids: table[4:6].sin(), 2 * 8 * 4),
    "a mask": (lambda table, ids: (table[:2] > 0).float(), 2 * 8),
}


@pytest.mark.parametrize("case", SMALLER)
def test_a_large_tensor_is_not_copied_for_a_small_value(case, device, installed):
    value_of, size = SMALLER[case]
    table, ids = ramp(512, device).view(64, 8), torch.tensor([5, 1], device=device)
    x, wanted = ramp(16, device).view(2, 8).clone().requires_grad_(), value_of(table, ids)
    result = torch.compile(lambda x, table, ids: value_of(table, ids) * x)(x, table, ids)
    table.data.neg_()
    ids.data.zero_()
    assert saved_beside(result) == [size]
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], wanted)


def test_the_tensor_itself_is_not_kept(device, installed):
    compiled, x = torch.compile(lambda y: (2 * y).sin()), ramp(8, device).requires_grad_()
    compiled(x + 1)  # whose input the compiler may hold
    result = compiled(y := x + 1)
    memory = weakref.ref(y.untyped_storage())
    del y
    assert (memory(), saved_beside(result)) == (None, [32])
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * (2 * x + 2).cos())


def layers_that_copy_a_part(x, state):
    for shift in range(8):
        x = Bend.apply((x * state[shift][1:].clone() + 1) / 2 + x, 0.5)
    return x


@pytest.mark.parametrize("function", [sine, layers_that_copy_a_part])
def test_a_later_pass_may_retain_the_graph(function, device, installed):
    def gradient_of(function):
        x = ramp(8, device).requires_grad_()
        function(x, state).sum().backward()
        loss = function(x, state).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad

    state = ramp(8, device) if function is sine else [ramp(9, device) for _ in range(8)]
    check(gradient_of, torch.compile(function), function, rtol=1e-4, atol=0)


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_pass_that_overwrites_a_copy_is_not_served_to_a_retained_graph(device, installed):
    def program(x, state):
        return sine(x, state), x.cumsum(0)[:4].cumsum(0).sin()

    def gradients(function, passes):
        restart()
        x = ramp(8, device).requires_grad_()
        first, second = function(x, ramp(8, device))
        loss = first.square().sum() + second.sum()
        return [torch.autograd.grad(loss, x, retain_graph=passes > 1) for _ in range(passes)]

    for passes, hits in ((1, 0), (2, 1)):
        counters.clear()
        check(functools.partial(gradients, passes=passes), torch.compile(program), program)
        assert counters["inductor"]["fxgraph_cache_hit"] == hits


@torch._functorch.config.patch(activation_memory_budget=0)
def test_a_graph_that_is_to_save_only_its_inputs(device, installed):
    def program(x, state):
        return Bend.apply(state[1:].sin() * x[1:], 0.5).tanh()

    check(lambda f: gradient(f, device), torch.compile(program), program, rtol=1e-4, atol=0)


def test_memory_that_the_graph_reads_beside_a_tensor(device, installed):
    def beside(x, state):
        return sine(x, state.as_strided([8], [1]))

    def gradient_of(function):
        buffer = ramp(24, device)
        return gradient(function, device, lambda _: bump(buffer), lambda _: buffer[:16:2])

    check(gradient_of, torch.compile(beside), beside)


def test_a_branch(device, installed):
    compiled = torch.compile(
        lambda x, state: torch.cond(x.sum() > -99, sine, torch.add, (x, state))
    )
    torch.testing.assert_close(gradient(compiled, device), gradient(sine, device))


BRANCHES = {
    "a weight": lambda x, large: x @ large[:8],
    "a table": lambda x, large: large[torch.arange(2, device=x.device)] * x,
    "a part": lambda x, large: large[:2].sin() * x,
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branchs_operand_is_not_copied_if_it_is(branch, device, installed):
    def program(x, large):
        return torch.cond(x.sum() > -99, BRANCHES[branch], lambda x, _: x + 1, (x, large))

    x, large = ramp(16, device).view(2, 8).clone(), ramp(64, device).view(8, 8).clone()
    result = torch.compile(program)(x.requires_grad_(), large)
    assert max(saved_beside(result, large)) < large.nbytes
    wanted = BRANCHES[branch](x, large)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, wanted)))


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

    check(gradient_of, torch.compile(program), program)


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

    check(gradients, torch.compile(sine), sine)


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

    check(gradients, torch.compile(sine), sine)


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
        saved = {each.data_ptr() for each in getattr(result.grad_fn, "saved_tensors", ())}
        for exposed, saved_in_eager in states:
            assert program is not compiled or saved_in_eager.data_ptr() in saved
            bump(exposed)
        return torch.autograd.grad(result.sum(), x)

    layer = layer_with_a_kernel
    program = stack_of(torch.compiler.nested_compile_region(layer) if is_region else layer)
    compiled = torch.compile(program)
    check(gradient_of, compiled, stack_of(layer), rtol=1e-4, atol=0)
    assert bool(inductor_dedup.report().to_dict()["layers"].get("found")) != is_region


@pytest.mark.parametrize("is_region", [False, True], ids=["pieces", "regions"])
def test_what_one_layer_hands_the_next_is_not_copied(is_region, device, installed):
    def layer(x, state):
        return Bend.apply((2 * x).sin() * state, 0.5)

    program = stack_of(torch.compiler.nested_compile_region(layer) if is_region else layer)
    x, states = ramp(8, device).requires_grad_(), [ramp(8, device) + 1 for _ in range(8)]
    with testing.record() as seen:
        result = torch.compile(program)(x, states)
    assert len(set(re.findall(r"\bold_value\w*", seen.modules[0]))) == 1  # of the first `x`
    x.data.add_(1)
    wanted = program(y := ramp(8, device).requires_grad_(), states)
    got, wanted = torch.autograd.grad([result.sum(), wanted.sum()], [x, y])
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)


def test_a_tensor_subclass(device, installed):
    def gradient_of(function):
        x = TwoTensor(ramp(8, device), ramp(8, device)).requires_grad_()
        result = function(x, state := TwoTensor(ramp(8, device), 2 * ramp(8, device)))
        bump(state.b)
        return torch.autograd.grad(result.sum(), x)[0].b

    for _ in ("compiled", "cached"):
        check(gradient_of, torch.compile(sine), sine)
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
def test_the_code_is_stocks_if(case, device):
    gradient(torch.compile(AS_EAGER[case]), device)
    restart()
    counters.clear()
    inductor_dedup.install(strict=True)
    check(lambda f: gradient(f, device), torch.compile(AS_EAGER[case]), AS_EAGER[case])
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (8 * x).int().cumsum(0) / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


EXPOSED = {
    "an input": lambda x: x,
    "a result": lambda x: x.cumsum(0),
    "through ints": Rounded.apply,
}


@pytest.mark.parametrize("exposed", EXPOSED)
def test_a_double_backward_is_refused_as_in_stock_also_from_a_cache(exposed, device, installed):
    def program(x):
        y = EXPOSED[exposed](x)
        return y, (2 * y).sin().sum()

    for hits in (0,) if exposed == "through ints" else (0, 1):  # stock caches no Function
        restart()
        counters.clear()
        loss = torch.compile(program)(x := 2 * ramp(8, device).requires_grad_())[1]
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.testing.assert_close(slope, torch.autograd.grad(program(x)[1], x)[0])
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(x.sum() + slope.square().sum(), x)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


def layer_of_a_part(x, state):
    return Bend.apply(torch.cat([(2 * x[:6]).sin(), x[6:]]) * state, 0.5)


@pytest.mark.parametrize("way", ["a region's result", "a region's donation", "a layer's part"])
def test_a_double_backward_through_subgraphs_is_refused(way, device, installed):
    last = torch.tanh if way == "a region's result" else torch.sin
    region = torch.compiler.nested_compile_region(lambda x, _: last(x.cumsum(0)))
    compiled = torch.compile(stack_of(layer_of_a_part if way == "a layer's part" else region))
    x, states = ramp(8, device).requires_grad_(), [ramp(8, device) for _ in range(8)]
    with pytest.raises(RuntimeError, match=r"double backward|create_graph=False"):
        (slope,) = torch.autograd.grad(compiled(x, states).sum(), x, create_graph=True)
        torch.autograd.grad(x.sum() + slope.square().sum(), x)


def times_detached(x, _):
    return x * (y := x.detach().cumsum(0)).sin(), y


@pytest.mark.parametrize("function", [lambda *args: [sine(*args)], times_detached])
def test_a_gradient_that_has_no_derivative_may_be_differentiated(function, device, installed):
    def second(function):
        x = ramp(8, device).requires_grad_()
        (slope,) = torch.autograd.grad(function(x, ramp(8, device))[0].sum(), x, create_graph=True)
        return torch.autograd.grad((slope * x).sum(), x)

    check(second, torch.compile(function), function)


def test_a_jagged_gradient_keeps_its_offsets(device, installed):
    def loss(jagged):
        return (2 * jagged).values().square().mean()

    def gradient_of(function):
        values = ramp(24, device).view(6, 4).requires_grad_()
        offsets = torch.tensor([0, 2, 6], device=device)
        jagged = torch.nested.nested_tensor_from_jagged(values, offsets)
        return torch.autograd.grad(function(jagged), values)

    torch.testing.assert_close(gradient_of(torch.compile(loss)), gradient_of(loss))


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
@pytest.mark.parametrize("is_static", [False, True], ids=["an input", "a buffer"])
def test_with_cuda_graphs(is_static, device, installed):
    state = ramp(8, device)
    if is_static:
        torch._dynamo.mark_static_address(state)
    counters.clear()
    compiled = torch.compile(sine, mode="reduce-overhead")
    for write in [*[lambda _: None] * 5, bump, WRITES["data"], WRITES["a table of addresses"]]:
        wanted = state.sin()
        torch.testing.assert_close(gradient(compiled, device, write, lambda _: state)[0], wanted)
    manager = torch._inductor.cudagraph_trees.get_manager(torch.cuda.current_device())
    assert (manager.new_graph_id().id, counters["inductor"]["cudagraph_skips"]) == (2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_number_on_the_cpu(mode, device, installed):
    def scaled(x, step):
        return x * (step + 1)

    compiled, step = torch.compile(scaled, mode=mode), torch.zeros(())
    for number in range(1, 5):
        got, _ = gradient(compiled, device, WRITES["data"], lambda _: step)
        assert got.tolist() == [number] * 8


@pytest.mark.gpu
def test_a_step_that_the_program_captures(device, installed):
    compiled, graph, stream = torch.compile(sine), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        gradient(compiled, device)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        got = gradient(compiled, device)
    graph.replay()
    torch.testing.assert_close(got, gradient(sine, device))
