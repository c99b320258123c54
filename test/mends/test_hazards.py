"""A launch that depends on Python which a graph skips is left to eager."""

import dataclasses
import enum
import json
import logging
import warnings

import pytest
import torch
import triton
import triton.language as tl
from cases import blocks, launch, launch_tuned, module, ramp, scale
from triton.runtime import Autotuner, JITFunction

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.mends.hazards.overrides import skipped_change


def tuner(kind):
    return kind(scale, scale.arg_names, blocks(32), [], None, None)


class Doubling(Autotuner):
    def run(self, x, *args, **kwargs):
        return super().run(x * 2, *args, **kwargs)


class Repeating(JITFunction):
    def run(self, *args, **kwargs):
        super().run(*args, **kwargs)
        super().run(args[1], *args[1:], **kwargs)


def hooked():
    kernel = triton.jit(scale.fn)
    kernel.add_pre_run_hook(lambda x, *args, **kwargs: x.mul_(2))
    return kernel


# Each gives twice what a plain launch of `scale` with a gain of 2 would.
CHANGING = {
    "Doubling.run": lambda: (launch_tuned, tuner(Doubling)),
    "Repeating.run": lambda: (launch, Repeating(scale.fn)),
    "its pre-run hook": lambda: (launch, hooked()),
}


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if w.category is inductor_dedup.MiscompileWarning]


@pytest.mark.parametrize("culprit", CHANGING)
def test_a_launch_that_python_changes_has_eagers_result(installed, device, culprit):
    launcher, kernel = CHANGING[culprit]()
    x = ramp(50, device)
    compiled = torch.compile(lambda x: launcher(kernel, launcher(kernel, x + 1, 2.0), 2.0) - 1)

    def call_twice():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), 16 * x + 15)

    (message,) = warnings_of(call_twice)
    assert "scale" in message and "left to eager" in message and culprit in message
    assert culprit in inductor_dedup.report().hazards["scale"]


def op_around(kernel, name):
    @torch.library.triton_op(f"hazards::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return launch_tuned(torch.library.wrap_triton(kernel), x.contiguous(), 2.0)

    return op


DOUBLING = tuner(Doubling)
doubling_op = op_around(DOUBLING, "doubling")
plain_op = op_around(tuner(Autotuner), "plain")
plain_op.register_autograd(lambda ctx, grad: doubling_op(grad))
WAYS = {
    "launch": lambda x: launch_tuned(DOUBLING, x.detach() + 1, 2.0),
    "op": lambda x: doubling_op(x.detach() + 1),
    "formula": lambda x: plain_op(x + 1),
}


@pytest.mark.filterwarnings("ignore::inductor_dedup.MiscompileWarning")
def test_inside_an_op_and_its_backward_formula(installed, device):
    x = ramp(50, device).requires_grad_()
    torch.testing.assert_close(torch.compile(WAYS["op"])(x), 4 * x.detach() + 4)
    torch.compile(WAYS["formula"])(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 4.0))


@pytest.mark.filterwarnings("ignore::inductor_dedup.MiscompileWarning")
@pytest.mark.parametrize("way", WAYS)
def test_under_fullgraph_the_error_names_the_cause(installed, device, way):
    with pytest.raises(Exception, match=r"never calls Doubling\.run"):
        torch.compile(WAYS[way], fullgraph=True)(ramp(50, device).requires_grad_())


def test_switched_off_the_result_is_stocks(device):
    inductor_dedup.install(strict=True, disable="hazards")
    x = ramp(50, device)
    torch.testing.assert_close(torch.compile(WAYS["launch"])(x), 2 * x + 2)


@dataclasses.dataclass(frozen=True)
class Key:
    parts: tuple

    @classmethod
    def of(cls, named):
        parts = []
        for value in named.values():
            parts.append(str(getattr(value, "dtype", value)))
        return cls(tuple(parts))

    def text(self):
        return json.dumps(self.parts)


class Remembering(Autotuner):
    """Chooses a config from its own notes, as kernel libraries do."""

    calls = 0

    def recall(self, key, named):
        logging.getLogger(__name__).debug("looking for %s", key.text())
        self.cache[key] = self.configs[len(named) % len(self.configs)]

    def run(self, *args, **kwargs):
        self.calls += 1
        named = dict(zip(self.arg_names, args, strict=False))
        if (key := Key.of(named)) not in self.cache:
            self.recall(key, named)
        return super().run(*args, **kwargs)


