"""Under ``torch.func``, a Function has the derivatives that it has in eager mode."""

import pytest
import torch
from cases import STATIC, launch, ramp, scale
from support import TORCH
from torch.func import grad, jacrev, jvp, vjp, vmap

import inductor_dedup


class Steeper(torch.autograd.Function):
    """Its backward pass is not its forward pass's derivative."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin().view(x.shape))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, upstream: 3 * upstream * ctx.saved_tensors[0])


class Launching(Steeper):
    forward = staticmethod(lambda x: launch(scale, x, 2.0))


class OwnMap(Steeper):
    generate_vmap_rule = False
    vmap = staticmethod(lambda info, dimensions, x: (5 * x, dimensions[0]))


class OwnTangent(Steeper):
    jvp = staticmethod(lambda ctx, tangent: 7 * tangent)


def steeper(x):
    return Steeper.apply(x)


def broken(x):
    torch._dynamo.graph_break()
    return x.sin()


def first_derivative(x, w):
    return grad(lambda x: steeper(x * x).sum())(x.detach()) * w


# In each, `x` and `w` are also differentiated from outside.
PROGRAMS = {
    "vmap": lambda x, w: vmap(steeper)(x),
    "vmap, with a weight": lambda x, w: vmap(lambda row: steeper(row * w[0]))(x),
    "grad": lambda x, w: grad(lambda x: steeper(x).sum())(x),
    "vmap of grad": lambda x, w: vmap(grad(steeper))(x),
    "vjp": lambda x, w: vjp(steeper, x)[1](w)[0],
    "vjp, with a break": lambda x, w: vjp(broken, x)[1](w)[0],
    "jacrev": lambda x, w: jacrev(steeper)(x),
    "its own vmap": lambda x, w: w * vmap(lambda row: OwnMap.apply(row))(x.detach()),
    "its own jvp": lambda x, w: w * jvp(lambda x: OwnTangent.apply(x), (x.detach(),), (x,))[1],
}
# In these Dynamo sees that the Function needs a gradient.
SEEN = {
    "grad, after an op": lambda x, w: grad(lambda x: steeper(x * x).sum())(x),
    "grad, before a weight": lambda x, w: grad(lambda x: (steeper(2 * x) * w).sum())(x.detach()),
    "grad of grad": lambda x, w: w * grad(grad(lambda x: steeper(x * x)))(x.detach()[0]),
    "grad, of a launch": lambda x, w: grad(lambda x: Launching.apply(x * x).sum())(x),
    "vjp, of a weight": lambda x, w: vjp(lambda x: steeper(2 * x), x.detach())[1](w)[0],
}
seen = pytest.mark.skipif(TORCH < (2, 11), reason="Dynamo raises, as in stock")


def outcome(program, device):
    x, w = ramp(4, device).requires_grad_(), (ramp(4, device) + 1).requires_grad_()
    result = program(x, w)
    return result, torch.autograd.grad(result.sum() + (x + w).sum(), (x, w))


def compiled(program, **options):
    return torch.compile(program, backend="aot_eager", **options)


@pytest.mark.parametrize("name", [*PROGRAMS, *(pytest.param(n, marks=seen) for n in SEEN)])
def test_every_derivative_is_eagers(name, device, installed):
    program = (PROGRAMS | SEEN)[name]
    torch.testing.assert_close(outcome(compiled(program), device), outcome(program, device))


def without_a_second(x, w):
    with torch.no_grad():
        slope = grad(lambda x: steeper(x * w).sum())(x)
    return slope * w


@seen
@pytest.mark.parametrize("program", [first_derivative, without_a_second])
def test_a_first_derivative_stays_one_graph(program, device, installed):
    got = outcome(torch.compile(program, **STATIC), device)
    torch.testing.assert_close(got, outcome(program, device))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("vmap", "its own `backward`"), pytest.param("grad of grad", "second derivative", marks=seen)],
)
def test_under_fullgraph_the_error_names_the_cause(name, cause, device, installed):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=cause):
        outcome(compiled((PROGRAMS | SEEN)[name], **STATIC), device)


@pytest.mark.parametrize(
    ("name", "is_wrong"),
    [
        ("vmap", True),
        ("grad", True),
        ("vjp, with a break", TORCH < (2, 12)),
        ("its own vmap", TORCH < (2, 16)),
        ("its own jvp", TORCH < (2, 16)),
    ],
)
def test_switched_off_they_are_wrong(name, is_wrong, device):
    inductor_dedup.install(disable="launches")
    got, wanted = (outcome(each, device)[1] for each in (compiled(PROGRAMS[name]), PROGRAMS[name]))
    assert all(map(torch.allclose, got, wanted)) != is_wrong
