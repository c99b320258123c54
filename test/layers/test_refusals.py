"""Each reason for not sharing has a program here, which is right and is reported with it."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from cases import split
from stacks import WIDTH, Bend, Layer, attend, check, kept_apart, pieces, run_bend, stack, through
from support import TORCH
from torch._higher_order_ops import effects
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import inductor_dedup
from inductor_dedup.layers.reasons import Reason

pytestmark = pytest.mark.usefixtures("installed")
DEPTH = 7
PIECE, WHOLE = "a repeated layer", "the whole graph"


@dataclass
class Program:
    """A stack whose layers have `middle` between their matmuls, run inside `around`."""

    reason: Reason
    title: str
    middle: Callable = torch.tanh
    detail: str | None = None
    around: Callable = lambda layers, x: through(layers)(x)
    train: bool = False
    settings: dict = field(default_factory=dict)  # for torch's configs, by their full names
    within: Callable = contextlib.nullcontext  # the block that it is compiled in
    since: tuple = (2, 9)
    until: tuple = TORCH
    needs_gpu: bool = False


def custom_op(name, body, *, fake=torch.empty_like, **declared):
    op = torch.library.custom_op(
        f"refusals::{name}", body, schema="(Tensor x) -> Tensor", mutates_args=(), **declared
    )
    op.register_fake(fake)
    op.register_autograd(lambda ctx, grad: grad)
    return op


seeded = custom_op("seeded", torch.clone, tags=[torch.Tag.nondeterministic_seeded])
gappy = custom_op("gappy", lambda x: with_gaps(x).copy_(x), fake=lambda x: with_gaps(x))
plain = custom_op("plain", torch.clone)


def checkpointed_between_activations(layers, x):
    for layer in layers:
        x = checkpoint(lambda x, layer=layer: layer(x.sin()).cos(), x, use_reentrant=False)
    return x


def with_gaps(x):
    return x.new_empty_strided(x.shape, (2 * WIDTH, 1))


def in_backward(name, gradient):
    """An op that is harmless in Dynamo's graph. Only its backward formula shows the reason."""
    op = custom_op(name, torch.clone)
    op.register_autograd(lambda ctx, grad: gradient(grad))
    return op


@torch.library.custom_op(
    "refusals::seeded_in_place", mutates_args=["x"], tags=[torch.Tag.nondeterministic_seeded]
)
def seeded_in_place(x: torch.Tensor) -> None:
    pass


def through_seeded_in_place(grad):
    seeded_in_place(copy := grad.clone())
    return copy


@torch.compiler.allow_in_graph
def foreign(x):
    return x.sin()


def annotated(x):
    with torch.fx.traceback.annotate({"stage": 1}):
        return x.sin()


