"""A graph break does not trace the layers again for each enclosing frame, and changes no graph."""

import contextlib
import random
import re

import pytest
import torch
from cases import launch, module, ramp, scale
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import counters

import inductor_dedup

traces = []


def note(_):
    traces.append(None)


def layers(x):
    comptime(note)
    return launch(scale, x.sin(), 2.0)


def plain_layers(x):
    comptime(note)
    return x.sin()


@torch.compiler.disable
def hidden(x):
    return x + 1


@contextlib.contextmanager
def managed():
    yield


class Manager:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


CAUSES = {
    "item": "x * x.sum().item()",
    "disable": "hidden(x)",
    "branch": "x if x.sum() > 0 else -x",
    "nonzero": "x * len(x.nonzero())",
    "explicit": "torch._dynamo.graph_break() or x",
    "print": "print(end='') or x",
    "tolist": "x * x.tolist()[0]",
}
WRAPPERS = {
    "plain": "return {inner}(x)",
    "working": "return {inner}(x + 1).cos()",
    "no_grad": "with torch.no_grad():\n        return {inner}(x * 2) + 1",
    "finally": "x = x + 1 + 1\n    try:\n        return {inner}(x)\n    finally:\n        x = None",
    "manager": "with Manager():\n        return {inner}(x)",
    "generator": "with managed():\n        return {inner}(x)",
    "loop": "for _ in range(2):\n        x = {inner}(x.cos())\n    return x",
    "keywords": "return {inner}(**dict(x=x))",
}


def program(cause, wrappers, *, model=layers):
    """The model and then `cause`, inside those wrappers, the innermost first."""
    lines = [f"def loss(x):\n    return {CAUSES.get(cause, cause)}"]
    lines.append("def f0(x):\n    return loss(model(x)).tanh()")
    for depth, kind in enumerate(wrappers, 1):
        body = WRAPPERS.get(kind, kind).format(inner=f"f{depth - 1}")
        lines.append(f"def f{depth}(x):\n    {body}")
    made = module("\n".join(["import torch", *lines]))
    vars(made).update(model=model, hidden=hidden, managed=managed, Manager=Manager)
    return getattr(made, f"f{len(wrappers)}")


def guards_of(entry):
    guards = re.findall(r"\+- ([A-Z_]+: .*?)(?:  #.*)?$", str(entry.guard_manager), re.MULTILINE)
    return sorted(re.sub(r"\d{7,}|(?<=___)\d+| +$", "", guard) for guard in guards)


def compiled(fn, device, *, disable=(), sizes=(16, 24)):
    """Runs `fn` at each size. Gives how often the layers were traced, and all that was compiled."""
    torch.compiler.reset()
    inductor_dedup.install(strict=True, disable=disable)
    counters.clear()
    traces.clear()
    graphs = []

    def backend(gm, _):
        graphs.append(re.sub(r"_idx = \d+", "", gm.code))
        return gm.forward

    run = torch.compile(fn, backend=backend)
    for size in sizes:
        torch.testing.assert_close(run(ramp(size, device)), fn(ramp(size, device)))
    codes = [ref() for ref in torch._dynamo.convert_frame.input_codes.seen]
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list
    guards = [list(map(guards_of, entries(code))) for code in codes if code and entries(code)]
    return len(traces), (graphs, guards, counters["graph_break"].total())


def traces_with_and_without(fn, device, **options):
    stocks, stocks_work = compiled(fn, device, disable="breaks", **options)
    ours, our_work = compiled(fn, device, **options)
    assert our_work == stocks_work
    return ours, stocks


@pytest.mark.parametrize("cause", CAUSES)
def test_the_layers_are_traced_twice_for_each_shape(cause, device):
    fn = program(cause, ["plain", "working", "no_grad"])
    assert traces_with_and_without(fn, device) == (4, 10)


