"""Triton's own autotuner behaves as it did: its hooks, subclasses, errors and warm launches."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from cases import blocks, launch_tuned, ramp, scale
from processes import ROOT, python
from support import autotuned, copy_of_scale, run_eagerly, tuned_and_winner
from triton import knobs
from triton.runtime import autotuner
from triton.runtime.autotuner import Autotuner

import inductor_dedup
from inductor_dedup import FallbackWarning, testing


@pytest.fixture(params=[0, 2], ids=["here", "in workers"])
def with_and_without(request, tmp_path, monkeypatch):
    """Gives what a program returns under stock and under the plug-in, each from empty caches."""

    def both(program):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "stock"))
        stock = program()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "ours"))
        inductor_dedup.install(strict=True, workers=request.param)
        return stock, program()

    return both


def test_hooks_and_listeners_hear_what_they_would(with_and_without, device, monkeypatch):
    def program():
        heard, inner = [], knobs.compilation.listener

        def listener(*, src, cache_hit, times, **more):
            heard.append(("listener", src.constants[4,], cache_hit, times.total_lowering > 0))

        def hook(name):
            return lambda **call: heard.append((name, call["repr"], call["is_manual_warmup"]))

        with knobs.compilation.scope(), knobs.runtime.scope():
            knobs.compilation.listener = listener
            knobs.runtime.jit_cache_hook = hook("before")
            knobs.runtime.jit_post_compile_hook = hook("after")
            kernel = autotuned(function=copy_of_scale())
            run_eagerly(kernel, ramp(100, device))
            assert knobs.compilation.listener is listener
        assert knobs.compilation.listener is inner
        return sorted(heard), kernel.best_config, kernel.configs_timings

    stock, ours = with_and_without(program)
    assert ours == stock and len(stock[0]) == 9


def test_pruning_heuristics_and_config_hooks(with_and_without, device):
    @triton.jit
    def shifted(x, out, n, gain, BLOCK: tl.constexpr, HALF: tl.constexpr):
        tl.static_assert(2 * HALF == BLOCK)
        scale(x, out, n, gain, BLOCK)

    def program():
        hooked = set()
        configs = [
            triton.Config({"BLOCK": b}, pre_hook=lambda args: hooked.add(args["BLOCK"]))
            for b in (8, 16, 32, 64)
        ]
        prune = {"early_config_prune": lambda configs, *args, **kwargs: configs[1:]}
        inner = triton.heuristics({"HALF": lambda a: a["BLOCK"] // 2})(triton.jit(shifted.fn))
        kernel = triton.autotune(configs, ["n"], prune_configs_by=prune)(inner)
        seen = run_eagerly(kernel, ramp(100, device))
        return seen.built("shifted"), tuned_and_winner(seen), hooked

    assert with_and_without(program) == ((3, (3, 32), {16, 32, 64}),) * 2


def test_a_config_that_fails_an_assertion_is_dropped(with_and_without, device):
    @triton.jit
    def picky(x, out, n, gain, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 32)
        scale(x, out, n, gain, BLOCK)

    def program():
        kernel = autotuned(function=triton.jit(picky.fn))
        seen = run_eagerly(kernel, ramp(100, device))
        return tuned_and_winner(seen), [times[0] for times in kernel.configs_timings.values()]

    assert with_and_without(program) == (((2, 16), [2.0, float("inf"), 2.0]),) * 2


@pytest.mark.parametrize(
    ("sizes", "options"), [((16, 24, 32), {}), ((16, 32), {"BLOCK": 8}), ((16, 32), {"speed": 1})]
)
def test_a_users_error_is_stocks(sizes, options, with_and_without, device):
    def program():
        with pytest.raises(Exception) as caught:
            run_eagerly(autotuned(*sizes, function=copy_of_scale()), ramp(100, device), **options)
        return caught.type, str(caught.value), type(caught.value.__context__)

    stock, ours = with_and_without(program)
    assert (ours, inductor_dedup.report().fallbacks) == (stock, {})


@pytest.mark.parametrize("hook", ["jit_cache_hook", "jit_post_compile_hook"])
@pytest.mark.parametrize("caught_by", ["the caller", "do_bench"])
def test_an_error_that_a_hook_raises_once_is_not_lost(hook, caught_by, with_and_without, device):
    def program():
        errors = [RuntimeError("compiled while serving")]
        heard = []

        def forbid(**call):
            if errors:
                raise errors.pop()

        def hearing(step):
            try:
                step()
            except RuntimeError as error:
                heard.append(str(error))

        def do_bench(fn, quantiles):
            return hearing(fn) or [1.0] * 3

        declared = {"do_bench": do_bench} if caught_by == "do_bench" else {}
        kernel = autotuned(function=copy_of_scale(), **declared)
        with knobs.runtime.scope():
            setattr(knobs.runtime, hook, forbid)
            hearing(lambda: run_eagerly(kernel, ramp(100, device)))
        return heard, len(kernel.cache)

    tuned = int(caught_by == "do_bench")
    assert with_and_without(program) == ((["compiled while serving"], tuned),) * 2


def test_a_hooks_error_is_not_taken_for_a_winner_that_does_not_fit(root, device):
    def forbid(**call):
        knobs.runtime.jit_post_compile_hook = None
        raise RuntimeError("compiled while serving")

    run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    with knobs.runtime.scope(), pytest.raises(RuntimeError, match="while serving"):
        knobs.runtime.jit_post_compile_hook = forbid
        run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))
    assert inductor_dedup.report().fallbacks == {}


def test_an_asynchronous_warm_up_waits_for_no_build(device, installed):
    kernel = copy_of_scale()
    x = ramp(8, device)
    all_queued = threading.Event()
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        gate = pool.submit(all_queued.wait, 10)
        for block in (8, 16):
            kernel.warmup(x, x, 8, 2.0, BLOCK=block, grid=(1,))
        all_queued.set()
    assert gate.result() is True


@pytest.mark.parametrize("name", ["pruned_configs", "benchmark"])
def test_a_triton_that_has_renamed_its_loop_is_noticed_at_once(name, tmp_path, monkeypatch):
    renamed = tmp_path / "autotuner.py"
    renamed.write_text(Path(autotuner.__file__).read_text().replace(name, "renamed"))
    loader = SourceFileLoader(autotuner.__name__, str(renamed))
    monkeypatch.setattr(autotuner, "__loader__", loader)
    with pytest.warns(FallbackWarning, match="eager fell back.*no closure named benchmark"):
        inductor_dedup.install()


def test_an_authors_benchmark_is_used_as_given(with_and_without, device):
    def program():
        calls = []

        def do_bench(fn, quantiles):
            calls.append(fn() or quantiles)
            return [3.0, 1.0, 1.0][len(calls) - 1]

        kernel = autotuned(function=copy_of_scale(), do_bench=do_bench)
        launch_tuned(kernel, ramp(100, device), 2.0)
        return len(calls), kernel.best_config.kwargs

    assert with_and_without(program) == ((3, {"BLOCK": 32}),) * 2


def test_a_subclass_that_chooses_for_itself_wins(device, installed):
    class Choosy(Autotuner):
        def run(self, *args, **kwargs):
            self.cache[100, "torch.float32", "torch.float32"] = self.configs[2]
            return super().run(*args, **kwargs)

    run_eagerly(autotuned(), ramp(100, device))
    kernel = Choosy(scale, scale.arg_names, blocks(16, 32, 64), ["n"], None, None)
    assert tuned_and_winner(run_eagerly(kernel, ramp(100, device))) == (0, 64)


@pytest.mark.parametrize("method", ["prune_configs", "_bench"])
def test_a_config_that_a_subclass_keeps_from_running_never_runs(method, device, installed):
    class Careful(Autotuner):
        def prune_configs(self, kwargs):
            return [c for c in super().prune_configs(kwargs) if method == "_bench" or c != barred]

        def _bench(self, *args, config, **meta):
            return [9.0] * 3 if config == barred else super()._bench(*args, config=config, **meta)

    if method != "_bench":
        del Careful._bench
    (barred,) = blocks(32)
    kernel = Careful(scale, scale.arg_names, blocks(16, 32, 64), ["n"], None, None)
    seen = run_eagerly(kernel, ramp(100, device))
    assert sorted(launch.config["BLOCK"] for launch in seen.benchmarks) == [16, 64]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_library_may_patch_run(when, device, monkeypatch):
    def patch():
        stock = Autotuner.run
        wrapper = functools.wraps(stock)(lambda *a, **k: calls.append(1) or stock(*a, **k))
        monkeypatch.setattr(Autotuner, "run", wrapper)

    calls, steps = [], [patch, lambda: inductor_dedup.install(strict=True)]
    for step in steps if when == "before" else steps[::-1]:
        step()
    seen = [run_eagerly(autotuned(), ramp(100, device)) for _ in range(2)]
    assert (list(map(tuned_and_winner, seen)), len(calls)) == ([(3, 32), (0, 32)], 2)


def test_a_warm_launch_runs_none_of_our_code(device):
    inductor_dedup.install(strict=True)
    kernel, x, files = autotuned(), ramp(100, device), set()
    launch_tuned(kernel, x, 2.0)
    with testing.record(execute=False, launches=False):  # the stand-in's interpreter is patched
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        try:
            launch_tuned(kernel, x, 2.0)
        finally:
            sys.setprofile(None)
    ours = {file for file in files if file.startswith(str(ROOT / "inductor_dedup"))}
    assert any("autotuner" in file for file in files)
    assert {file for file in ours if "/testing/" not in file} == set()


def test_a_launch_that_torch_compile_leaves_alone_adds_no_graph(device, installed):
    def model(kernel, x):
        return torch.compiler.disable(launch_tuned, recursive=False)(kernel, x + 1, 2.0) + 1

    def graphs():
        torch._dynamo.utils.counters.clear()
        torch.compiler.reset()
        with testing.record(launches=False) as seen:
            got = torch.compile(model, backend="eager")(autotuned(), x := ramp(100, device))
        torch.testing.assert_close(got, 2 * x + 3)
        return dict(torch._dynamo.utils.counters["frames"]), len(seen.benchmarks)

    (frames, first), (_, second) = graphs(), graphs()
    inductor_dedup.uninstall()
    assert ((frames, 3), first, second) == (graphs(), 3, 0)


def test_the_interpreter_is_left_alone(tmp_path):
    code = """
        import torch, triton, triton.language as tl, inductor_dedup
        inductor_dedup.install(strict=True, workers=2, records="pin-all")

        configs = [triton.Config({"BLOCK": block}) for block in (2, 4)]

        @triton.autotune(configs, [], do_bench=lambda fn, quantiles: [1.0] * 3)
        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), 1.0)

        fill[(1,)](out := torch.zeros(4))
        print(out.sum().item(), inductor_dedup.report().kernels)
    """
    assert python(code, env={"TRITON_INTERPRET": "1"}, folder=tmp_path).stdout == "2.0 ()\n"
