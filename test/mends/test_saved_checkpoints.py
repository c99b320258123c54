"""A checkpoint's input may be overwritten if eager mode computes nothing again from it."""

import pytest
import torch
from cases import ramp
from overwrites import Times, check, in_a_checkpoint, saved_beside
from support import restart
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inductor_dedup


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def selective(block, *args):
    return checkpoint(block, *args, use_reentrant=False, context_fn=keep_products)


REGION = torch.compiler.nested_compile_region(lambda x, y: (2 * x).sin() * y)
PROGRAMS = {  # of `x`, which is overwritten like the result, and a weight
    "a later op saves its result": lambda x, w: in_a_checkpoint(torch.mm, x, w).sin(),
    "a copy of that": lambda x, w: in_a_checkpoint(torch.mm, x, w).clone().sin(),
    "a later Function": lambda x, w: Times.apply(2 * x, in_a_checkpoint(torch.mm, x.detach(), w)),
    "one within another": lambda x, w: in_a_checkpoint(in_a_checkpoint, torch.mm, x, w).sin(),
    "it needs its other input": lambda x, w: in_a_checkpoint(lambda a, b: a * b.sin(), x, w).sin(),
    "a policy keeps the product": lambda x, w: selective(
        lambda a, b: (a @ b).sin() + a, x, w
    ).sin(),
    "a Function in it saves its result": lambda x, _: in_a_checkpoint(Exp.apply, 2 * x),
    "a later one needs its result": lambda x, w: (
        in_a_checkpoint(torch.mul, in_a_checkpoint(torch.sin, x.detach()), 2 * x) * x.detach().cos()
    ),
    # In these, eager mode reads the new values.
    "it needs that input": lambda x, w: in_a_checkpoint(lambda a, b: (a @ b).sin(), x, w),
    "through a region": lambda x, w: in_a_checkpoint(REGION, x, w),
    "through a Function": lambda x, w: in_a_checkpoint(
        lambda a, b: Times.apply(2 * a, b).sin(), x, w
    ),
}


def gradient_of(function, device):
    x, weight = (ramp(16, device).view(4, 4) / 2 for _ in "xw")
    result = function(x.requires_grad_(), weight)
    x.data.add_(1)
    result.data.add_(1)
    return torch.autograd.grad(result.sum(), x)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_is_eagers(program, device, installed):
    compiled = torch.compile(PROGRAMS[program], fullgraph=True)
    check(lambda function: gradient_of(function, device), compiled, PROGRAMS[program])


def test_a_table_is_not_copied_for_the_rows_that_a_later_op_needs(device, installed):
    def program(ids, table):
        return in_a_checkpoint(torch.nn.functional.embedding, ids, table).sin()

    ids, table = torch.tensor([5, 1], device=device), ramp(512, device).view(64, 8).clone()
    wanted, result = program(ids, table.requires_grad_()), torch.compile(program)(ids, table)
    table.data.neg_()
    assert saved_beside(result, ids) == [2 * 8 * 4]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), table) for y in (result, wanted)))


def test_checkpointed_layers_keep_stocks_code(device):
    def layer(x, up, down):
        return x + (x @ up).relu() @ down

    def program(x, weights):
        for pair in weights:
            x = in_a_checkpoint(layer, x, *pair)
        return x.square().mean()

    def gradients(function):
        x = ramp(16, device).view(4, 4)
        weights = [[(x / 4).requires_grad_() for _ in "ud"] for _ in range(2)]
        return torch.autograd.grad(function(x, weights), [*weights[0], *weights[1]])

    gradients(torch.compile(program))
    restart()
    counters.clear()
    inductor_dedup.install(strict=True)
    check(gradients, torch.compile(program), program)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