def without_grad(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale


def with_policy(x):
    return checkpoint(torch.sin, x, use_reentrant=False, context_fn=CONTEXTS)


CONTEXTS = functools.partial(
    create_selective_checkpoint_contexts, lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE
)


def with_assertion(x):
    torch._assert_async(x.abs().sum() >= 0)
    return x.sin()


def far_apart(layers, x):
    early = [x.sin(), x.cos(), x.sin(), x.cos(), x.sin()]
    return through(layers)(x) + early[0] + early[1] + early[2] + early[3] + early[4]


def under_vmap(layers, x):
    """The layers' own tensors are not batched, so only their call shows the transform."""

    def row_plus_stack(row):
        y = bent
        for layer in layers:
            y = plain(plain(y @ layer.up).tanh() @ layer.down)
        return row + y.sum(0)

    bent = Bend.apply(x, 0.5)
    return torch.vmap(row_plus_stack)(x)


def with_tangents(layers, x):
    """A piece has no formula for forward mode."""
    bent = Bend.apply(x, 0.5)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        y = forward_ad.make_dual(bent, x)
        for layer in layers:
            y = attend(attend(y @ layer.up).tanh() @ layer.down)
        return forward_ad.unpack_dual(y).tangent


def with_own_gradient(layers, x):
    return through(layers)(x) + torch.func.grad(lambda x: x.sin().sum())(x)


class Twice(torch.autograd.Function):
    """Returns one tensor under two names."""

    @staticmethod
    def forward(ctx, x):
        bent = run_bend(x)
        return bent, bent.view_as(bent)

    @staticmethod
    def backward(ctx, grad, other):
        return (grad + other) * 0.5


def two_names(x):
    bent, same = Twice.apply(x)
    return split(bent) * split(same)


class FirstHalf(torch.autograd.Function):
    """Returns a view with gaps, of a tensor that has none."""

    @staticmethod
    def forward(ctx, x):
        return run_bend(x.repeat(1, 2))[:, :WIDTH]

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


def doubled(x):
    """Dynamo's graph does not show this write, and AOTAutograd would make it after the piece."""
    both = [split(x), split(x)]
    torch._foreach_mul_(both, 2.0)
    return torch.mul(*both)


picky = custom_op("picky", torch.clone)
picky.register_autograd(
    lambda ctx, grad: grad if grad.is_contiguous() else grad + 1e-9 * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


turning = in_backward("turning", lambda grad: grad.t().contiguous().t())


def convolved(x):
    return F.conv1d(x[:, None], x.new_ones(1, 1, 1))[:, 0]


convolving_outside = in_backward("convolving_outside", convolved)


def turns_the_gradient(x):
    return turning(split(picky(x)))


scaled = torch.library.custom_op(
    "refusals::scaled",
    lambda x, z: x * abs(z),
    schema="(Tensor x, Scalar z) -> Tensor",
    mutates_args=(),
)
scaled.register_fake(lambda x, z: torch.empty_like(x))


@torch._dynamo.nonstrict_trace
def not_traced(x):
    return x.sin()


noisy = custom_op("with_effects", torch.clone)
effects._register_effectful_op(noisy._opoverload, effects._EffectType.ORDERED)


def in_two_branches(grad):
    branches = (lambda grad: (grad + 0.0,), lambda grad: (grad * 1.0,))
    return torch.ops.higher_order.cond(grad.sum() > 0, *branches, (grad,))[0]


def masked(x):
    y = x.tanh()
    y[x > 0] = x.new_zeros(())
    return y


def unaligned_gradient(layers, x):
    results = [x := split(Bend.apply(layer(x), 0.5)) for layer in layers]
    tail = Bend.apply(layers[0](results[-1]), 0.5)
    return torch.cat([x.new_zeros(1), tail.flatten()])


def setting(name, value=True):
    return Program(Reason.SETTING, WHOLE, detail=name.rpartition(".")[2], settings={name: value})


PROGRAMS = {
    "as_strided": Program(
        Reason.ADDRESSES, "as_strided", lambda x: x.as_strided(x.shape, x.stride()).sin()
    ),
    "annotation": Program(Reason.ANNOTATED, "sin", annotated, since=(2, 10)),
    "policy": Program(Reason.CHECKPOINT_POLICY, "tag_activation_checkpoint", with_policy),
    "cond": Program(
        Reason.CONTROL_FLOW,
        "cond",
        lambda x: torch.cond(x.shape[0] > x.new_ones(()), torch.sin, torch.cos, [x]),
    ),
    "nonzero": Program(
        Reason.DATA_DEPENDENT,
        "nonzero",
        lambda x: x + x.nonzero().sum() / 1024,
        settings={"_dynamo.capture_dynamic_output_shape_ops": True},
    ),
    "allow_in_graph": Program(Reason.FOREIGN_FUNCTION, "foreign", foreign),
    "far apart": Program(Reason.FUSES_FAR_AWAY, "cos", around=far_apart),
    "far apart, where it is read": Program(Reason.FUSES_FAR_AWAY, "add", around=far_apart),
    "no_grad": Program(Reason.MODE_CHANGE, "_set_grad_enabled", without_grad, train=True),
    "partition": Program(Reason.NO_CUDA_GRAPH, "split", split),
    "partition in backward": Program(
        Reason.NO_CUDA_GRAPH, PIECE, in_backward("splitting", split), train=True
    ),
    "complex": Program(Reason.NOT_PLAIN, "complex", lambda x: torch.complex(x, x).abs()),
    "complex in backward": Program(
        Reason.NOT_PLAIN,
        PIECE,
        in_backward("complex", lambda grad: torch.complex(grad, grad).real),
        train=True,
    ),
    "item": Program(
        Reason.OPAQUE_VALUE,
        "item",
        lambda x: x * x.mean().item(),
        "SymFloat",
        settings={"_dynamo.capture_scalar_outputs": True},
    ),
    "complex number": Program(Reason.OPAQUE_VALUE, "scaled", lambda x: scaled(x, 1j), "complex"),
    "nonstrict_trace": Program(
        Reason.CONSTANT, "flat_apply_capture", not_traced, since=(2, 11), until=(2, 11)
    ),
    "effects": Program(Reason.SIDE_EFFECTS, "with_effects", noisy),
    "cond in backward": Program(
        Reason.CONTROL_FLOW, PIECE, in_backward("branching", in_two_branches), train=True
    ),
    "a mask as an index": Program(Reason.NO_CUDA_GRAPH, PIECE, masked, since=(2, 11)),
    "two names": Program(Reason.ALIASED_RESULT, PIECE, two_names, train=True),
    "saved tensor hooks": Program(
        Reason.SAVED_TENSOR_HOOKS,
        PIECE,
        within=lambda: torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x),
        train=True,
    ),
    "saves others": Program(Reason.SAVES_OTHERS, WHOLE, turns_the_gradient, train=True),
    "tunes early": Program(
        Reason.TUNES_EARLY,
        WHOLE,
        settings={"_inductor.triton.autotune_at_compile_time": True},
        until=(2, 9),
    ),
    "seeded op": Program(Reason.RANDOM, "seeded", seeded),
    "random in backward": Program(
        Reason.RANDOM,
        PIECE,
        in_backward("noisy", lambda grad: grad + 0 * torch.rand_like(grad)),
        train=True,
        since=(2, 10),
    ),
    "seeded write in backward": Program(
        Reason.RANDOM, PIECE, in_backward("writing", through_seeded_in_place), train=True
    ),
    "assertion": Program(Reason.SIDE_EFFECTS, "_assert_async", with_assertion),
    "constant": Program(
        Reason.CONSTANT, PIECE, lambda x: x * x.new_tensor([0.5] * WIDTH), needs_gpu=True
    ),
    "convolution": Program(
        Reason.CONVOLUTION, WHOLE, around=lambda layers, x: through(layers)(convolved(x))
    ),
    "convolution in backward": Program(
        Reason.CONVOLUTION, PIECE, in_backward("convolving", convolved), train=True
    ),
    "convolution in backward, outside": Program(
        Reason.CONVOLUTION,
        PIECE,
        around=lambda layers, x: through(layers)(split(convolving_outside(x))),
        train=True,
    ),
    "gaps": Program(Reason.GAPS, PIECE, lambda x: split(gappy(x)).sin()),
    "a slice as a result": Program(
        Reason.GAPS, PIECE, lambda x: split(FirstHalf.apply(x)).sin(), train=True
    ),
    "a write that needs a gradient": Program(Reason.WRITES_INPUT, PIECE, doubled, train=True),
    "saved gaps": Program(Reason.GAPS, PIECE, lambda x: gappy(x).sin(), train=True),
    "vmap": Program(Reason.TRANSFORMED, PIECE, around=under_vmap),
    "forward ad": Program(
        Reason.WATCHES_GRADIENTS, WHOLE, detail="_enter_dual_level", around=with_tangents
    ),
    "two devices": Program(
        Reason.TWO_DEVICES, PIECE, lambda x: x.cpu().sin().cuda(), needs_gpu=True
    ),
    "unaligned gradient": Program(Reason.UNALIGNED, WHOLE, around=unaligned_gradient, train=True),
    "t_": Program(Reason.CHANGES_IN_PLACE, WHOLE, lambda x: x.t().sin().t_(), "t_"),
    "func.grad": Program(
        Reason.WATCHES_GRADIENTS,
        WHOLE,
        detail="_saved_tensors_hooks_disable",
        around=with_own_gradient,
    ),
    "checkpoints with no kernel at their edges": Program(
        Reason.NO_CUT, WHOLE, around=checkpointed_between_activations
    ),
    "a setting": setting("_inductor.memory_planning"),
    "a memory budget": setting("_functorch.activation_memory_budget", 0.5),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_reason(device, name):
    program = PROGRAMS[name]
    if not program.since <= TORCH <= program.until or (program.needs_gpu and device != "cuda"):
        pytest.skip("the program cannot be compiled here")
    layers = stack(device, lambda _: Layer(program.middle), DEPTH)
    with contextlib.ExitStack() as patches:
        for path, value in program.settings.items():
            package, setting = path.split(".", 1)
            patches.enter_context(getattr(torch, package).config.patch({setting: value}))
        patches.enter_context(program.within())
        fn = functools.partial(program.around, layers)
        check(layers, train=program.train, fn=fn)
    assert f"{program.title}: {program.reason.refusal(program.detail).message}" in kept_apart()
    if program.title == WHOLE:
        assert pieces() == (0, 0)
    remedies = inductor_dedup.report().advice
    assert remedies.get(f"layers {program.reason.name.lower()}") == program.reason.remedy
