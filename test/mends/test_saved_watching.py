"""A large saved tensor is copied only if it is written, and that copy is proven right."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from cases import ramp
from overwrites import (
    LARGE,
    add_into,
    as_if_large,
    bump,
    gradient,
    in_a_checkpoint,
    noting_copies,
    sine,
)
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import inductor_dedup
from inductor_dedup.mends.saved.checksums import Checksum
from inductor_dedup.mends.saved.steps import CHECKED_STEPS
from inductor_dedup.mends.saved.watching import Slot


@pytest.fixture
def copies():
    with noting_copies() as sizes:
        yield sizes


def leave_alone(state):
    pass


def large_gradient(function, device, write):
    x, state = (torch.linspace(0, 1, LARGE, device=device) for _ in range(2))
    result = function(x.requires_grad_(), state)
    write(state)
    return torch.autograd.grad(result.sum(), x)


def check_large(compiled, device, write):
    torch.testing.assert_close(*(large_gradient(f, device, write) for f in (compiled, sine)))


def test_a_kernel_may_write_from_the_first_steps_on(device, installed):
    compiled = torch.compile(sine)
    for write in [*[leave_alone] * (CHECKED_STEPS - 1), bump, leave_alone, bump]:
        check_large(compiled, device, write)


def test_a_kernel_may_restore_what_a_hidden_write_has_changed(device, installed):
    def write(state):
        state.data[:8] = 0
        add_into[(1,)](torch.linspace(0, 1, LARGE, device=device), 1.0, state)

    compiled = torch.compile(sine)
    for _ in range(CHECKED_STEPS + 1):
        check_large(compiled, device, write)


@pytest.mark.parametrize(
    "write",
    [lambda t: t.data[-1].neg_(), lambda t: setattr(t, "data", -t)],
    ids=["in place", "replaced"],
)
def test_a_hidden_write_is_an_error(write, device, installed):
    compiled = torch.compile(sine)
    check_large(compiled, device, lambda state: setattr(state, "data", state.clone()))
    with pytest.raises(RuntimeError, match=rf"\[{LARGE}\] .* something other than a Triton kernel"):
        large_gradient(compiled, device, write)


def test_a_kernel_that_first_changes_it_later_is_an_error(device, installed):
    compiled = torch.compile(sine)
    for _ in range(CHECKED_STEPS):
        check_large(compiled, device, leave_alone)
    with pytest.raises(RuntimeError, match="which the kernel add_into has changed"):
        large_gradient(compiled, device, bump)
    check_large(compiled, device, bump)


def test_a_later_write_that_changes_nothing_is_no_error(device, installed):
    compiled = torch.compile(sine)
    for write in [*[leave_alone] * CHECKED_STEPS, lambda state: bump(state, 0.0)]:
        check_large(compiled, device, write)


def test_a_part_that_the_graph_does_not_read_may_be_written_at_any_step(device, installed):
    def first_row(x, state):
        return sine(x[:8], state[:8])

    def write(state):
        state.data[-1] = 0

    compiled = torch.compile(first_row)
    for each in [*[write] * CHECKED_STEPS, lambda state: bump(state[8:16])]:
        torch.testing.assert_close(
            *(large_gradient(f, device, each) for f in (compiled, first_row))
        )


def test_a_hook_on_the_tensor_itself_may_round_it(device, installed, copies):
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    result = torch.compile(sine)(x, state)
    result.grad_fn._raw_saved_tensors[0].register_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
    torch.testing.assert_close(
        torch.autograd.grad(result.sum(), x)[0], state.bfloat16().float().sin()
    )


def test_a_parameter_may_be_a_shard_until_the_backward_pass(device, installed, copies):
    def write(state):
        whole, state.data = state.clone(), state[:2].clone()
        assert results[0].grad_fn.saved_tensors[0].shape == (2,)
        state.data = whole

    compiled, results = torch.compile(sine), []
    got = gradient(lambda *args: results.append(compiled(*args)) or results[0], device, write)
    torch.testing.assert_close(got, gradient(sine, device, leave_alone))


def test_a_hook_may_offload_a_tensor_that_is_copied(device, installed, copies):
    compiled = torch.compile(sine)
    gradient(compiled, device)  # from now on each forward pass takes a copy
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda packed: packed):
        result = compiled(x, state)
    memory = weakref.ref(state.untyped_storage())
    state.data = state.new_empty(0)
    assert (memory(), copies) == (None, [32, 32])
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], ramp(8, device).sin())


def reentrant(*args):
    return checkpoint(*args, use_reentrant=True)


RUNS = {  # how a layer is run, and its checksums in both passes
    "plainly": (lambda layer, *args: layer(*args), 2),
    "with a call that is dropped": (lambda layer, *args: [layer(*args), layer(*args)][0], 3),
    "in a checkpoint": (in_a_checkpoint, 2),
    "in a reentrant one": (reentrant, 2),
    "in both": (lambda layer, *args: reentrant(in_a_checkpoint, layer, *args), 3),
    "with and without": (lambda layer, x, s: layer(in_a_checkpoint(layer, x, s), s + 1), 4),
}


def checksums_by_step(step, steps):
    with (
        mock.patch.object(Slot, "checksum", autospec=True, side_effect=Slot.checksum) as taken,
        as_if_large(),
    ):
        for _ in range(steps):
            taken.reset_mock()
            step()
            yield taken.call_count


@pytest.mark.parametrize("run", RUNS)
def test_checksums_are_taken_in_the_first_steps_only(run, device, installed):
    compiled, (run, checksums) = torch.compile(sine), RUNS[run]

    def step():
        x = ramp(8, device).requires_grad_() * 1
        for i in range(5):
            x = run(compiled, x, ramp(8, device) + i)
        x.sum().backward()

    counts = list(checksums_by_step(step, CHECKED_STEPS + 2))
    assert counts == [5 * checksums] * CHECKED_STEPS + [0, 0]


def test_checksums_end_also_if_no_backward_pass_follows(device, installed):
    compiled, x = torch.compile(sine), ramp(8, device).requires_grad_()
    counts = list(checksums_by_step(lambda: compiled(x, ramp(8, device)), 8))
    assert counts == [1] * 6 + [0] * 2


def test_a_write_after_the_backward_pass_has_no_later_forward_pass_copy(device, installed, copies):
    compiled, state, losses = torch.compile(sine), ramp(8, device), []
    for _ in range(CHECKED_STEPS + 2):
        copies.clear()
        losses.append(compiled(ramp(8, device).requires_grad_(), state).sum())
        assert copies == []
        losses[-1].backward(retain_graph=True)
        bump(state)
    assert copies == [32]


def test_overlapping_windows_are_copied_as_the_memory_that_they_share(device, installed, copies):
    def gradient_of(function):
        signal = ramp(100, device)
        result = function(x := ramp(8, device).requires_grad_(), signal[4:].unfold(0, 8, 1))
        bump(signal[8:16])
        return torch.autograd.grad(result.sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))
    assert copies == [96 * 4]


def test_a_checksum_depends_on_every_byte_and_its_place_but_not_on_strides(device):
    values = torch.arange(3 * 2**20, device=device, dtype=torch.float32).view(3, -1)
    values[0, 0] = torch.nan
    random_state = torch.get_rng_state()
    checksum = Checksum([values])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert checksum.matches(Checksum([values.t().contiguous().t()]))
    assert not checksum.matches(Checksum([values[[0, 2, 1]]]))
    values[2, -2:] = values[2, -2:].flip(0)
    assert not checksum.matches(Checksum([values]))


def test_a_graph_outlasts_a_new_installation(device, installed, copies):
    def write(state):
        inductor_dedup.install(strict=True, tuning="key")
        bump(state)

    compiled = torch.compile(sine)
    torch.testing.assert_close(gradient(compiled, device, write), gradient(sine, device))
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(gradient(compiled, device), gradient(sine, device))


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


def test_a_call_under_other_hooks_is_not_taken_for_a_checkpointed_one(device, installed, copies):
    def gradient_of(function):
        x, state = ramp(8, device).requires_grad_(), ramp(8, device)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            y = function(x, state)
        bump(state)
        return torch.autograd.grad(in_a_checkpoint(function, y, state).sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))


def test_a_hook_may_look_at_the_saved_tensors(device, installed, copies):
    def function(x, state):
        result = torch.compile(sine)(x, state)
        result.register_hook(lambda _: result.grad_fn.saved_tensors and None)
        return result

    torch.testing.assert_close(gradient(function, device), gradient(sine, device))


def test_a_backward_pass_that_fails_leaves_nothing_watched(device, installed, copies):
    x, state = ramp(8, device).requires_grad_(), ramp(8, device)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        in_a_checkpoint(torch.compile(sine), x, state).sum().backward()
    gc.collect()
    bump(state)
    assert copies == []


def refill(state):
    """As FSDP does with a parameter."""
    state.untyped_storage().resize_(0)
    state.untyped_storage().resize_(32)
    state.data.zero_()
    add_into[(1,)](ramp(8, state.device), 1.0, state)


HARMLESS = {
    "it is only read": lambda state: add_into[(1,)](state, 1.0, torch.ones_like(state)),
    "its memory is freed and filled again": refill,
}


@pytest.mark.parametrize("case", HARMLESS)
def test_nothing_is_copied_if(case, device, installed, copies):
    got = gradient(torch.compile(sine), device, HARMLESS[case])
    torch.testing.assert_close(got, gradient(sine, device, HARMLESS[case]))
    assert copies == []


def test_a_copy_has_no_gaps_and_no_repeats(device, installed, copies):
    def gradient_of(function):
        buffer = ramp(1000, device)
        result = function(x := ramp(8, device).requires_grad_(), buffer[100:900:100].expand(3, 8))
        bump(buffer[200:208])
        return torch.autograd.grad(result.sum(), x)

    torch.testing.assert_close(gradient_of(torch.compile(sine)), gradient_of(sine))
    assert copies == [32]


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
