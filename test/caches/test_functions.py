"""A graph with an `autograd.Function` hits AOTAutograd's cache, and never when it should not."""

import contextlib
import functools

import pytest
import torch
from cases import STATIC, Double, module, ramp
from processes import python
from support import FLAG, TORCH, restart
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd import autograd_cache
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import joint_graph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inductor_dedup

PROGRAM = """
    import torch
    from cases import launch

    SHIFT = tl.constexpr(1.0)
    GAIN = 3.0

    @triton.jit
    def helper(v):
        return v * 2.0

    @triton.jit
    def forward_kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n) * 0.5, mask=at < n)

    @triton.jit
    def backward_kernel(x, out, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, helper(tl.load(x + at, mask=at < n)) + SHIFT - STEP, mask=at < n)

    def in_python(grad):
        return grad.sin()

    def make(closed):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x, w)
                ctx.kept = 5.0
                first, second = launch(forward_kernel, x) * w, x.cos()
                return first, second

            @staticmethod
            def backward(ctx, first, second):
                x, w = ctx.saved_tensors
                of_x = launch(backward_kernel, first * w, STEP=4) * GAIN + second * closed
                return of_x, in_python(first * x) * ctx.kept

        return Function

    Function = make(7.0)

    def fn(x, w):
        first, second = Function.apply(x, w)
        return first * first + second
"""
EDITS = {
    "forward": ("x.cos()", "x.tanh()"),
    "backward": ("second * closed", "second / closed"),
    "order of gradients": ("of_x, in_python(first * x)", "in_python(first * x), of_x"),
    "forward kernel": ("* 0.5", "* 0.25"),
    "backward kernel": ("+ SHIFT", "- SHIFT"),
    "kernel's helper": ("v * 2.0", "v * 3.0"),
    "kernel's global": ("constexpr(1.0)", "constexpr(2.0)"),
    "kernel's constant": ("STEP=4", "STEP=5"),
    "helper": ("grad.sin()", "grad.cos()"),
    "global": ("GAIN = 3.0", "GAIN = 4.0"),
    "closure": ("make(7.0)", "make(8.0)"),
    "attribute of ctx": ("kept = 5.0", "kept = 6.0"),
    "saved tensors": ("backward(x, w)", "backward(w, x)"),
    "mark": ("return first, second", "ctx.mark_non_differentiable(second); return first, second"),
}


def inputs(device, n=32):
    return [(ramp(n, device) + shift).requires_grad_() for shift in (0, 1)]


def with_gradients(fn, args):
    result = fn(*args)
    return result, torch.autograd.grad(result.sum(), [a for a in args if a.requires_grad])


def lookups():
    counts = counters["aot_autograd"]
    kinds = ("hit", "miss", "bypass")
    return " ".join(kind for kind in kinds for _ in range(counts[f"autograd_cache_{kind}"]))


def start(fn, args, **compile_kwargs):
    """Compiles `fn` as a new process would, compares it with eager, and says how the cache did."""
    restart()
    kernel_side_table.reset_table()
    counters.clear()
    compiled = torch.compile(fn, **{**STATIC, **compile_kwargs})
    torch.testing.assert_close(with_gradients(compiled, args), with_gradients(fn, args))
    return lookups()


def doubled(x, w):
    return Double.apply(x * w)


def test_a_new_process_hits_and_sees_every_edit(tmp_path, device, installed):
    code = f"""
        import inductor_dedup, runpy
        from inductor_dedup import testing
        device = testing.enable()
        inductor_dedup.install(strict=True)
        tests = runpy.run_path({__file__!r})
        print(tests["start"](tests["module"](tests["PROGRAM"]).fn, tests["inputs"](device)))
    """
    assert python(code, folder=tmp_path).stdout.split() == ["miss"]
    args = inputs(device)
    assert start(module(PROGRAM).fn, args) == "hit"
    assert inductor_dedup.report().graphs_from_cache == 2
    before = with_gradients(module(PROGRAM).fn, args)
    for name, (old, new) in EDITS.items():
        edited = module(PROGRAM.replace(old, new)).fn
        with pytest.raises(AssertionError):  # or a stale hit would not show
            torch.testing.assert_close(with_gradients(edited, args), before)
        assert start(edited, args) == "miss", name