@pytest.mark.parametrize("wrapper", ["finally", "manager", "generator", "loop"])
def test_a_wrapper_that_cannot_be_resumed(wrapper, device):
    fn = program("item", ["plain", wrapper, "plain"])
    assert traces_with_and_without(fn, device, sizes=(16,)) == (2, 5)


@pytest.mark.parametrize("seed", range(4))
def test_random_wrappers(seed, device):
    chance = random.Random(seed)
    fn = program(chance.choice([*CAUSES]), chance.choices([*WRAPPERS], k=4))
    ours, stocks = traces_with_and_without(fn, device)
    assert ours < stocks


def test_the_report_counts_them(device):
    compiled(program("item", ["plain", "plain"]), device, sizes=(16,))
    assert inductor_dedup.report().avoided["failing_traces"] == 3  # f1, f0 and loss


def test_a_program_without_kernels_is_traced_as_in_stock(device):
    fn = program("item", ["plain", "plain"], model=plain_layers)
    assert traces_with_and_without(fn, device) == (8, 8)


def test_a_frame_that_eager_mode_gives_other_arguments(device):
    """The wrapper is left to eager, where it takes the path without the break."""
    cause = "x * 2 if x.dtype == torch.float32 else x.float() * 2 + 0 * x.sum().item()"
    wrapper = (
        "with Manager():\n"
        "        return {inner}(x.double() if torch.compiler.is_compiling() else x)"
    )
    ours, stocks = traces_with_and_without(program(cause, [wrapper, "plain"]), device)
    assert ours <= stocks


def test_a_frame_that_fails_only_in_its_second_call(device):
    cause = "x * 2 if x.dtype == torch.float32 else x.float() * x.sum().item()"
    wrapper = "with Manager():\n        return {inner}({inner}(x).double())"
    ours, stocks = traces_with_and_without(program(cause, [wrapper, "plain"]), device)
    assert ours <= stocks


def test_a_failure_that_only_the_outer_frame_meets(device):
    """Dynamo can set the `data` of a graph's input, but not of a tensor that the graph makes."""

    def inner(x):
        y = layers(x)
        setattr(x, "data", y)  # noqa: B010, a call
        return x + 1

    assert traces_with_and_without(lambda x: inner(x + 1), device, sizes=(16,)) == (2, 2)


def test_a_failure_is_not_foreseen_in_a_later_call(device):
    """`inner` has its graph when `outer` first fails, so that failure is never used up."""
    settings = {"breaks": True}

    def loss(x):
        return hidden(x) if settings["breaks"] else x + 1

    def inner(x):
        return loss(layers(x))

    def outer(x):
        return inner(x)

    inductor_dedup.install(strict=True)
    x = ramp(16, device)
    for function in (inner, outer):
        torch.compile(function, backend="eager")(x)
    settings["breaks"] = False
    inductor_dedup.report(clear=True)
    x = ramp(24, device)
    torch.testing.assert_close(torch.compile(inner, backend="eager")(x), 2 * x.sin() + 1)
    assert [(f.name, f.breaks) for f in inductor_dedup.report().frames] == [("inner", 0)]


def test_a_failure_is_not_handed_to_another_call_of_the_frame(device):
    """The call that fails has its graph already. The next one does not fail."""

    def loss(x, breaks):
        return hidden(x) if breaks else x - 1

    def step(x, breaks):
        return loss(layers(x), breaks).tanh()

    def twice(x):
        return step(x, True) + step(x, False)

    def fn(x):
        with Manager():
            torch._dynamo.graph_break()
        step(x, True)
        return twice(x)

    ours, stocks = traces_with_and_without(fn, device, sizes=(16,))
    assert ours <= stocks


def test_a_random_number_is_a_tensor_only_in_the_outer_frame(device):
    def inner(x, chance):
        y = layers(x)
        return y.cos() if chance >= 0 else y

    ours, stocks = traces_with_and_without(lambda x: inner(x, random.uniform(0, 1)), device)
    assert ours <= stocks
