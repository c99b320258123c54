"""Layers that look alike, but whose Python does something else, each compute their own result.

Dynamo guards none of these facts, so any shortcut in its tracing of layers has to pass here.
"""

import random

import pytest
import torch
from cases import STATIC
from stacks import WIDTH, Bend, Layer, check, pieces, results, stack, through
from torch import nn

from inductor_dedup import testing

pytestmark = pytest.mark.usefixtures("installed")
DEPTH, ODD = 8, 5


def times(gain):
    return lambda x: x * gain


class Clamping(Layer):
    def __init__(self, is_odd):
        super().__init__(lambda x: x.clamp(max=0) if is_odd else x.clamp(min=0))


class Tied(Layer):
    def __init__(self, is_odd):
        super().__init__()
        self.key = nn.Tanh()
        self.value = self.key if is_odd else nn.Tanh()

    def forward(self, x):
        y = self.key(self.first(x) @ self.up)
        return x + (y if self.value is self.key else self.value(y + 1)) @ self.down


def changed(change):
    def make(is_odd):
        layer = Layer()
        if is_odd:
            change(layer)
        return layer

    return make


ONE_DIFFERS = {
    "a keyword": Clamping,
    "a closure": lambda is_odd: Layer(times(4 if is_odd else 2)),
    "an identity test": Tied,
    "a bias": lambda is_odd: Layer(nn.Linear(WIDTH, WIDTH, bias=is_odd)),
    "its own forward": changed(lambda layer: setattr(layer, "forward", times(2))),
    "a hook": changed(lambda layer: layer.register_forward_hook(lambda _, args, out: out + 1)),
}


@pytest.mark.parametrize("way", ONE_DIFFERS)
def test_one_layer_differs(device, way):
    layers = stack(device, lambda index: ONE_DIFFERS[way](index == ODD), DEPTH)

    def fn(x):
        penalty = sum(
            each.square().mean() for each in layers.parameters()
        )  # read before the layers
        return through(layers)(x) + penalty

    check(layers, fn=fn)
    assert pieces()[1] == 1


def test_a_layer_that_returns_a_list(device):
    layers = stack(device, lambda _: Layer(), DEPTH)

    def fn(x):
        for layer in layers:
            out = (lambda x, layer=layer: [layer(x), Bend.apply(x, 0.1)])(x)
            x = sum(out) if isinstance(out, list) else out[0]
        return x

    check(layers, fn=fn)
    assert pieces()[1] == 1


def test_each_layers_side_effects_happen(device):
    class Logging(Layer):
        def forward(self, x):
            log.append(x.sum())
            random.randint(0, 9)
            return super().forward(x)

    log = []
    layers = stack(device, lambda _: Logging(), DEPTH)
    compiled = torch.compile(through(layers), **STATIC)
    following = []
    with testing.record():
        for fn in (compiled, compiled, through(layers)):
            random.seed(0)
            results(fn, layers, 4, train=False)
            following.append(random.random())
    torch.testing.assert_close(log[DEPTH : 2 * DEPTH], log[2 * DEPTH :])
    assert following[1] == following[2]