def test_stock_is_left_alone_without_the_flag_the_stage_or_a_kernel(device, installed):
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    args = inputs(device)
    assert [start(doubled, args), start(doubled, args)] == ["miss", "hit"]
    assert start(doubled, args, options={FLAG: False}) == "bypass"
    assert start(lambda x, w: Plain.apply(x * w), args) == "bypass"
    inductor_dedup.install(disable="aot_key")
    assert start(doubled, args) == "bypass"


def test_a_hit_serves_other_lengths_through_checkpoints_and_autocast(device, installed):
    def fn(x, w):
        with torch.autocast(device, dtype=torch.bfloat16):
            return checkpoint(lambda x, w: Double.apply(x.sin() * w), x, w, use_reentrant=False)

    assert start(fn, inputs(device), dynamic=True) == "miss"
    assert start(fn, inputs(device, 50), dynamic=True) == "hit"
    args = inputs(device, 70)
    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    torch.testing.assert_close(with_gradients(compiled, args), with_gradients(fn, args))
    assert lookups() == "hit"


def activations(x, w):
    hidden = Double.apply(x * w)  # saved, and so donated to the backward graph
    return Double.apply(hidden * hidden)


def test_a_hit_can_retain_its_graph_though_the_first_run_did_not(device, installed):
    args = inputs(device)
    assert [start(activations, args), start(activations, args)] == ["miss", "hit"]
    total = torch.compile(activations, **STATIC)(*args).sum()
    for retain in (True, True, False):
        gradients = torch.autograd.grad(total, args, retain_graph=retain)
        torch.testing.assert_close(gradients, with_gradients(activations, args)[1])
    assert lookups() == "hit"


def test_a_hit_keeps_shared_layers_and_serves_compiled_autograd(device, installed):
    def fn(x, w):
        for _ in range(6):
            x = Double.apply(x @ w).sin()
        return x

    args = [(each.view(4, 4) / 8).detach().requires_grad_() for each in inputs(device, 16)]
    assert [start(fn, args), start(fn, args)] == ["miss", "hit"]
    assert inductor_dedup.report().layers == {"found": 5, "compiled": 1}
    if TORCH < (2, 11):
        return  # it cannot call a subgraph that it has unpickled
    total = torch.compile(fn, **STATIC)(*args).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    torch.testing.assert_close([each.grad for each in args], list(with_gradients(fn, args)[1]))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "autocast": lambda device: [torch.autocast(device, t) for t in (torch.bfloat16, torch.float16)],
    "dtype": lambda _: [default_dtype(torch.float32), default_dtype(torch.float64)],
    "attention": lambda _: [contextlib.nullcontext(), sdpa_kernel(SDPBackend.MATH)],
}


@pytest.mark.parametrize("state", STATES)
def test_state_that_stocks_key_leaves_out_is_in_ours(state, device, installed):
    def fn(x, w):
        product = torch.mm(x.view(8, 4).detach(), w.view(4, 8).detach())
        return doubled(x, w) + product[0, 0] * torch.ones(32, device=x.device)

    for setting in STATES[state](device):
        with setting:
            assert start(fn, inputs(device)) == "miss"


def test_inputs_that_share_memory_do_not_get_the_graph_of_separate_ones(device, installed):
    def fn(x, written, read):
        written.add_(1)
        return Double.apply(x * read)

    def run(function, *, shared):
        base = ramp(64, device)
        other = base if shared else base.clone()
        x = inputs(device)[0]
        result = function(x, base[:32], other[:32])
        return result, base.clone(), torch.autograd.grad(result.sum(), x)

    for first, expected in [(False, "miss"), (True, "miss"), (True, "hit")]:
        restart()
        kernel_side_table.reset_table()
        counters.clear()
        compiled = torch.compile(fn, **STATIC)
        torch.testing.assert_close(run(compiled, shared=first), run(fn, shared=first))
        assert lookups() == expected
    torch.testing.assert_close(run(compiled, shared=False), run(fn, shared=False))


