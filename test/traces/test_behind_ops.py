"""Python behind an op runs unwatched in a compile. A restart still sees a change in what it reads.

That holds for AOTAutograd's cache under default settings, and for stored traces.
"""

import pytest
import torch
from restarts import needs_traces
from torch._dynamo.utils import counters

pytestmark = needs_traces

HOLDERS = """
    import argparse, contextlib
    GAIN, TABLE, STATE, ARGUMENTS = 2.0, {"gain": 2.0}, [0.0], argparse.Namespace(gain=2.0)
    look_up, marked, WHICH = TABLE.get, lambda: None, max
    SPACE, LIKE_A_DICT = types.SimpleNamespace(gain=2.0), collections.UserDict(gain=2.0)
    Mode = enum.Enum("Mode", {"LOW": 2.0, "HIGH": 3.0})
    MODE, DEFAULT, CHOSEN = Mode.LOW, TABLE, TABLE

    class Net(torch.nn.Module):
        forward = lambda self: GAIN
        cached = functools.cached_property(lambda self: GAIN)
        __class_getitem__ = classmethod(lambda kind, key: GAIN)

    class Derived(Net):
        def forward(self):
            return super().forward()

    class Only:
        def __new__(kind):
            return ONLY

    ONLY = object.__new__(Only)
    NET, DERIVED, HOOKED, LEAKY = Net(), Derived(), torch.nn.Identity(), torch.nn.LeakyReLU(2.0)
    NET.child = torch.nn.Module()
    NET.child.gain = marked.gain = ONLY.gain = 2.0
    HOOKED._forward_hooks[0] = lambda module, given, result: GAIN  # with one id in each start

    lazy = sys.modules["lazy_settings"] = types.ModuleType("lazy_settings")
    lazy.known = 2.0
    def late(name):
        if name != "unknown":
            raise AttributeError(name)
        return GAIN
    lazy.__getattr__ = late

    def imported():
        from lazy_settings import known
        return known

    dispatched = functools.singledispatch(lambda value: 1.0)
    dispatched.register(int, lambda value: GAIN)

    @contextlib.contextmanager
    def scope():
        STATE[0] = GAIN
        yield
        STATE[0] = 0.0

    scoped = scope()(lambda: STATE[0])

    CONFIG, METHOD = triton.Config({"K": 2.0}), torch.Tensor.sin
    PAIR = collections.namedtuple("Pair", "gain other")(2.0, 1.0)

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        seed: float
        more: list = dataclasses.field(default_factory=list)

    FROZEN, LIMITS = Frozen(2.0), torch.finfo(torch.float16)

    class Inner(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * GAIN)

    def recomputed():
        with torch.enable_grad():
            x = torch.ones((), device=DEVICE, requires_grad=True)
            return torch.autograd.grad(Inner.apply(x), x)[0]

    def matched():
        match SPACE:
            case types.SimpleNamespace(gain=found):
                return found

    SETTINGS = types.ModuleType("my_settings")
    SETTINGS.__class__, SETTINGS.gain = torch.backends.PropModule, 2.0

    @torch.library.triton_op("restarts::inner", mutates_args=())
    def inner(x: torch.Tensor) -> torch.Tensor:
        return x * GAIN

    OURS = torch.ops.restarts

    def scaled(x: torch.Tensor, gain: float) -> torch.Tensor:
        return launch(torch.library.wrap_triton(scale), x, gain)
"""
NEW_GAIN = "GAIN = 3.0"
FOLLOWED = {
    "global": ("GAIN", NEW_GAIN),
    "child of a module": ("NET.child.gain", "NET.child.gain = 3.0"),
    "forward of a module": ("NET()", NEW_GAIN),
    "hook of a module": ("HOOKED(1.0)", NEW_GAIN),
    "torch's module": ("-LEAKY(torch.full((), -1.0))", "LEAKY.negative_slope = 3.0"),
    "attribute of a function": ("marked.gain", "marked.gain = 3.0"),
    "method of a dict": ("look_up('gain')", "TABLE['gain'] = 3.0"),
    "cached property": ("Net().cached", NEW_GAIN),
    "super": ("DERIVED()", NEW_GAIN),
    "singleton": ("Only().gain", "ONLY.gain = 3.0"),
    "subscripted class": ("Net[0]", NEW_GAIN),
    "lazy module": ("lazy.unknown", NEW_GAIN),
    "enum member": ("MODE.value", "MODE = Mode.HIGH"),
    "identity": ("2.0 + (CHOSEN is not DEFAULT)", "CHOSEN = dict(TABLE)"),
    "builtin": ("WHICH(2.0, 1.0)", "WHICH = min"),
    "Triton's config": ("CONFIG.kwargs['K']", "CONFIG.kwargs['K'] = 3.0"),
    "method of a tensor": ("METHOD(torch.ones((), device=DEVICE))", "METHOD = torch.Tensor.cos"),
    "named tuple": ("PAIR.gain", "PAIR = PAIR._replace(gain=3.0)"),
    "frozen dataclass": ("FROZEN.seed", "FROZEN = Frozen(3.0)"),
    "limits of a dtype": ("LIMITS.bits", "LIMITS = torch.finfo(torch.float32)"),
    "another backward pass": ("recomputed()", NEW_GAIN),
    "torch's switch": (
        "2.0 + torch._C._get_cudnn_benchmark()",
        "patch(torch.backends.cudnn, 'benchmark', True)",
    ),
    "op under another name": ("OURS.inner(torch.ones(1, device=DEVICE))", NEW_GAIN),
    "attribute of torch": ("torch.my_gain", "patch(torch, 'my_gain', 3.0)"),
}
BEYOND_REACH = {
    "getattr": ("getattr(SPACE, 'gain', 1.0)", "SPACE.gain = 3.0"),
    "argparse": ("ARGUMENTS.gain", "ARGUMENTS.gain = 3.0"),
    "library's container": ("LIKE_A_DICT['gain']", "LIKE_A_DICT['gain'] = 3.0"),
    "environment": ("float(os.environ.get('MY_GAIN', 2))", "setenv('MY_GAIN', '3')"),
    "import": ("imported()", "lazy.known = 3.0"),
    "pattern": ("matched()", "SPACE.gain = 3.0"),
    "dispatch": ("dispatched(1)", NEW_GAIN),
    "module of settings": ("SETTINGS.gain", "SETTINGS.gain = 3.0"),
    "context as a decorator": ("scoped()", NEW_GAIN),
}
READS = FOLLOWED | BEYOND_REACH
OPS = {  # each has `gain()` in its result or its gradient
    "a formula's launch": """
        op = torch.library.triton_op("restarts::gained", scaled, mutates_args=())
        op.register_autograd(lambda ctx, gradient: (op(gradient.contiguous(), gain()), None))
    """,
    "a formula with no launch": """
        op = torch.library.triton_op("restarts::gained", scaled, mutates_args=())
        op.register_autograd(lambda ctx, gradient: (gradient * gain(), None))
    """,
    "the formula of an opaque op": """
        @torch.library.custom_op("restarts::opaque", mutates_args=())
        def op(x: torch.Tensor, first: float) -> torch.Tensor:
            return launch(scale, x, first)
        op.register_fake(lambda x, gain: torch.empty_like(x))
        op.register_autograd(lambda ctx, gradient: (gradient * gain(), None))
    """,
    "the formula of an overload": """
        @torch.library.custom_op("restarts::packet.overload", mutates_args=())
        def overload(x: torch.Tensor, first: float) -> torch.Tensor:
            return launch(scale, x, first)
        overload.register_fake(lambda x, gain: torch.empty_like(x))
        overload.register_autograd(lambda ctx, gradient: (gradient * gain(), None))
        op = torch.ops.restarts.packet
    """,
    "a body, beside its launch": """
        @torch.library.triton_op("restarts::gained", mutates_args=())
        def op(x: torch.Tensor, first: float) -> torch.Tensor:
            return scaled(x, first) * gain()
        op.register_autograd(lambda ctx, gradient: (gradient * 1, None))
    """,
}


