"""Kernels that read globals, closures and modules, and that are given unusual constants."""

import collections
import enum
import re
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, launch, launch_tuned, module, ramp, scale
from processes import python
from support import FLAG, prefer, restart, stable, start_cold

import inductor_dedup
from inductor_dedup import testing

KERNEL = """
@triton.jit
def {name}(x, out, n, {parameters}BLOCK: tl.constexpr{default}):
    {first}
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at, mask=at < n)
    tl.store(out + at, {result}, mask=at < n)
"""


def kernel(result, above="", *, parameters="", name="apply", first="pass", default=""):
    """A kernel in a module of its own, which stores `result` for each input `v`."""
    parameters = "".join(f"{each}: tl.constexpr, " for each in parameters.split())
    return getattr(module(above + KERNEL.format(**locals())), name)


def check(fn, reference, device, **options):
    x = ramp(50, device)
    with testing.record(timing=prefer(32)) as seen:
        torch.testing.assert_close(torch.compile(fn, **STATIC, **options)(x), reference(x))
    return seen


def helpers(gain):
    """The name of a module whose `lift` multiplies by its own `G`."""
    source = f"G = tl.constexpr({gain})\nPLAIN = 4\n@triton.jit\ndef lift(v):\n    return v * G\n"
    return module(source).__name__


TYPES = """
import collections, dataclasses, enum, torch
Pair = collections.namedtuple("Pair", "gain offset")
Side = enum.Enum("Side", "LOW HIGH")
"""
GLOBALS = {
    "one name in two modules": (
        lambda: f"from {helpers(10.0)} import lift\nG = tl.constexpr(3.0)",
        "lift(v) + G",
        lambda x: 10 * x + 3,
    ),
    "two helpers of one name": (
        lambda: f"from {helpers(2.0)} import lift as a\nfrom {helpers(5.0)} import lift as b",
        "a(v) + b(v + 1)",
        lambda x: 7 * x + 5,
    ),
    "through modules": (
        lambda: f"import {helpers(2.0)} as a, {helpers(5.0)} as b\na.inner = b",
        "a.lift(v) + a.inner.lift(v) + a.G + b.PLAIN",
        lambda x: 7 * x + 6,
    ),
    "a name of Inductor's imports": (
        lambda: f"import {helpers(2.0)} as libdevice\ntl_math = tl.constexpr(3)",
        "libdevice.lift(v) + tl_math",
        lambda x: 2 * x + 3,
    ),
    "aliases of Triton's": (
        lambda: "import triton.language as lang\nfrom triton.language import sigmoid, float16 as H",
        "sigmoid(lang.abs(v).to(H).to(lang.float32))",
        lambda x: x.abs().sigmoid(),
    ),
    "constants with no literal": (
        lambda: (
            TYPES + "LOW, WIDE = tl.constexpr(float('-inf')), tl.constexpr(tl.float64)\n"
            "HOW, SIDE = tl.constexpr(Pair(2, 3)), tl.constexpr(Side.LOW)\n"
            "OTHER, KIND = tl.constexpr(Side.HIGH), tl.constexpr(torch.int8)"
        ),
        "tl.maximum(v, LOW).to(WIDE) * HOW.value.gain + (SIDE != OTHER) * KIND.value.itemsize",
        lambda x: 2 * x + 1,
    ),
    "a number of NumPy's": (
        lambda: "import numpy\nROOT = tl.constexpr(numpy.sqrt(16.0))",
        "v * ROOT",
        lambda x: 4 * x,
    ),
    "a named tuple made in the kernel": (lambda: TYPES, "Pair(v, v + 1).offset", lambda x: x + 1),
    "a helper's default": (
        lambda: (
            "D = tl.constexpr(6)\n@triton.jit\ndef add(v, by: tl.constexpr = D):\n return v + by"
        ),
        "add(v)",
        lambda x: x + 6,
    ),
    "a constexpr function": (
        lambda: (
            "import math\n@triton.constexpr_function\ndef root(n):\n    return math.sqrt(2 * n)"
        ),
        "v * root(BLOCK)",
        lambda x: 8 * x,
    ),
}


@pytest.mark.parametrize("name", GLOBALS)
def test_a_global(installed, device, name):
    above, result, reference = GLOBALS[name]
    function = kernel(result, above())
    check(lambda x: launch(function, x), reference, device)


def amplifier(gain):
    GAIN = tl.constexpr(gain)

    @triton.jit
    def times(v):
        return v * GAIN

    @triton.jit
    def amplify(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, times(tl.load(x + at, mask=at < n)) + GAIN, mask=at < n)

    return amplify


def test_closures_are_bound_and_equal_ones_merge(installed, device):
    kernels = [amplifier(gain) for gain in (2.0, 3.0, 2.0)]
    seen = check(
        lambda x: [launch(each, x) for each in kernels],
        lambda x: [2 * x + 2, 3 * x + 3, 2 * x + 2],
        device,
    )
    assert seen.definitions == [2]


class Affine(NamedTuple):
    gain: int
    offset: int


class Side(enum.Enum):
    FLOOR = 1
    CEILING = 2


