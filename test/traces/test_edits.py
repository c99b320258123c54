"""Whatever changes between two starts, the second one gives eager mode's numbers."""

import os
import sys

import pytest
import torch
from cases import module
from places import PLACES, WAYS, random_program, source_of
from restarts import needs_traces
from support import TORCH

pytestmark = needs_traces
SEEDS = range(int(os.environ.get("PROGRAMS", 2)))


def check_edit(program, edit, **options):
    """The edit must change the result, and the unedited program must not be traced again."""
    first = program.start(**options)
    assert first.reasons("not_stored") == []
    edited = program.start(edit, **options)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(edited.results, first.results)
    again = program.start(**options)
    assert again.reasons("traced") == []
    assert again.counts == (0, sum(first.counts))


@pytest.mark.parametrize("place", PLACES)
def test_a_change_outside_the_file(program, place):
    check_edit(program(source_of([place], WAYS[:1])), PLACES[place].edit)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(program, seed):
    source, edits = random_program(seed)
    restarted = program(source)
    first = restarted.start()
    for edit in edits:
        assert restarted.start(edit).total("compiles") > 0
    assert restarted.start().counts == (0, first.total("compiles"))
    checked = restarted.start(edits[0], traces="verify")
    assert (checked.total("verified"), checked.reasons("stale")) == (checked.total("compiles"), [])


KERNELS = """
    STEP, FACTOR, PICK = tl.constexpr(1), 3, 0

    @triton.jit
    def helper(v):
        return v + 7

    @triton.jit
    def other_helper(v):
        return v + 8

    @triton.jit
    def body(x, y, K: tl.constexpr):
        tl.store(y + tl.arange(0, 16), helper(tl.load(x + tl.arange(0, 16))) * K + STEP)

    guessed = triton.heuristics({"K": lambda arguments: FACTOR})(body)
    guessed = triton.autotune([triton.Config({})], key=[])(guessed)
    pruning = {"early_config_prune": lambda configs, *args, **kwargs: [configs[PICK]]}
    configs = [triton.Config({"K": 1}), triton.Config({"K": 9})]
    pruned = triton.autotune(configs, key=[], prune_configs_by=pruning)(body)
    tuned = triton.autotune([triton.Config({"K": 2})], key=[])(body)

    def launches(x: torch.Tensor) -> torch.Tensor:
        results = [torch.empty_like(x) for _ in range(3)]
        {wrap}(guessed)[(1,)](x, results[0])
        {wrap}(pruned)[(1,)](x, results[1])
        {wrap}(tuned)[(1,)](x, results[2])
        return results[0] + results[1] + results[2]

    def reference(x):
        added = 7 if helper is not other_helper else 8
        gain = FACTOR + configs[PICK].kwargs["K"] + tuned.configs[0].kwargs["K"]
        return (x + added) * gain + 3 * STEP.value
"""
KERNEL_EDITS = {
    "global": "STEP = tl.constexpr(2)",
    "helper": "helper = other_helper",
    "heuristic": "FACTOR = 4",
    "pruner": "PICK = 1",
    "config": "tuned.configs[0].kwargs['K'] = 5",
}


@pytest.mark.parametrize("edit", KERNEL_EDITS)
def test_a_change_behind_a_launch(program, edit):
    source = KERNELS.replace("{wrap}", "") + "    model = launches"
    check_edit(program(source), KERNEL_EDITS[edit])


@pytest.mark.parametrize("edit", KERNEL_EDITS)
def test_a_change_behind_a_triton_op(program, edit):
    source = KERNELS.replace("{wrap}", "torch.library.wrap_triton")
    source += """
    op = torch.library.triton_op("restarts::launches", launches, mutates_args=())
    model = lambda x: op(x) + 0
    """
    check_edit(program(source), KERNEL_EDITS[edit])


def test_a_change_in_a_backward_pass(program):
    restarted = program("""
        GAIN = 3.0

        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return launch(scale, x, 2.0)

            @staticmethod
            def backward(ctx, gradient):
                return launch(scale, gradient.contiguous(), GAIN)

        def model(x):
            return Twice.apply(x) * x
    """)
    check_edit(restarted, "GAIN = 4.0", train=True)
    check_edit(restarted, "Twice.backward = staticmethod(lambda ctx, g: g)", train=True)


def test_a_closure_that_outlives_its_graph_has_its_modules_own_globals(program, tmp_path):
    library = module("""
        GAIN, TOKEN = 2, "".join(reversed("7terces"))
        def make(y):
            return lambda: y * GAIN
    """)
    restarted = program(f"""
        library = sys.modules["{library.__name__}"]
        def model(x):
            later = library.make(x + 1)
            torch._dynamo.graph_break()
            return later()
    """)
    check_edit(restarted, "patch(library, 'GAIN', 3)")
    assert not [path for path in tmp_path.rglob("*.trace") if b"secret7" in path.read_bytes()]


