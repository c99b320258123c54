"""An ``autograd.Function`` gets eager mode's gradients when results share memory."""

import pytest
import torch
from cases import function, ramp
from processes import python
from support import TORCH, restart

import inductor_dedup

TWINS = {
    "detached": lambda y: y.detach(),
    "a view": lambda y: y.view(8),
    "times one": lambda y: y * 1,
    "the same": lambda y: y.contiguous(),
}


def weighing(ctx, first, second):
    """No derivative of anything, so a gradient in the wrong place shows."""
    return 2 * first + 7 * second.sum()


def gradient(program, device):
    x = ramp(8, device).requires_grad_()
    loss = sum((place + 1) * result.sum() for place, result in enumerate(program(x)))
    return torch.autograd.grad(loss, x)[0]


def with_a_twin(twin, is_marked):
    def forward(ctx, x):
        torch._dynamo.graph_break()
        y = 2 * x
        other = twin(y)
        if is_marked:
            ctx.mark_non_differentiable(other)
        return y, other

    Twins = function(forward, weighing)
    return lambda x: (Twins.apply(x)[0] * x,)


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("twin", TWINS)
def test_results_after_a_break_are_one_object_only_as_in_eager(twin, is_marked, device, installed):
    program = with_a_twin(TWINS[twin], is_marked)
    torch.testing.assert_close(gradient(torch.compile(program), device), gradient(program, device))


def test_switched_off_they_are_one_object(device):
    inductor_dedup.install(disable="launches")
    program = with_a_twin(TWINS["detached"], False)
    assert not torch.allclose(gradient(torch.compile(program), device), gradient(program, device))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("twin", ["detached", "a view", "times one"])
def test_so_are_those_of_a_graph_that_was_compiled_outside(twin, dynamic, device, installed):
    helper = torch.compile(lambda x: (y := 2 * x, TWINS[twin](y)), dynamic=dynamic)
    Twins = function(lambda ctx, x: helper(x), weighing)
    with torch.no_grad():
        helper(ramp(8, device).requires_grad_())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert gradient(lambda x: Twins.apply(x)[:1], device).tolist() == [2] * 8


@pytest.mark.skipif(TORCH < (2, 10), reason="stock itself never hits here")
def test_twins_stay_apart_in_dynamos_own_cache(tmp_path):
    code = """
        import torch, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        from cases import function
        from support import restart
        from torch._dynamo.precompile_context import PrecompileContext
        from torch._dynamo.utils import counters

        def twins(x):
            y = 2 * x
            return y, y.detach()

        inductor_dedup.install(strict=True)
        for _ in range(2):
            restart()
            PrecompileContext.clear()
            counters.clear()
            helper = torch.compile(twins)
            Twins = function(lambda ctx, x: helper(x), lambda ctx, a, b: a + 7 * b)
            x = torch.ones(1, device=device, requires_grad=True)
            Twins.apply(x)[0].backward()
            torch.compiler.save_cache_artifacts()
            print(f"{x.grad.item()},{counters['stats']['unique_graphs']}")
    """
    printed = python(code, env={"TORCH_CACHING_PRECOMPILE": "1"}, folder=tmp_path).stdout.split()
    assert printed == ["1.0,1", "1.0,0"]


def writing_a_twin(x, is_copy):
    y = x.sin()
    other = y.clone() if is_copy else y.detach()
    torch._dynamo.graph_break()
    y.add_(1)
    return y + 2 * other


def transposing_a_twin(x):
    y = x.view(2, 4).sin()
    flat = y.view(-1, 4)
    torch._dynamo.graph_break()
    flat += 1
    return flat.t(), y


def in_a_function(program):
    return function(lambda ctx, *args: program(*args), None).apply


PLACES = {
    "outside": lambda program: program,
    "in inference mode": torch.inference_mode(),
    "in a Function": in_a_function,
}