def test_a_run_that_only_picks_a_config_is_compiled(installed, device):
    kernel = tuner(Remembering)
    x = ramp(50, device)
    with testing.record() as seen:
        got = torch.compile(lambda x: launch_tuned(kernel, x, 2.0), fullgraph=True)(x)
    torch.testing.assert_close(got, 2 * x)
    assert (seen.definitions, inductor_dedup.report().hazards) == ([1], {})


SUBCLASS = """
import operator, torch
from triton.runtime import Autotuner

WORKSPACE = torch.ones(4)
COUNTS = dict(calls=0)

def clear(tensor):
    tensor[:] = 0

class Helper:
    def prepare(self, tensors):
        tensors[1].zero_()

class Tuner(Autotuner):
    def run(self, *args, **kwargs):
        {}
"""
ON = "return super().run(*args, **kwargs)"
HARMLESS = [
    ON,
    "return Autotuner.run(self, *args, **kwargs)",
    f"kwargs.setdefault('maxnreg', 64); {ON}",
    f"COUNTS['calls'] += 1; {ON}",
    f"if args[0].numel() == 0:\n    raise ValueError(args[0].shape)\n{ON}",
    "result = super().run(*args, **kwargs); self.last = self.best_config; return result",
    "config = self.configs[0]; return self.fn.run(*args, **kwargs, **config.all_kwargs())",
]
HARMFUL = [
    f"args[1].zero_(); {ON}",
    f"out = args[1]; out += 1; {ON}",
    f"clear(args[1]); {ON}",
    f"list(map(clear, args[:2])); {ON}",
    f"Helper().prepare(args); {ON}",
    f"WORKSPACE[0] = 0; {ON}",
    f"getattr(args[1], 'zero_')(); {ON}",
    f"operator.setitem(args[1], 0, 0); {ON}",
    f"torch.add(args[0], 1, out=args[1]); {ON}",
    f"args[1].data = args[0]; {ON}",
    f"kwargs.update(gain=3); {ON}",
    f"named = kwargs; named['gain'] = 3; {ON}",
    f"kwargs['enable_fp_fusion'] = False; {ON}",
    f"kwargs['grid'] = (1,); {ON}",
    f"args = args[::-1]; {ON}",
    f"self.fn = self.other; {ON}",
    f"self.prepare(); {ON}",
    f"self.fn[(1,)](*args); {ON}",
    f"if args[2] > 10:\n    {ON}",
    f"if args[2] > 10:\n    return None\n{ON}",
    "for _ in range(2):\n    super().run(*args, **kwargs)",
    "super().run(*args, **kwargs); args[1].mul_(2)",
    "return super().run(*args, gain=3, **kwargs)",
    "return super().run(*args, grid=(1,), warmup=False)",
    f"with torch.cuda.stream(self.stream):\n    {ON}",
]


@pytest.mark.parametrize("body", HARMLESS + HARMFUL)
def test_which_overrides_a_graph_may_skip(body):
    kind = module(SUBCLASS.format(body.replace("\n", "\n        "))).Tuner
    assert (skipped_change(tuner(kind)) is None) == (body in HARMLESS)


def test_an_override_without_source_is_not_skipped():
    scope = {"Autotuner": Autotuner}
    exec(f"class Tuner(Autotuner):\n def run(self, *args, **kwargs): {ON}", scope)
    assert "cannot be read" in skipped_change(tuner(scope["Tuner"]))


class Switch(enum.Enum):
    OFF = 1
    ON = 2

    def __bool__(self):
        return self is Switch.ON


@triton.jit
def switched(x, out, n, SWITCH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    if not SWITCH:
        value = -value
    tl.store(out + at, value, mask=at < n)


def test_a_constant_whose_class_overrides_a_method(installed, device):
    x = ramp(50, device)
    with pytest.warns(inductor_dedup.MiscompileWarning, match=r"Switch\.__bool__"):
        got = torch.compile(lambda x: launch(switched, x, Switch.OFF))(x)
    torch.testing.assert_close(got, -x)


@triton.jit
def after_a_tuple(shape, source, target):
    at = tl.arange(0, 8)
    tl.store(target + at, tl.load(source + at) + shape[0])


def test_a_tuple_that_is_no_constexpr(installed, device):
    def program(x):
        after_a_tuple[(1,)]((2, 3), 2 * x, target := torch.zeros_like(x))
        return target + 1

    with pytest.warns(inductor_dedup.MiscompileWarning, match="the tuple shape"):
        got = torch.compile(program)(ramp(8, device))
    torch.testing.assert_close(got, 2 * ramp(8, device) + 3)
