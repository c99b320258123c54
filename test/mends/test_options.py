"""A compiler option that eager Triton honours reaches the compiled kernel's binary."""

import json

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, launch, launch_tuned, module, ramp, scale
from support import TORCH, restart

import inductor_dedup
from inductor_dedup import testing


def built_with(cache, *names):
    """These options of each binary of `scale` in Triton's cache."""
    binaries = (json.loads(path.read_text()) for path in cache.rglob("scale.json"))
    return sorted((tuple(binary[name] for name in names) for binary in binaries), key=repr)


def run(fn, device, gain=2.0, timing=None, **compile_kwargs):
    x = ramp(50, device)
    with testing.record(timing=timing) as seen:
        torch.testing.assert_close(torch.compile(fn, **{**STATIC, **compile_kwargs})(x), gain * x)
    return seen


def tuned(*configs):
    return triton.autotune(list(configs), key=[])(scale)


def test_options_at_the_launch_keep_sites_apart(installed, device, no_cubins):
    def fn(x):
        x = launch(scale, x, 2.0, maxnreg=40)
        x = launch(scale, x, 2.0, maxnreg=40, num_warps=4)
        x = launch(scale, x, 2.0, enable_fp_fusion=False, default_dot_input_precision="ieee")
        return launch(scale, x, 2.0, maxnreg=48)

    run(fn, device, 16.0)
    expected = [(40, "tf32"), (48, "tf32"), (None, "ieee")]
    assert built_with(no_cubins, "maxnreg", "default_dot_input_precision") == expected


def test_configs_that_differ_only_in_an_option_are_all_tuned(installed, device, no_cubins):
    kernel = tuned(
        triton.Config({"BLOCK": 32}),
        triton.Config({"BLOCK": 32}, maxnreg=40),
        triton.Config({"BLOCK": 32}, num_ctas=2),
        triton.Config({"BLOCK": 32, "sanitize_overflow": True}),
    )
    seen = run(lambda x: launch_tuned(kernel, x, 2.0), device)
    assert len(seen.benchmarks) == 4
    expected = [(40, 1, False), (None, 1, False), (None, 1, True), (None, 2, False)]
    assert built_with(no_cubins, "maxnreg", "num_ctas", "sanitize_overflow") == expected


def test_a_winner_keeps_its_option_in_a_later_graph(installed, device):
    kernel = tuned(triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 32}, num_ctas=2))

    def timing(_, config):
        return 1.0 if "option:num_ctas" in config else 2.0

    run(lambda x: launch_tuned(kernel, x, 2.0), device, timing=timing)
    restart()
    seen = run(lambda x: launch_tuned(kernel, x * 2, 2.0), device, 4.0)
    assert (len(seen.benchmarks), seen.launches[-1].config["option:num_ctas"]) == (0, 2)


def test_workers_need_no_plug_in(installed, device, workers, no_cubins):
    kernel = tuned(*(triton.Config({"BLOCK": 32}, num_ctas=n) for n in (1, 2)))
    seen = run(lambda x: launch_tuned(kernel, x, 2.0, maxnreg=40), device)
    assert [cubin.in_worker for cubin in seen.cubins if cubin.kernel == "scale"] == [True, True]
    assert built_with(no_cubins, "maxnreg", "num_ctas") == [(40, 1), (40, 2)]


@pytest.mark.parametrize("way", ["launch", "config", "op"])
def test_an_edited_option_misses_the_caches(installed, device, no_cubins, way):
    source = """
        import torch
        from cases import launch, launch_tuned, scale

        capped = triton.autotune([triton.Config(dict(BLOCK=32), maxnreg={limit})], [])(scale)
        config = lambda x: launch_tuned(capped, x, 2.0)

        @torch.library.triton_op("options::capped", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return launch(torch.library.wrap_triton(scale), x, 2.0, maxnreg={limit})

        ways = dict(launch=lambda x: launch(scale, x, 2.0, maxnreg={limit}), config=config, op=op)
    """
    for limit in (40, 48):
        restart()
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        fn = module(source.format(limit=limit)).ways[way]
        run(lambda x, fn=fn: fn(x), device)
    assert built_with(no_cubins, "maxnreg") == [(40,), (48,)]


def test_a_symbolic_option_is_specialised(installed, device, no_cubins):
    compiled = torch.compile(
        lambda x, limit: launch(scale, x, 2.0, maxnreg=limit), dynamic=True, fullgraph=True
    )
    x = ramp(50, device)
    for limit in (40, 48):
        torch.testing.assert_close(compiled(x, limit), 2 * x)
    assert built_with(no_cubins, "maxnreg") == [(40,), (48,)]


def test_shared_layers_keep_their_options(device, no_cubins):
    inductor_dedup.install(strict=True, layers="all")

    def fn(x):
        for limit in (40, 40, 40, 48, 48, 48):
            x = launch(scale, x * 0.5, 2.0, maxnreg=limit).clamp(-100, 100)
        return x

    run(fn, device, 1.0)
    assert built_with(no_cubins, "maxnreg") == [(40,), (48,)]


@pytest.mark.skipif(TORCH >= (2, 14), reason="a later torch compiles it")
def test_a_keyword_that_is_a_parameter_too_is_left_to_eager(installed, device, no_cubins):
    @triton.jit
    def scale(x, out, n, maxnreg: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n) * maxnreg, mask=at < n)

    with pytest.warns(inductor_dedup.MiscompileWarning, match="`maxnreg` is both"):
        run(lambda x: launch(scale, x, maxnreg=40), device, 40.0, fullgraph=False)
    assert built_with(no_cubins, "maxnreg") == [(40,)]


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_the_rounding_is_eagers(installed, device, fused):
    @triton.jit
    def residual(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, mask=at < n)
        tl.store(out + at, value * value - 1.0, mask=at < n)

    def fn(x):
        return launch(residual, x, enable_fp_fusion=fused)

    x = 1 + torch.rand(4096, device=device) / 1024
    got = torch.compile(fn, **STATIC)(x)
    assert torch.equal(got, fn(x))
    assert torch.equal(got, x * x - 1) != fused