def uses_of_the_cache(program, read, op, traces):
    """Starts a program, then with an edit, then without. Each start is compared with eager."""
    expression, edit = READS[read]
    behind = OPS[op].replace("\n    ", "\n")
    model = "model = lambda x: op(x, 1.0).sin()"
    restarted = program(f"{HOLDERS}\n    gain = lambda: {expression}{behind}    {model}")
    starts, uses = [], []
    for each in ("", edit, ""):
        each = f"patch(torch, 'my_gain', 2.0)\n{each}"
        starts.append(restarted.start(each, train=True, traces=traces))
        assert not counters["aot_autograd"]["autograd_cache_bypass"]  # as an error of ours would be
        uses.append(starts[-1].total("reused") or counters["aot_autograd"]["autograd_cache_hit"])
    with pytest.raises(AssertionError):
        torch.testing.assert_close(starts[0].results, starts[1].results)
    assert starts[2].total("reused") == (traces == "reuse" and read in FOLLOWED)
    return uses


@pytest.mark.parametrize("read", READS)
def test_each_way_to_read_a_value(program, read):
    """With traces on, a stale entry in AOTAutograd's cache would show too."""
    uses = uses_of_the_cache(program, read, "a formula with no launch", "reuse")
    assert uses == [0, 0, read in FOLLOWED]


