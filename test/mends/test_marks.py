"""A Function's marks and arguments mean in a graph what they mean in eager mode."""

import collections

import pytest
import torch
from cases import STATIC, function, ramp
from support import TORCH

import inductor_dedup


def with_a_mask(arrange):
    def forward(ctx, x):
        mask = x + 1
        ctx.mark_non_differentiable(mask)
        return arrange(2 * x, mask)

    return function(forward, lambda ctx, *upstream: 3 * sum(g for g in upstream if g is not None))


def count(ctx, x, state):
    state.add_(1)
    ctx.mark_dirty(state)
    ctx.mark_non_differentiable(state)
    return 2 * x, state


def add_into(ctx, total, x):
    total.add_(x)
    ctx.mark_dirty(total)
    return total


def order(ctx, x):
    index = x.argsort()
    ctx.mark_non_differentiable(index)
    return index


def handing_on(result):
    def forward(ctx, x, y):
        ctx.mark_non_differentiable(y)
        return 2 * x, result(y)

    return function(forward, lambda ctx, first, second: (2 * first + second, second))


def gate(ctx, by, x):
    x.mul_(2)
    ctx.mark_dirty(x)
    return x


def marking_twice(ctx, x, y):
    mask = x + 1
    ctx.mark_non_differentiable(y)
    ctx.mark_non_differentiable(mask)  # in its place
    return 2 * x, y, mask


def with_an_alias(is_marked):
    def forward(ctx, x):
        alias = x.mul_(2).detach()
        ctx.mark_dirty(x)
        if is_marked:
            ctx.mark_non_differentiable(alias)
        return x, alias

    return function(forward, lambda ctx, first, second: 5 * first + (0 if is_marked else second))


def marking_both(ctx, x):
    mask = x + 1
    ctx.mark_non_differentiable(x, mask)
    return 2 * x, None, mask, x


def marking_a_view(ctx, x, y):
    view = y.view(8)
    ctx.mark_non_differentiable(view)
    return 2 * x, view


def doubling_after_a_none(ctx, x):
    x = x.mul_(2)
    ctx.mark_dirty(x)
    return None, x


def only_marking(ctx, x):
    ctx.mark_dirty(x)
    return x


class AddingToAHead(torch.autograd.Function):  # a class statement, by which `loops` knows one
    @staticmethod
    def forward(ctx, x):
        torch._dynamo.graph_break()
        x[:2].add_(1)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, upstream):
        return 3 * upstream


MarkingBoth = function(marking_both, lambda ctx, upstream, *_: 2 * upstream)
MarkingAView = function(marking_a_view, lambda ctx, first, second: (2 * first, second))
DirtyAfterANone = function(doubling_after_a_none, lambda ctx, _, upstream: 5 * upstream)
OnlyMarking = function(only_marking, lambda ctx, upstream: 5 * upstream)
MaskLast = with_a_mask(lambda result, mask: (result, None, mask))
MaskBetween = with_a_mask(lambda result, mask: (None, mask, result))
MaskAfterABreak = with_a_mask(lambda *both: torch._dynamo.graph_break() or both)
MaskBeforeAnIndex = with_a_mask(lambda result, mask: (result, None, mask, mask.long()))
Ordering = function(order, lambda ctx, _: None)
MarkedInput = handing_on(lambda y: y)
UnmarkedView = handing_on(lambda y: y.view(8))
UnmarkedTwin = handing_on(lambda y: y.view_as(y))
Named = with_a_mask(collections.namedtuple("Results", "result mask"))
Counting = function(count, lambda ctx, upstream, _: (2 * upstream, None))
Adding = function(add_into, lambda ctx, upstream: (upstream, upstream))
Gating = function(gate, lambda ctx, upstream: (None, 5 * upstream))
Steeper = function(lambda ctx, x: x.sin(), lambda ctx, upstream: 3 * upstream)
Product = function(
    lambda ctx, a, b: a * b,
    lambda ctx, upstream: tuple(upstream if needs else None for needs in ctx.needs_input_grad),
)
MarkingTwice = function(marking_twice, lambda ctx, first, second, _: (2 * first, second))
AroundAMark = function(
    lambda ctx, x, y: (MarkedInput.apply(x, y)[0], y), lambda ctx, first, second: (first, second)
)
DirtyInBackward = function(lambda ctx, x: x.view_as(x), lambda ctx, g: Gating.apply(None, g))
DirtyAndAlias, DirtyAndMarkedAlias = with_an_alias(False), with_an_alias(True)
Weighted = function(lambda ctx, a, b: a + b, lambda ctx, upstream: (2 * upstream, 5 * upstream))
OnlyTheLast = function(lambda ctx, a, b: a + b, lambda ctx, upstream: (None, 5 * upstream))