OPAQUE = """
    import functools, torch
    from cases import launch, scale
    wrap = torch.library.wrap_triton
    {definition}

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return launch(scale, x, 2.0)

        @staticmethod
        def backward(ctx, grad):
            return {in_backward}

    def fn(x, w):
        return Function.apply({in_forward})
"""
CUSTOM_OP = """
    @torch.library.custom_op("functions::custom", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x * GAIN
    opaque.register_fake(lambda x: torch.empty_like(x))
    opaque.register_autograd(lambda ctx, grad: grad * GAIN)
"""
IN_GRAPH = "opaque = torch.compiler.allow_in_graph({})"
UNSEEN = {  # the definition of `opaque`, whether the forward pass calls it, and the reason
    "allow_in_graph": (IN_GRAPH.format("lambda x: x * GAIN"), False, "it calls <lambda>"),
    "disguised": (
        IN_GRAPH.format("functools.wraps(torch.nn.functional.relu)(lambda x: x * GAIN)"),
        False,
        "it calls relu",
    ),
    "formula": (CUSTOM_OP, True, "the backward formula of functions.custom"),
    "triton_op": (
        """
    @torch.library.triton_op("functions::open", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return launch(wrap(scale), x.contiguous(), 2.0) * GAIN
    """,
        False,
        "the body of the triton_op functions.open",
    ),
    "composite": (
        """
    library = torch.library.Library("functions", "FRAGMENT")
    library.define("composite(Tensor x) -> Tensor")
    library.impl("composite", lambda x: x * GAIN, "CompositeImplicitAutograd")
    opaque = torch.ops.functions.composite.default
    """,
        False,
        "was not made by torch.library.custom_op",
    ),
}


def opaque_program(definition, gain, *, in_forward):
    calls = {"in_forward": "opaque(x * w)", "in_backward": "grad * 2"}
    if not in_forward:
        calls = {"in_forward": "x * w", "in_backward": "opaque(grad * 2)"}
    return module(OPAQUE.format(definition=definition.replace("GAIN", str(gain)), **calls))


@pytest.fixture
def reasons(monkeypatch):
    """What torch logs as the reason for each bypass."""
    logged = []
    monkeypatch.setattr(autograd_cache.log, "info", lambda text, *a, **k: logged.append(text % a))
    return logged


@pytest.mark.parametrize("kind", UNSEEN)
def test_code_that_is_not_in_the_graph_keeps_the_bypass(kind, device, installed, reasons):
    if kind == "disguised" and TORCH < (2, 11):
        pytest.skip("stock calls the function that it is named after")
    definition, in_forward, reason = UNSEEN[kind]
    for gain in (3.0, 4.0):
        program = opaque_program(definition, gain, in_forward=in_forward)
        assert start(program.fn, inputs(device)) == "bypass"
        if kind == "composite":
            program.library._destroy()
    assert reason in reasons[-1]


def test_a_custom_op_inside_a_function_hits_and_runs_its_present_body(device, installed):
    programs = (opaque_program(CUSTOM_OP, gain, in_forward=False) for gain in (3.0, 4.0))
    assert [start(program.fn, inputs(device)) for program in programs] == ["miss", "hit"]


def test_an_edited_decomposition_keeps_the_bypass(device, installed, reasons, monkeypatch):
    stocks = torch._inductor.compile_fx.select_decomp_table
    assert start(doubled, inputs(device)) == "miss"
    table = {**stocks(), torch.ops.aten.tan.default: lambda x: x.sin() / x.cos()}
    monkeypatch.setattr(torch._inductor.compile_fx, "select_decomp_table", lambda: table)
    assert start(doubled, inputs(device)) == "bypass"
    assert "decomposition of aten.tan" in reasons[-1]


