"""Seeded programs with views, copies, regions and checkpoints. Each tensor is overwritten in turn.

If that leaves eager's gradient as it was, we must give that gradient.
If not, eager mode has saved that tensor, and its gradient is no derivative any more.
`OVERWRITES=300` tries more of them.
"""

import os
import random
import textwrap

import pytest
import torch
from overwrites import Times, in_a_checkpoint

OPS = [
    "{a} * {b}",
    "{a} @ {b} / 2",
    "{a} @ {b}.t() / 2",
    "{a} + {b}",
    "{a}.sin()",
    "{a}.tanh()",
    "{a}.tanh().t()",
    "{a}.cumsum(0) / 2",
    "{a}.clone()",
    "{a} * 1",
    "{a} * {b}[3]",
    "{a} * {b}.clone()[3]",
    "{a} + {b}.clone()[3]",
    "{a} * {b}[2:].clone()[1].sin()",
    "torch.cat([{a}, {b}]).tanh()[4:]",
    "Times.apply({a}, {b}.detach() + 1)",
]
CALLS = {"region": "{f}({a}, {b})", "checkpoint": "in_a_checkpoint({f}, {a}, {b})"}


def body(rng, names, length, blocks):
    """Lines that each add to `names`. Given `blocks`, some call a function that is added there."""
    lines = []
    for _ in range(length):
        a, b = rng.choice([names[-1], *names]) if lines else names[0], rng.choice(names)
        form, name = rng.choice(OPS), f"f{len(blocks or ())}"
        if blocks is not None and a != b and rng.random() < 0.4:
            kind, inner = rng.choice(list(CALLS)), ["p", "q"]
            text = body(rng, inner, rng.randint(1, 3), None)
            decorator = "@torch.compiler.nested_compile_region\n" if kind == "region" else ""
            blocks.append(f"{decorator}def {name}(p, q):\n{text}    return {inner[-1]}\n")
            form = CALLS[kind]
        lines.append(f"v{len(names)} = {form.format(a=a, b=b, f=name)}\n")
        names.append(f"v{len(names)}")
    return textwrap.indent("".join(lines), "    ")


def source_of(rng):
    names, blocks = ["x", "s", "u"], []
    text = body(rng, names, rng.randint(2, 5), blocks)
    loss = " + ".join(f"{name}.sum() + {name}[1, 2]" for name in names[3:])
    results = ", ".join(name for name in names[3:] if rng.random() < 0.5)
    return f"{''.join(blocks)}def program(x, s, u):\n{text}    return x.sum() + {loss}, [{results}]"


def gradients(function, device):
    """With nothing overwritten, and then with each input and each result."""
    found = []
    while True:
        x, s, u = (each.to(device) for each in map(square, range(3)))
        loss, results = function(x.requires_grad_(), s, u)
        targets = [torch.empty(0), x, s, u, *results]
        if len(found) == len(targets):
            return found
        targets[len(found)].data.mul_(-1.5).add_(0.25)
        found += torch.autograd.grad(loss, x)


def square(seed):
    return torch.rand(4, 4, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(int(os.environ.get("OVERWRITES", "6"))))
@torch._inductor.config.patch(shape_padding=False)  # which fails in a region, in stock
def test_the_gradient_is_eagers(seed, device, installed):
    names = {"torch": torch, "Times": Times, "in_a_checkpoint": in_a_checkpoint}
    exec(source := source_of(random.Random(seed)), names)
    program = names["program"]
    eager = gradients(program, device)
    try:
        ours = gradients(torch.compile(program, fullgraph=True), device)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if "len(fw_hop_nodes)" not in str(error):
            raise
        pytest.skip("this torch cannot mix regions that get a gradient with ones that do not")
    for wanted, got in zip(eager, ours, strict=True):
        if torch.equal(wanted, eager[0]):
            assert torch.allclose(got, wanted, rtol=1e-3, atol=1e-4), source
