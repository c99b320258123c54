"""What a restart reuses, and that the frame then behaves as one that was traced."""

import gc
import weakref

import pytest
import torch
from restarts import needs_traces
from support import FLAG

import inductor_dedup

pytestmark = [needs_traces, pytest.mark.filterwarnings("error::FutureWarning:inductor_dedup")]

ONE_GRAPH = "def model(x):\n    return launch(scale, x.sin(), 2.0)"
BREAKS = """
    def inner(x, k):
        x = x * k
        torch._dynamo.graph_break()
        return (lambda: x + k)()

    def skipped(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    def model(x):
        with torch.no_grad():
            y = inner(x.cos(), 3)
        return skipped(x * y).sin()
"""
PROGRAMS = {  # the source, how it is run, and its frames and graphs
    "a kernel": (ONE_GRAPH, {}, (1, 1)),
    "no kernel": ("model = lambda x: x.sin()", {"train": True}, (1, 1)),
    "fullgraph": (ONE_GRAPH, {"compiling": {"fullgraph": True}}, (1, 1)),
    "CUDA graphs": (
        ONE_GRAPH,
        {"sizes": (16,) * 4, "compiling": {"mode": "reduce-overhead"}},
        (1, 1),
    ),
    "dynamic": (ONE_GRAPH, {"sizes": (16, 24), "compiling": {"dynamic": True}}, (1, 1)),
    "sizes": (ONE_GRAPH, {"sizes": (16, 24, 40)}, (2, 2)),
    "sizes of a closure": (
        "make = lambda function: lambda x: function(x)\nmodel = make(lambda x: x.sin())",
        {"sizes": (16, 24, 40)},
        (2, 2),
    ),
    "breaks": (BREAKS, {"train": True}, (6, 5)),
    "no backward ops": ("model = lambda x: x + 1", {"train": True}, (1, 1)),
    "no ops": ("model = lambda x: x.float()", {}, (1, 1)),
    "a float that varies": (
        "GAINS = [0.5]\nmodel = lambda x: x * GAINS[0]",
        {"compiling": {"dynamic": True}},
        (1, 1),
    ),
    "a protocol": (
        "import typing\nclass Sized(typing.Protocol):\n    size: int\n"
        "model = lambda x: x + len(Sized.__name__)",
        {},
        (1, 1),
    ),
    "a view": ("model = lambda x: x[1:]", {"train": True}, (1, 1)),
    "a module": (
        "torch.manual_seed(0)\nmodel = torch.nn.Sequential(torch.nn.LayerNorm(16)).to(DEVICE)",
        {"train": True},
        (1, 1),
    ),
    "a checkpoint": (
        "from torch.utils.checkpoint import checkpoint\n"
        "model = lambda x: checkpoint(torch.sin, x, use_reentrant=False) * x",
        {"train": True},
        (1, 1),
    ),
    "a custom op": (
        """
        @torch.library.custom_op("restarts::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(lambda x: torch.empty_like(x))
        twice.register_autograd(lambda ctx, gradient: twice(gradient))
        model = lambda x: twice(x).sin()
        """,
        {"train": True},
        (1, 1),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_restart_traces_nothing(program, name):
    source, options, (frames, graphs) = PROGRAMS[name]
    restarted = program(source)
    first = restarted.start(**options)
    assert first.reasons("not_stored") == []
    assert (first.counts, first.graphs, first.total("stored")) == ((frames, 0), graphs, frames)
    second = restarted.start(**options)
    assert second.reasons("traced") == []
    assert (second.counts, second.graphs) == ((0, frames), 0)
    assert f"Traces: {frames} reused." in str(second.report)
    checked = restarted.start(**options, traces="verify")
    assert (checked.graphs, checked.total("verified")) == (graphs, frames)
    assert checked.reasons("stale") == []


def test_a_graph_break_inside_a_comprehension(program):
    """From Python 3.12 it is no frame of its own, and Dynamo writes a function for it."""
    restarted = program("""
        def model(x):
            y = x.cos()
            parts = [torch._dynamo.graph_break() or y * k for k in (1, 2)]
            return torch.stack(parts).sin() + (lambda: y)()
    """)
    first = restarted.start()
    second = restarted.start()
    assert (second.reasons("not_stored"), second.reasons("traced")) == ([], [])
    assert second.counts == (0, first.total("compiles"))
    assert restarted.start(traces="verify").reasons("stale") == []


def test_by_default_nothing_is_stored_or_reused(program, tmp_path):
    restarted = program(ONE_GRAPH)
    restarted.start(traces="fresh")
    assert not list(tmp_path.rglob("*.trace"))
    restarted.start()
    assert restarted.start(traces="fresh").counts == (1, 0)
    assert restarted.start(compiling={"options": {FLAG: False}}).counts == (1, 0)
    assert len(list(tmp_path.rglob("*.trace"))) == 1


def test_a_new_size_after_a_reused_trace_makes_one_dynamic_graph(program):
    restarted = program(ONE_GRAPH)
    restarted.start()
    assert restarted.start(sizes=(16, 24, 40, 56)).counts == (1, 1)


def test_a_dynamic_trace_serves_only_where_stock_would_make_one(program):
    restarted = program(ONE_GRAPH)
    restarted.start(sizes=(16, 24))
    assert restarted.start(sizes=(24,)).counts == (1, 0)
    assert restarted.start(sizes=(40, 56, 72)).counts == (1, 1)


def test_a_reused_trace_keeps_its_guards(program, device):
    restarted = program("GAIN = 2.0\ndef helper(x): return x * GAIN\nmodel = lambda x: helper(x)")
    restarted.start()
    module = restarted.load()
    x = torch.linspace(-1, 1, 16, device=device)
    compiled = torch.compile(module.model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), 2 * x)
        assert inductor_dedup.report().frames[0].reused == 1
        module.GAIN = 3.0
        torch.testing.assert_close(compiled(x), 3 * x)
        module.helper = torch.neg
        torch.testing.assert_close(compiled(x), -x)
        torch.testing.assert_close(compiled(x.double()), -x.double())


def test_the_recompile_limit_counts_reused_traces(program):
    restarted = program("model = lambda x: x + 1")
    options = {"sizes": (2, 3, 4), "compiling": {"dynamic": False}}
    with torch._dynamo.config.patch(recompile_limit=2):
        restarted.start(**options)
        again = restarted.start(**options)
    assert again.counts == (0, 2)
    assert "recompile limit" in again.reasons("uncompiled")[0]


def test_side_effects_and_a_retained_graph(program, device):
    restarted = program("""
        CALLS = []
        def model(x):
            CALLS.append(len(x))
            return (x.sin() @ x.cos()[:, None].exp()).tanh()
    """)
    restarted.start(train=True)
    module = restarted.load()
    x = torch.linspace(-1, 1, 16, device=device, requires_grad=True)
    result = torch.compile(module.model)(x).sum()
    assert (module.CALLS, inductor_dedup.report().frames[0].reused) == ([16], 1)
    wanted = torch.autograd.grad(module.model(x).sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(result, x, retain_graph=True), wanted)


def test_a_function_still_runs_as_written(program):
    restarted = program("""
        class Chunks(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                count = int(x.numel() + 0 * x.sum().item()) // 8
                return torch.cat([launch(scale, part, 2.0) for part in x.chunk(count)])

            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2

        model = lambda x: Chunks.apply(x.sin())
    """)
    first = restarted.start(sizes=(16, 24), train=True)
    second = restarted.start(sizes=(16, 24, 32, 40), train=True)
    assert second.counts == (0, first.total("compiles"))
    assert len(first.reasons("uncompiled")) == 1
    assert second.reasons("uncompiled") == first.reasons("uncompiled")


def test_a_functions_results_stay_apart(program):
    restarted = program("""
        class Twins(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                torch._dynamo.graph_break()
                y = 2 * x
                return y, y.detach()

            @staticmethod
            def backward(ctx, first, second):
                return 2 * first

        model = lambda x: Twins.apply(x)[0] * x
    """)
    first = restarted.start(train=True)
    assert restarted.start(train=True).counts == (0, first.total("compiles"))


def test_a_graph_that_is_traced_after_a_reused_one_has_its_own_cache_key(program, device):
    """On torch 2.11, only a launch's place in torch's table keeps these two graphs apart."""
    restarted = program("model = lambda x: launch(scale, (x @ x).float().flatten(), 1.0)")
    x = torch.linspace(-1, 1, 16, device=device).view(4, 4) / 3
    for dtypes in ([torch.bfloat16], [torch.bfloat16, torch.float16]):
        model = restarted.load().model
        compiled = torch.compile(model)
        for dtype in dtypes:
            with torch.autocast(device, dtype):
                torch.testing.assert_close(compiled(x), model(x))
    assert inductor_dedup.report().frames[0].reused == 1


def test_it_holds_no_input(program, device):
    restarted = program(ONE_GRAPH)
    for reused in (0, 1):
        x = torch.ones(16, device=device)
        torch.compile(restarted.load().model)(x)
        assert inductor_dedup.report().frames[0].reused == reused
        gone = weakref.ref(x)
        del x
        gc.collect()
        assert gone() is None


def test_verify_reports_a_stale_trace_and_gives_the_right_numbers(program):
    """No read shows a patch of Dynamo itself."""
    restarted = program("model = lambda x: x + math.floor(1.5)")
    restarted.start()
    folding = "torch._dynamo.variables.torch.TorchInGraphFunctionVariable"
    edit = (
        f"patch({folding}, 'call_function', lambda self, tx, *_: "
        "torch._dynamo.variables.ConstantVariable.create(2))\nreference = lambda x: x + 2"
    )
    with pytest.warns(inductor_dedup.FallbackWarning, match="was stale"):
        checked = restarted.start(edit, traces="verify")
    assert checked.reasons("stale") == ["a fresh one differs in its graph"]
    assert "has a STALE trace" in str(checked.report)