def padded(x, write=lambda view, x: view.copy_(x)):
    whole = x.new_zeros(16)
    write(whole[:8], x)
    return whole


def through_an_earlier_view(x, _):
    whole = x.new_zeros(8)
    view = whole[:4]
    whole.add_(x)
    return Steeper.apply(view)


def beside_its_detached_self(x, _):
    y = 2 * x
    Gating.apply(y.detach(), y)
    return y.sin()


def dirty_under_no_grad(x, _):
    y = 3 * x
    with torch.no_grad():
        result = Gating.apply(None, y)
    return y * x + result


def dirty_inputs_that_overlap_only_at_first(x, _):
    a, b, c = 2 * x, 3 * x, 4 * x
    torch._dynamo.graph_break()
    return Adding.apply(a, a.view(8)) * Adding.apply(b, c.view(8))


def marked_view_after_a_break(x, _):
    y = 3 * x
    torch._dynamo.graph_break()
    both = MarkingAView.apply(x, y)
    torch._dynamo.graph_break()
    return product(both)


def product(values):
    first, second = (each for each in values if each is not None)
    return first * second


ONE_GRAPH = {
    "padding": lambda x, _: Steeper.apply(padded(x)),
    "padding by a Function": lambda x, _: Steeper.apply(padded(x, Adding.apply)),
    "padding, beside a tensor with a gradient": lambda x, _: Product.apply(padded(x)[:8], x),
    "an earlier view": through_an_earlier_view,
    "a detached alias": beside_its_detached_self,
    "a counter": lambda x, counter: Counting.apply(x, counter)[0],
    "a mask in a named tuple": lambda x, _: product(Named.apply(x)),
    "a marked input": lambda x, _: product(MarkedInput.apply(x, 3 * x)),
    "a view of a marked input": lambda x, _: product(UnmarkedView.apply(x, 3 * x)),
    "the view that torch would make": lambda x, _: product(UnmarkedTwin.apply(x, 3 * x)),
    "a mark that a later one replaces": lambda x, _: product(MarkingTwice.apply(x, 3 * x)[:2]),
    "the mark of an inner Function": lambda x, _: product(AroundAMark.apply(x, 3 * x)),
    "a marked alias of a dirty tensor": lambda x, _: DirtyAndMarkedAlias.apply(y := x.sin())[1] * y,
    "a tensor and its view": lambda x, _: Weighted.apply(x, x.view_as(x)),
    "a mask after a None": lambda x, _: product(MaskLast.apply(x)),
    "a question to that mask": lambda x, _: x * (2 + MaskLast.apply(x)[2].requires_grad),
    "a marked input in a mask's place": lambda x, _: product(MarkingBoth.apply(x)[::3]),
    "a mask before an index": lambda x, _: product(MaskBeforeAnIndex.apply(x)[:3]),
}
BROKEN = {  # at least on some releases
    "padding, and only an index": lambda x, _: padded(x)[Ordering.apply(padded(x))],
    "a dirty gradient": lambda x, _: 3 * DirtyInBackward.apply(y := x.sin()) + y * x,
    "one tensor twice": lambda x, _: Weighted.apply(x, x),
    "one padded tensor twice": lambda x, _: Weighted.apply(*[padded(x)] * 2),
    "one tensor twice, with one gradient": lambda x, _: OnlyTheLast.apply(x, x),
    "an alias of a dirty tensor": lambda x, _: product(DirtyAndAlias.apply(x.sin())),
    "a mask, and a break": lambda x, _: product(MaskAfterABreak.apply(x)),
    "a counter with a history": lambda x, _: Counting.apply(x, state := 3 * x)[0] * state,
    "a marked view that leaves the graph": marked_view_after_a_break,
    "a dirty tensor after a None": lambda x, _: (y := x.sin(), DirtyAfterANone.apply(y))[0] * x,
    "a dirty tensor under no_grad": dirty_under_no_grad,
    "dirty inputs that overlap": dirty_inputs_that_overlap_only_at_first,
    "a dirty head, and a break": lambda x, _: AddingToAHead.apply(x.sin()),
    "a mask before the result": lambda x, _: product(MaskBetween.apply(x)),
}