ARGUMENTS = {
    "named tuple": ("v * A.gain + A.offset", Affine(2, 3), Affine(3, 2), (2, 3), (3, 2)),
    "enum": ("v + (A.name == 'FLOOR')", Side.FLOOR, Side.CEILING, (1, 1), (1, 0)),
    "torch dtype": ("v * A.itemsize", torch.float32, torch.int16, (4, 0), (2, 0)),
    "infinity": ("tl.minimum(v, A) * 2", float("inf"), 100.0, (2, 0), (2, 0)),
    "string": ('v + (A == "it\'s")', "it's", "plain", (1, 1), (1, 0)),
    "size": ("v * A[1]", torch.Size([2, 3]), torch.Size([2, 5]), (3, 0), (5, 0)),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_constexpr_argument(installed, device, name):
    result, first, second, *lines = ARGUMENTS[name]
    function = kernel(result, parameters="A")
    seen = check(
        lambda x: [launch(function, x, value) for value in (first, second, first)],
        lambda x: [gain * x + offset for gain, offset in (*lines, lines[0])],
        device,
    )
    assert seen.definitions == [2]


def test_an_enum_argument_is_the_member_that_a_global_holds(installed, device):
    function = kernel("v + (A == FLOOR)", parameters="A")
    function.fn.__globals__["FLOOR"] = tl.constexpr(Side.FLOOR)
    check(
        lambda x: [launch(function, x, Side.FLOOR), launch(function, x, Side.CEILING)],
        lambda x: [x + 1, x + 0],
        device,
    )


def test_constants_in_configs_are_built_by_workers_and_tuned_once(installed, workers, device):
    Local = collections.namedtuple("Local", "gain")
    configs = [triton.Config({"BLOCK": block, "A": Local(block)}) for block in (16, 32)]
    tuned = triton.autotune(configs, key=["n"])(kernel("v * A.gain", parameters="A"))
    seen = check(lambda x: launch_tuned(tuned, x), lambda x: 32 * x, device)
    assert (len(seen.benchmarks), seen.built("apply")) == (2, 2)
    restart()
    assert not check(lambda x: launch_tuned(tuned, x), lambda x: 32 * x, device).benchmarks


def test_a_default_that_is_a_global(installed, device):
    function = kernel("v + BLOCK", "WIDTH = tl.constexpr(64)", default=" = WIDTH")

    def fn(x):
        out = torch.zeros_like(x)
        function[(1,)](x, out, 50)
        return out

    check(fn, lambda x: x + 64, device)


@pytest.mark.parametrize("at_compile_time", [False, True])
def test_escapes_and_quotes_in_the_source(installed, device, at_compile_time):
    first = '"""It\'s \'\'\'quoted\'\'\'."""; tl.static_assert(BLOCK > 0, "a\\nb")'
    function = kernel("v + len('\\\\t')", first=first)
    options = {"triton.autotune_at_compile_time": at_compile_time}
    check(lambda x: launch(function, x), lambda x: x + 2, device, options=options)


@pytest.mark.parametrize("name", ["__private", "partition", "triton_helpers", "lift"])
def test_a_kernels_name(installed, device, name):
    function = kernel("other(v)", f"from {helpers(2.0)} import lift as other", name=name)
    check(lambda x: launch(function, x), lambda x: 2 * x, device, mode="reduce-overhead")


def test_an_edit_behind_a_module_misses_every_cache(installed, device):
    function = kernel("v * settings.GAIN", f"import {helpers(1.0)} as settings")
    for gain in (enum.IntEnum("Gain", {"IT": 2}).IT, enum.IntEnum("Gain", {"IT": 3}).IT):
        function.fn.__globals__["settings"].GAIN = tl.constexpr(gain)
        restart()
        check(lambda x: launch(function, x), lambda x, gain=gain: int(gain) * x, device)


def test_a_text_that_is_right_stays_stocks(installed, device):
    function = kernel("lift(v) + K", f"from {helpers(2.0)} import lift\nK = tl.constexpr(3)")

    def fn(x):
        return launch(function, launch(scale, x, 2))

    ours = check(fn, lambda x: 4 * x + 3, device)
    start_cold()
    stock = check(fn, lambda x: 4 * x + 3, device, options={FLAG: False})
    assert stable(ours.modules[0]) == stable(stock.modules[0])


def test_the_module_runs_without_us_or_the_users_code(installed, device, tmp_path):
    function = kernel("a.lift(v) * A.gain", f"import {helpers(2.0)} as a", parameters="A")
    seen = check(lambda x: launch(function, x, Affine(3, 0)), lambda x: 6 * x, device)
    assert not re.search(r"import.*(inductor_dedup|cases|test_names)", seen.modules[0])
    (tmp_path / "generated.py").write_text(seen.modules[0])
    code = """
        import torch
        from inductor_dedup import testing
        x = torch.ones(50, device=testing.enable())
        import generated
        print(generated.call([x])[0].sum().item())
    """
    assert python(code, folder=tmp_path).stdout.split()[-1] == "300.0"


def test_switched_off_two_globals_are_confused(device):
    inductor_dedup.install(strict=True, disable="names")
    above, result, reference = GLOBALS["one name in two modules"]
    function = kernel(result, above())
    with pytest.raises(AssertionError, match="not close"):
        check(lambda x: launch(function, x), reference, device)