@pytest.mark.filterwarnings("ignore::inductor_dedup.MiscompileWarning")
def test_a_function_may_return_a_view_of_a_written_twin(device, installed):
    got = in_a_function(torch.compile(transposing_a_twin))(ramp(8, device))
    torch.testing.assert_close(got, transposing_a_twin(ramp(8, device)))


@pytest.mark.filterwarnings("ignore::inductor_dedup.MiscompileWarning")
@pytest.mark.parametrize("calls", [((8, False), (8, True), (9, False)), ((8, True), (8, False))])
@pytest.mark.parametrize("place", PLACES)
def test_a_later_graph_may_write_a_twin(place, calls, device):
    def check():
        compiled = PLACES[place](torch.compile(writing_a_twin))
        for size, is_copy in calls:
            got = compiled(ramp(size, device), is_copy)
            torch.testing.assert_close(got, writing_a_twin(ramp(size, device), is_copy))

    check()  # which leaves stock's entries in the caches
    restart()
    inductor_dedup.install(strict=True)
    check()


def pair(make):
    return function(lambda ctx, x: make(2 * x), weighing).apply


reverse = function(lambda ctx, x: x.view_as(x), lambda ctx, upstream: -upstream).apply
fresh = function(lambda ctx, x: (2 * x).view(8), lambda ctx, upstream: -upstream).apply
halves = function(lambda ctx, x: (2 * x).chunk(2), lambda ctx, a, b: torch.cat([a, 7 * b])).apply
detached = pair(lambda y: (y, y.detach()))
sliced = pair(lambda y: (y, y[:4]))
two_views = pair(lambda y: (y.view(8), y.view(8)))


def before_a_break(x):
    flat = reverse(x).view(2, 4)
    torch._dynamo.graph_break()
    return (flat.sin(),)


LOST_BY_STOCK = {
    "a view of an input": lambda x: (reverse(x).view(2, 4),),
    "the same before a break": before_a_break,
    "the same beside its pieces": lambda x: (*reverse(x).chunk(2), x[:1]),
    "a result beside its source": lambda x: (h := x.sin(), reverse(h)),
    "the same with the source detached": lambda x: (reverse(h := x.sin()), h.detach()),
    "two views of a result": lambda x: ((h := reverse(x.sin()))[:2], h[1:]),
    "a result and a slice of it": lambda x: sliced(x),
    "detached twins": lambda x: detached(x),
    "views of them": lambda x: tuple(each[:2] for each in detached(x)),
    "twin views": lambda x: two_views(x),
}
KEPT_BY_STOCK = {
    "an input itself": lambda x: (reverse(x), reverse(x[:4])),
    "one view": lambda x: (reverse(x.sin())[:3],),
    "pieces of an input": lambda x: reverse(x).chunk(2),
    "pieces of a result": lambda x: reverse(x.sin()).chunk(2),
    "views of a fresh result": lambda x: (h := fresh(x), h[:2], h[1:], x[:2]),
    "halves": lambda x: (*(both := halves(x)), both[0][:2]),
    "twins that stay inside": lambda x: (torch.mul(*detached(x)),),
    "a clone, as the error advises": lambda x: (reverse(x).view(2, 4).clone(),),
}


@pytest.mark.parametrize("name", LOST_BY_STOCK)
def test_no_gradient_goes_past_a_function(name, device):
    program = LOST_BY_STOCK[name]
    wanted = gradient(program, device)
    assert not torch.allclose(gradient(torch.compile(program), device), wanted)
    restart()
    inductor_dedup.install(strict=True)
    torch.testing.assert_close(gradient(torch.compile(program), device), wanted)


@pytest.mark.parametrize("name", KEPT_BY_STOCK)
def test_other_graphs_stay_whole(name, device, installed):
    program = KEPT_BY_STOCK[name]
    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    torch.testing.assert_close(gradient(compiled, device), gradient(program, device))


def test_under_fullgraph_the_error_names_the_cause(device, installed):
    compiled = torch.compile(LOST_BY_STOCK["a view of an input"], fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="result in another tensor's memory"):
        gradient(compiled, device)