def outcome(program, device):
    x, counter = ramp(8, device).requires_grad_(), ramp(8, device)
    result = program(x, counter)
    return result, counter, counter.requires_grad, torch.autograd.grad(result.sum() + x.sum(), x)


@pytest.mark.parametrize("name", ONE_GRAPH | BROKEN)
def test_the_gradient_is_eagers(name, device, installed):
    if "named tuple" in name and TORCH < (2, 10):
        pytest.skip("Dynamo raises, as in stock")
    program = (ONE_GRAPH | BROKEN)[name]
    compiled = torch.compile(program, backend="aot_eager", fullgraph=name in ONE_GRAPH)
    torch.testing.assert_close(outcome(compiled, device), outcome(program, device))


@pytest.mark.skipif(TORCH >= (2, 13), reason="torch itself takes the mark, and raises")
def test_a_dirty_view_may_overlap_itself(device, installed):
    def program(x, _):
        return 2 * OnlyMarking.apply(x.sin().unfold(0, 2, 1))

    compiled = torch.compile(program, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, device), outcome(program, device))


@pytest.mark.parametrize(
    ("name", "since", "cause"),
    [
        ("a counter with a history", (2, 13), "both dirty and non-differentiable"),
        ("a mask before the result", (2, 11), "would act on the wrong result"),
    ],
)
def test_under_fullgraph_the_error_names_the_cause(name, since, cause, device, installed):
    if since > TORCH:
        pytest.skip("this release is right")
    with pytest.raises(torch._dynamo.exc.Unsupported, match=cause):
        outcome(torch.compile(BROKEN[name], **STATIC), device)


@pytest.mark.skipif(not (2, 11) <= TORCH < (2, 13), reason="no gradient is lost")
def test_one_tensor_twice_is_refused_only_if_a_gradient_would_be_lost(device, installed):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="given one tensor twice"):
        outcome(torch.compile(BROKEN["one tensor twice"], **STATIC), device)
    right = BROKEN["one tensor twice, with one gradient"]
    compiled = torch.compile(right, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(outcome(compiled, device), outcome(right, device))


@pytest.mark.parametrize(
    ("name", "since"),
    [
        ("padding", (2, 9)),
        ("a mask, and a break", (2, 9)),
        ("a marked input", (2, 11)),
        ("a mask after a None", (2, 11)),
        ("a mask before the result", (2, 11)),
    ],
)
def test_switched_off_it_is_wrong(name, since, device):
    inductor_dedup.install(disable="launches")
    program = (ONE_GRAPH | BROKEN)[name]
    compiled = torch.compile(program, backend="aot_eager")
    got, wanted = (outcome(each, device)[-1][0] for each in (compiled, program))
    assert torch.allclose(got, wanted) == (since > TORCH)


def test_a_forward_pass_that_is_compiled_alone_keeps_its_mark(device, installed):
    def forward(ctx, x):
        mask = x + 1
        ctx.mark_non_differentiable(mask)
        return 2 * x, mask

    alone = function(torch.compile(forward, **STATIC), lambda ctx, upstream, _: 2 * upstream)
    results = alone.apply(ramp(8, device).requires_grad_())
    assert [each.requires_grad for each in results] == [True, False]


def test_an_export_is_stocks(device):
    class Padding(torch.nn.Module):
        def forward(self, x):
            return Steeper.apply(padded(x))

    def exported():
        x = ramp(8, device).requires_grad_()
        return torch.export.export(Padding(), (x,), strict=True).graph_module.code

    stocks = exported()
    inductor_dedup.install(strict=True)
    assert exported() == stocks