def test_a_constant_tensor_keeps_the_bypass(device, installed, reasons):
    @torch.compiler.assume_constant_result
    def table():
        return torch.full((), 3.0, device=device)

    assert start(lambda x, w: doubled(x, w) * table(), inputs(device)) == "bypass"
    assert "as a constant" in reasons[-1]


def test_a_tensor_subclass_keeps_the_bypass(device, installed, reasons):
    def fn(x, w, pair):
        return doubled(x, w), pair + 1

    pair = TwoTensor(ramp(4, device), ramp(4, device))
    counters.clear()
    _, got = torch.compile(fn, **STATIC)(*inputs(device), pair)
    torch.testing.assert_close(got.b, ramp(4, device) + 1)
    assert lookups() == "bypass"
    assert "TwoTensor" in reasons[-1]


def test_a_float_that_varies_keeps_the_bypass(device, installed, reasons):
    def fn(x, w, gain):
        return doubled(x, w) * gain

    for _ in range(2):
        restart()
        kernel_side_table.reset_table()
        counters.clear()
        compiled = torch.compile(fn, fullgraph=True, dynamic=True)
        for gain in (3.0, 4.0):
            results = [
                with_gradients(functools.partial(each, gain=gain), inputs(device))
                for each in (compiled, fn)
            ]
            torch.testing.assert_close(*results)
        assert lookups() == "bypass"
    assert "float" in reasons[-1]


def test_a_custom_op_under_vmap_keeps_the_bypass(device, installed, reasons):
    def under_vmap(opaque, x, w):
        return doubled(torch.vmap(opaque)(x.view(4, 8)).view(32), w)

    for gain in (3.0, 4.0):
        fn = functools.partial(under_vmap, opaque_program(CUSTOM_OP, gain, in_forward=True).opaque)
        assert start(fn, inputs(device)) == "bypass"


def test_a_checkpoints_policy_keeps_the_bypass(device, installed):
    def context_fn():
        return create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])

    def fn(x, w):
        return checkpoint(doubled, x, w, use_reentrant=False, context_fn=context_fn)

    assert start(fn, inputs(device)) == "bypass"


def test_a_pattern_for_the_joint_graph_keeps_the_bypass(device, installed, reasons, monkeypatch):
    patterns = pattern_matcher.PatternMatcherPass()
    tangent = pattern_matcher.CallFunction(torch.ops.aten.tan.default, pattern_matcher.Arg())
    pattern_matcher.register_graph_pattern(tangent, pass_dict=patterns)(lambda match, x: None)
    monkeypatch.setattr(joint_graph, "pass_patterns", [*joint_graph.pass_patterns, patterns])
    assert start(doubled, inputs(device)) == "bypass"
    assert "its own pattern for the joint graph" in reasons[-1]


def test_an_override_of_an_aten_op_keeps_the_bypass(device, installed, reasons):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("digamma", torch.sin, "AutogradXLA")
        assert start(doubled, inputs(device)) == "bypass"
    assert "its own AutogradXLA kernel for digamma" in reasons[-1]


def test_a_backward_graph_that_overwrites_is_not_served_to_a_retained_graph(device, installed):
    """The two programs have one backward graph, but not one key in AOTAutograd's cache."""

    def program(multiply, x, w):
        hidden = Double.apply(multiply(x, w))
        return Double.apply(hidden * hidden)

    start(functools.partial(program, torch.Tensor.mul), args := inputs(device))
    restart()
    kernel_side_table.reset_table()
    fn = functools.partial(program, torch.mul)
    loss = torch.compile(fn, **STATIC)(*args).sum()
    for _ in range(2):
        got = torch.autograd.grad(loss, args, retain_graph=True)
        torch.testing.assert_close(got, with_gradients(fn, args)[1])