@pytest.mark.parametrize("read", ["global", "getattr"])
@pytest.mark.parametrize("op", OPS)
def test_each_place_behind_an_op(program, op, read):
    assert uses_of_the_cache(program, read, op, "fresh") == [0, 0, read in FOLLOWED]


def test_the_formula_of_an_op_from_a_library_always_misses(program):
    with torch.library._scoped_library("defined", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", torch.clone, "CompositeExplicitAutograd")
        gains = []
        torch.library.register_autograd("defined::op", lambda _, g: g * gains[-1], lib=library)
        restarted = program("model = lambda x: torch.ops.defined.op(x).sin()")
        for gain in (2.0, 2.0, 3.0):
            gains.append(gain)
            restarted.start(train=True, traces="fresh")
            assert not counters["aot_autograd"]["autograd_cache_hit"]


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", ""])
def test_a_composite_kernel_always_misses(program, key):
    with torch.library._scoped_library("composite", "DEF") as library:
        gains = []
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", lambda x: x * gains[-1], key)
        restarted = program("model = lambda x: torch.ops.composite.op(x).sin()")
        for gain in (2.0, 2.0, 3.0):
            gains.append(gain)
            restarted.start(traces="fresh")
            assert not counters["aot_autograd"]["autograd_cache_hit"]


DECLARED = """
    @torch.library.custom_op("restarts::declared", mutates_args=())
    def op(x: torch.Tensor, gain: float = {default}) -> torch.Tensor:
        return (x.float() * gain * x.element_size()).to(torch.{result})
    op.register_fake(lambda x, gain=0: torch.empty_like(x, dtype=torch.{result}))
    op.register_autograd(lambda ctx, gradient: (gradient * {formula}, None))
    op.register_vmap(lambda info, dimensions, x: (op(x) * {rule}, dimensions[0]))
    op.register_autocast(DEVICE, torch.{cast})

    def model(x):
        with torch.autocast(DEVICE):
            return {call}.sin()
"""
BEFORE = {"default": 2.0, "result": "float32", "formula": 2.0, "rule": 2.0, "cast": "float32"}
MAPPED = "torch.vmap(lambda row: op(row))(x.view(2, 8))"
DECLARATIONS = {
    "a default": ({"default": 3.0}, "op(x)"),
    "the result's dtype": ({"result": "float64"}, "op(x)"),
    "the dtype for autocast": ({"cast": "float64"}, "op(x)"),
    "the formula, under vmap": ({"formula": 3.0}, MAPPED),
    "the rule for vmap": ({"rule": 3.0}, MAPPED),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_change_in_how_an_op_is_declared(program, name):
    change, call = DECLARATIONS[name]
    hits = []
    for fields in (BEFORE, BEFORE | change, BEFORE):
        program(DECLARED.format(call=call, **fields)).start(train=True, traces="fresh")
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 0, call != MAPPED]


@pytest.mark.parametrize(("has_a_fake", "hits"), [(True, [0, 0, 1]), (False, [0, 0, 0])])
def test_a_change_in_the_result_of_an_op_that_a_formula_calls(program, has_a_fake, hits):
    restarted = program("""
        @torch.library.custom_op("restarts::outer", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x.clone()
        op.register_fake(lambda x: torch.empty_like(x))
        op.register_autograd(lambda ctx, gradient: torch.ops.inside.op(gradient).float())
        model = lambda x: op(x).sin()
    """)
    found = []
    for dtype in (torch.float64, torch.float32, torch.float64):
        with torch.library._scoped_library("inside", "DEF") as library:
            library.define("op(Tensor x) -> Tensor")
            kernel = lambda x, dtype=dtype: (2 * x).to(dtype)  # noqa: E731
            library.impl("op", kernel, "CompositeExplicitAutograd")
            if has_a_fake:
                torch.library.register_fake("inside::op", kernel, lib=library)
            else:
                library.impl("op", kernel, "Meta")
            restarted.start(train=True, traces="fresh")
            found.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert found == hits


def test_a_change_in_a_rule_for_a_tensor_subclass(program):
    restarted = program("""
        from torch.testing._internal.two_tensor import TwoTensor
        GAIN = 2.0

        @torch.library.custom_op("restarts::ruled", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x.clone()
        op.register_fake(lambda x: torch.empty_like(x))
        op.register_torch_dispatch(TwoTensor, lambda kind, op, types, args, _: args[0] * GAIN)
        TWO = TwoTensor(torch.ones(16, device=DEVICE), torch.full((16,), 5.0, device=DEVICE))
        model = lambda x: op(TWO) * x
    """)
    hits = []
    for edit in ("", "GAIN = 3.0", ""):
        restarted.start(edit, traces="fresh")
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 0, 1]
