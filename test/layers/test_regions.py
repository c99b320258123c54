"""Dynamo traces a stack's layer once where it can, and each layer as stock does where it cannot."""

import random

import pytest
import torch
from cases import STATIC
from stacks import WIDTH, Bend, Layer, check, kept_apart, pieces, results, stack, through
from support import TORCH
from torch import nn
from torch._dynamo.utils import counters

import inductor_dedup
from inductor_dedup import testing

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.skipif(TORCH < (2, 12), reason="Dynamo cannot repeat a region"),
]
DEPTH, ODD = 8, 5


class Scaled(nn.Module):
    def __init__(self, gain=0.5):
        super().__init__()
        self.gain, self.options = gain, {"bent": True}
        self.up, self.down = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 8) for _ in range(2))

    def forward(self, x):
        bent = Bend.apply(x, self.gain) if self.options["bent"] else x
        return x + (bent @ self.up).tanh() @ self.down + getattr(self, "bias", 0)


def scaled(device, kind=Scaled):
    return stack(device, lambda _: kind(), DEPTH)


def repeated():
    return inductor_dedup.report().avoided.get("traces", 0)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("rows", [4, 6], ids=["static", "dynamic"])
def test_all_but_two_layers_are_repeated(device, train, rows):
    check(scaled(device), train=train, rows=[rows], dynamic=None)
    assert (repeated(), pieces()) == (DEPTH - 2, (DEPTH, 1))


@pytest.mark.parametrize("stage", ["regions", "layers"])
def test_switched_off(device, stage):
    inductor_dedup.install(disable=stage)
    check(scaled(device))
    assert repeated() == 0


def test_other_backends_and_models_without_kernels_are_left_alone(device):
    check(scaled(device), backend="aot_eager")
    check(stack(device, lambda _: Layer(first=torch.sin), DEPTH))
    assert repeated() == 0


CHANGES = {
    "attribute": lambda layer: setattr(layer, "gain", 0.75),
    "item": lambda layer: layer.options.update(bent=False),
    "new attribute": lambda layer: setattr(layer, "bias", 1.0),
    "forward": lambda layer: setattr(layer, "forward", lambda x: x * 2),
    "hook": lambda layer: layer.register_forward_hook(lambda _, args, out: out + 1),
    "strides": lambda layer: setattr(layer, "up", nn.Parameter(layer.up.detach().t())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_layer_differs(device, change):
    CHANGES[change]((layers := scaled(device))[ODD])
    check(layers)
    assert repeated() == DEPTH - 3


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_layer_that_changes_later_is_compiled_again(device, change):
    layers = scaled(device)
    compiled = torch.compile(through(layers), **STATIC)
    with testing.record(), torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        results(compiled, layers, 4, train=False)
        assert repeated() == DEPTH - 2
        CHANGES[change](layers[ODD])
        got, expected = (results(fn, layers, 4, train=False) for fn in (compiled, through(layers)))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("tied", [(0, 1), (1, 2), (1, 5), (4, 5)])
def test_weights_that_only_some_layers_share(device, tied):
    layers = scaled(device)
    layers[tied[1]].up = layers[tied[0]].up
    check(layers, train=True)
    assert repeated() >= DEPTH - 4


def test_a_weight_that_the_traced_layer_alone_uses_twice(device):
    layers = scaled(device)
    layers[1].up = layers[1].down
    check(layers)
    assert repeated() == DEPTH - 3


def test_layers_that_all_read_one_layer(device):
    class Peeking(Scaled):
        def forward(self, x):
            return super().forward(x) + layers[1].up[0]

    layers = scaled(device, Peeking)
    check(layers)
    assert repeated() == DEPTH - 3


def test_the_grad_mode_changes_within_the_stack(device):
    layers = scaled(device)

    def fn(x):
        for index, layer in enumerate(layers):
            with torch.set_grad_enabled(index != ODD and torch.is_grad_enabled()):
                step = layer(x)
            x = x + step if index == ODD else step
        return x

    check(layers, train=True, fn=fn)
    assert repeated() == DEPTH - 3


def test_a_result_is_changed_in_place(device):
    layers = scaled(device)
    check(layers, train=True, fn=lambda x: through(layers)(x).mul_(2))
    assert repeated() == DEPTH - 2


def test_a_layer_with_a_side_effect(device):
    class Logging(Scaled):
        def forward(self, x):
            log.append(x.sum())
            return super().forward(x)

    layers, log = scaled(device, Logging), []
    check(layers)
    torch.testing.assert_close(log[DEPTH:], log[:DEPTH])
    assert (repeated(), len(log)) == (0, 2 * DEPTH)


def test_a_layer_that_draws_from_pythons_generator(device):
    class Drawing(Scaled):
        def forward(self, x):
            random.randint(0, 9)
            return super().forward(x)

    layers = scaled(device, Drawing)
    compiled, following = torch.compile(through(layers), **STATIC), []
    with testing.record():
        for fn in (compiled, compiled, through(layers)):
            random.seed(0)
            results(fn, layers, 4, train=False)
            following.append(random.random())
    assert (following[1], repeated()) == (following[2], 0)


def test_a_layer_that_returns_its_input(device):
    class InPlace(Scaled):
        def forward(self, x):
            return x.add_(super().forward(x), alpha=0.1)

    layers = scaled(device, InPlace)
    check(layers, fn=lambda x: through(layers)(x + 0))
    assert repeated() == 0
    assert [why.partition(" (")[0] for why in kept_apart()].count("InPlace: traced each time") == 1


def test_a_graph_break_in_a_later_layer_is_stocks(device):
    class Breaking(Scaled):
        def forward(self, x):
            if self.gain > 0.6:
                torch._dynamo.graph_break()
            return super().forward(x)

    def graphs():
        torch.compiler.reset()
        counters.clear()
        check(layers, fullgraph=False)
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    (layers := scaled(device, Breaking))[ODD].gain = 0.75
    ours = graphs()
    inductor_dedup.uninstall()
    assert ours == graphs()


def test_a_users_error_in_a_later_layer_is_stocks(device):
    def error():
        torch.compiler.reset()
        with pytest.raises(Exception, match="reduction dim") as caught:
            results(torch.compile(through(layers), **STATIC), layers, 4, train=False)
        return caught.type, str(caught.value).splitlines()[0]

    (layers := scaled(device))[ODD].up = nn.Parameter(torch.zeros(3, 3, device=device))
    ours = error()
    inductor_dedup.uninstall()
    assert ours == error()
