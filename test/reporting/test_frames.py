"""The report names what each frame cost, and each remedy that it gives works."""

import inspect

import pytest
import torch
from cases import STATIC, launch, launch_tuned, ramp, scale
from stacks import Layer, attend, check, kept_apart, pieces, stack
from support import autotuned, copy_of_scale, restart, start_cold
from torch.utils.checkpoint import checkpoint

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.reporting import jobs

pytestmark = pytest.mark.usefixtures("installed")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def frames():
    return {frame.name: frame for frame in inductor_dedup.report().frames}


def advice_on(topic):
    return " ".join(text for name, text in inductor_dedup.report().advice.items() if topic in name)


def doubled(x):
    return launch(scale, x, 2.0)


def with_a_break(x, mode):
    x = x.sin() if mode == "sin" else x.cos()
    count = (x > 0).sum().item()
    return doubled(x) if count else x


def test_a_frame_has_its_compiles_its_guard_its_break_and_its_cache(device):
    for start in ("cold", "warm"):
        restart()
        inductor_dedup.report(clear=True)
        for mode in ("sin", "cos"):
            torch.compile(with_a_break)(ramp(32, device), mode)
        first = frames()["with_a_break"]
        assert (first.compiles, first.graphs, first.breaks) == (2, 2, 2)
        assert first.cache == {"miss" if start == "cold" else "hit": 2}
    assert first.location == line_of(with_a_break, "def ")
    guard, line = first.recompiled_because.split(" at ")  # torch shortens the path
    assert guard == "mode == 'sin'" and line_of(with_a_break, "x.sin()").endswith(line)
    assert first.graph_break.startswith("Unsupported Tensor.item() call")
    assert first.graph_break.endswith(line_of(with_a_break, ".item()"))
    assert frames()["with_a_break, resumed"].breaks == 0
    text = str(inductor_dedup.report())
    assert "Dynamo met 2 frames: " in text and "compiled again: mode == 'sin'" in text


def test_a_bypass_has_its_reason(device):
    @torch.compiler.allow_in_graph
    def unknown(x):
        return x + 1

    torch.compile(lambda x: unknown(x) * 2)(ramp(32, device))
    frame = frames()["<lambda>"]
    assert frame.cache == {"bypass": 1}
    assert frame.bypassed_because.startswith("Unsupported call_function target")
    assert "cache bypassed: Unsupported call_function" in str(inductor_dedup.report())


def test_a_backward_graph_is_charged_to_its_frame(device):
    out = torch.compile(lambda x: x.sin().sum())(ramp(32, device).requires_grad_())
    before = frames()["<lambda>"]
    out.backward()
    after = frames()["<lambda>"]
    assert after.seconds > before.seconds and after.compiles == before.compiles == 1


def test_a_jobs_processes_are_summed(device, tmp_path, monkeypatch):
    torch.compile(doubled, backend="eager")(ramp(32, device))
    report = inductor_dedup.report()
    for name in ("a", "b"):
        monkeypatch.setenv(jobs.FOLDER_VARIABLE, str(tmp_path))
        monkeypatch.setattr(jobs, "_file_name", lambda pid, name=name: f"{name}.json")
        jobs.save(report)
    [frame] = jobs.merged(tmp_path, report)["frames"]
    assert (frame["name"], frame["compiles"]) == ("doubled", 2)


def test_the_remedy_for_a_compile_at_each_size(device):
    for dynamic, compiles in ((False, 4), (None, 2)):
        torch.compiler.reset()
        inductor_dedup.report(clear=True)
        for size in (32, 64, 96, 128):
            torch.compile(doubled, backend="eager", dynamic=dynamic)(ramp(size, device))
        assert frames()["doubled"].compiles == compiles
        assert ("Without dynamic=False" in advice_on("recompiles")) == (dynamic is False)


def test_the_remedy_for_the_recompile_limit(device):
    def by_name(x, name):
        return doubled(x + len(name))

    for limit in (2, 4):
        torch.compiler.reset()
        inductor_dedup.report(clear=True)
        with torch._dynamo.config.patch(recompile_limit=limit):
            for name in ("a", "bb", "ccc", "dddd"):
                torch.compile(by_name, backend="eager")(ramp(32, device), name)
        assert frames()["by_name"].graphs == limit
        text = str(inductor_dedup.report())
        assert ("is uncompiled: it hit Dynamo's recompile limit" in text) == (limit == 2)
        assert ("Raise torch._dynamo.config.recompile_limit" in text) == (limit == 2)


def tunings(device, kernel, *, dynamic=False, **settings):
    start_cold()
    inductor_dedup.install(**settings)
    inductor_dedup.report(clear=True)
    compiled = torch.compile(lambda x: launch_tuned(kernel, x, 2.0), dynamic=dynamic)
    with testing.record() as seen:
        for size in (64, 128, 192, 256):
            torch.testing.assert_close(compiled(ramp(size, device)), 2 * ramp(size, device))
    return len(seen.benchmarks), advice_on("retuning")


@pytest.mark.parametrize("key", [["n"], []])
def test_the_remedies_for_tuning_at_each_size(key, device):
    kernel = autotuned(16, 32, key=key)
    timed, advice = tunings(device, kernel)
    assert timed == 8 and "Mark that size dynamic" in advice
    assert tunings(device, kernel, dynamic=True) == (2, "")
    assert ("tuning='key'" in advice) == (not key)
    assert tunings(device, kernel, tuning="key")[0] == (8 if key else 2)


def test_the_remedy_for_layers_without_a_kernel(device):
    layers = stack(device, lambda _: Layer(first=attend))
    check(layers)
    assert pieces() == (0, 0) and "layers='all'" in advice_on("layers")
    inductor_dedup.install(layers="all")
    inductor_dedup.report(clear=True)
    torch.compiler.reset()
    check(layers)
    assert pieces() == (6, 1) and not advice_on("layers")


def test_a_model_that_does_not_repeat_gets_no_such_advice(device):
    check(stack(device, lambda _: Layer(first=attend), depth=1))
    assert not advice_on("layers")


def test_the_remedy_for_checkpointed_layers(device):
    layers = stack(device)

    def block(layer, x, total):
        x = layer(x)
        return x, total + x

    def fn(x):
        total = x.cos()
        for layer in layers:
            x, total = checkpoint(block, layer, x, total, use_reentrant=False)
        return total * x

    check(layers, fn=fn)
    assert pieces() == (0, 0) and "layers='all'" in advice_on("layers")
    assert [*kept_apart()] == [
        "the whole graph: Inductor could fuse across each edge of its layers"
    ]
    inductor_dedup.install(layers="all")
    torch.compiler.reset()
    check(layers, fn=fn)
    assert pieces() == (5, 1)  # the first is given no sum yet


def test_a_break_in_a_checkpoint_is_named(device):
    kernel = copy_of_scale()

    def layer(x):
        torch._dynamo.graph_break()
        return launch(kernel, x, 2.0)

    torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False))(ramp(32, device))
    [row] = inductor_dedup.report().kernels
    assert row.eager_because.startswith("it is inside a checkpoint")


@pytest.mark.parametrize("autograd_cache", [True, False])
def test_a_kernel_from_the_cache_shares_its_row(autograd_cache, device):
    with torch._functorch.config.patch(enable_autograd_cache=autograd_cache):
        for _ in range(2):
            restart()
            torch.compile(doubled, **STATIC)(ramp(32, device))
    report = inductor_dedup.report()
    assert report.graphs_from_cache == 1
    assert [(kernel.name, kernel.call_sites) for kernel in report.kernels] == [("scale", 1)]