def test_a_reused_frame_still_imports(program, tmp_path, monkeypatch):
    (tmp_path / "plugged").mkdir()
    (tmp_path / "plugged" / "__init__.py").touch()
    (tmp_path / "plugged" / "late.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    restarted = program("""
        reference = lambda x: x + 1
        def model(x):
            import plugged.late
            return x + 1
    """)
    for counts in ((1, 0), (0, 1)):
        assert restarted.start().counts == counts
        assert sys.modules.pop("plugged.late")
        del sys.modules["plugged"]


def test_an_edit_of_the_file_is_named(program):
    restarted = program("def model(x):\n    return x + 1")
    restarted.start()
    restarted.write("def model(x):\n    return x + 1  # one more")
    again = restarted.start()
    assert again.reasons("traced") == ["the source of restarted_program has changed"]


def test_the_report_names_the_value_that_changed(program):
    restarted = program(source_of(["global"], WAYS[:1]))
    restarted.start()
    again = restarted.start("GAIN = 5.0")
    assert again.reasons("traced") == ["G['GAIN'] has changed"]
    assert "was traced again: G['GAIN'] has changed." in str(again.report)


STATES = {  # each sets something to the first value, and then back to the second
    "flag": ("cuda.enable_flash_sdp({})", False, True),
    "dtype": ("torch.set_default_dtype({})", torch.float64, torch.float32),
    "TF32": ("cuda.matmul.fp32_precision = {!r}", "tf32", "none"),
}


@pytest.mark.parametrize("state", STATES)
def test_a_change_of_torchs_state(program, state):
    restarted = program("""
        cuda = torch.backends.cuda

        def model(x):
            bits = torch.finfo(torch.get_default_dtype()).bits
            return x + int(cuda.flash_sdp_enabled()) + bits + len(cuda.matmul.fp32_precision)
    """)
    setting, changed, usual = STATES[state]
    try:
        first = restarted.start()
        assert restarted.start(setting.format(changed)).counts[1] == 0
    finally:
        exec(setting.format(usual), vars(restarted.module))
    assert restarted.start().counts == (0, sum(first.counts))


def test_inputs_that_come_to_share_memory(program):
    restarted = program("""
        BOTH = torch.zeros(32, device=DEVICE)
        A, B = BOTH[:16].clone(), BOTH[8:24].clone()

        def write(x, a, b):
            a.zero_()
            b.zero_()
            scale[(1,)](x, a, 16, 2.0, BLOCK=16)
            return b + 1

        def model(x):
            return write(x, A, B)
    """)
    check_edit(restarted, "A, B = BOTH[:16], BOTH[8:24]")


FOLDED = {  # what some release computes for real, and an edit that changes the result
    "key": ("SIZE = 1", "min([1, 5], key=lambda size: abs(size - SIZE))", "SIZE = 4"),
    "substitution": (
        "WORD = 'b'\nword = lambda m: WORD",
        "len(re.sub('a', word, 'a'))",
        "WORD *= 2",
    ),
    "match": ("FOUND = re.match('7*', '7')", "len(FOUND.group(0))", "FOUND = re.match('7*', '77')"),
    "text of a subclass": (
        "LOOSE = False\nNAME = type('Name', (str,), {'__eq__': lambda *_: LOOSE})('a')",
        "(NAME == 'b')",
        "LOOSE = True",
    ),
    "module on the disk": (
        "import importlib.util",
        "(importlib.util.find_spec('restarts_too') is None)",
        "patch(sys, 'path', [*sys.path, FOLDER])",
    ),
}


@pytest.mark.parametrize("case", FOLDED)
def test_a_change_behind_a_call_that_dynamo_folds(program, case, tmp_path):
    setup, expression, edit = FOLDED[case]
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "restarts_too.py").touch()
    folder = f"FOLDER = {str(tmp_path / 'elsewhere')!r}"
    restarted = program(f"{folder}\n{setup}\nmodel = lambda x: x + {expression}")
    first, edited = restarted.start(), restarted.start(edit)
    assert not torch.equal(first.results[0][0][0], edited.results[0][0][0])


@pytest.mark.skipif(TORCH > (2, 11), reason="later releases cannot trace it")
def test_an_object_that_poses_as_another(program):
    restarted = program("""
        KIND = int
        PROXY = type("Proxy", (), {"__class__": property(lambda self: KIND)})()
        model = lambda x: x + isinstance(PROXY, float)
    """)
    for edit in ("", "KIND = float"):
        reasons = restarted.start(edit).reasons("not_stored")
        assert reasons == ["an object of type Proxy may pose as another"]


@pytest.mark.parametrize("traces", ["reuse", "verify"])
def test_a_trace_that_does_not_fit_makes_no_call_of_its_own(program, traces):
    restarted = program("""
        GAIN, CALLS = 2, []
        reference = lambda x: x * GAIN + 1

        @torch.compiler.assume_constant_result
        def slot():
            CALLS.append(None)
            return len(CALLS)

        model = lambda x: slot() + x * GAIN
    """)
    for edit in ("", "GAIN = 3", "GAIN = 4", ""):
        restarted.start(edit, traces=traces)
        assert len(restarted.module.CALLS) == 1


def test_a_builtin_that_only_an_earlier_attempt_at_the_frame_read(program):
    restarted = program("""
        def model(x):
            y = x + len([1])
            print(end="")
            return y + 1
    """)
    first = restarted.start()
    assert restarted.start().counts == (0, first.total("compiles"))
