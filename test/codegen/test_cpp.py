"""The C++ that `cpp_wrapper` and AOTInductor generate. Running it needs a GPU: see the artifacts.

The reference is stock's C++ for the same model written with one kernel object.
"""

import re
from pathlib import Path

import pytest
import torch
import triton
from cases import STATIC, blocks, launch_tuned, module, ramp
from support import TORCH, prefer, restart, run_tuned, start_cold
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.graph import GraphLowering

import inductor_dedup
from inductor_dedup import testing

SOURCE = """
    @triton.jit
    def scale(x, out, n, gain, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n) * gain, mask=at < n)
"""
FIRST, COPY = (triton.autotune(blocks(16, 32, 64), ["n"])(module(SOURCE).scale) for _ in range(2))
CUBIN = re.compile(r'"([^"]+\.cubin)"')
INT_ARRAY = re.compile(r" *static constexpr int64_t (int_array_\d+)\[\] = (.*);\n")


class Model(torch.nn.Module):
    def __init__(self, copied, gain=3.0):
        super().__init__()
        self.copied, self.gain = copied, gain

    def forward(self, x):
        return launch_tuned(COPY if self.copied else FIRST, launch_tuned(FIRST, x, 3.0), self.gain)


class Generated(BaseException):
    """Ends a compile before the C++ compiler, which needs the CUDA toolkit."""


@pytest.fixture
def generate(device, tmp_path, monkeypatch):
    def stop(graph, stock=GraphLowering.codegen_with_cpp_wrapper):
        raise Generated("\n".join(part.value for part in stock(graph)))

    def generate(way, model, block=32):
        x = ramp(100, device)
        with testing.record(timing=prefer(block)) as seen, pytest.raises(Generated) as caught:
            if way == "cpp_wrapper":
                torch.compile(model, options={"cpp_wrapper": True}, **STATIC)(x)
            else:
                exported = torch.export.export(model, (x,), strict=True)
                torch._inductor.aoti_compile_and_package(exported, package_path=f"{tmp_path}/m.pt2")
        return caught.value.args[0], seen

    monkeypatch.setattr(GraphLowering, "codegen_with_cpp_wrapper", stop)
    return generate


def with_arrays_in_place(code):
    """Torch reuses an array of sizes or declares it again, by the chance of an object's address."""
    arrays = dict(INT_ARRAY.findall(code))
    return re.sub(r"int_array_\d+", lambda name: arrays[name[0]], INT_ARRAY.sub("", code))


def comparable(code):
    """Without our tuning key, and without the paths of cubins, which must all be there."""
    assert all(Path(path).read_bytes().startswith(b"\x7fELF") for path in CUBIN.findall(code))
    code = re.sub(r", 'dedup_effects': .*'dedup_tuning': '[^']+'", "", CUBIN.sub("CUBIN", code))
    lines = with_arrays_in_place(code).splitlines()
    return [line for line in lines if not line.strip().startswith(("//", "#"))]


@pytest.mark.parametrize("way", ["cpp_wrapper", "aoti"])
def test_reused_kernels_give_the_cpp_that_stock_gives(way, generate, device):
    stock = comparable(generate(way, Model(copied=False))[0])
    start_cold()
    inductor_dedup.install(strict=True, disable="scalars")  # some releases pass a double
    run_tuned(FIRST, ramp(100, device), renumbered=True)
    code, seen = generate(way, Model(copied=True), block=64)
    assert (seen.built("scale"), seen.benchmarks) == (0, [])
    assert comparable(code) == stock


@pytest.mark.parametrize("way", ["cpp_wrapper", "aoti"])
@pytest.mark.parametrize(("disable", "names"), [((), "00"), ("define", "01")])
def test_sites_that_share_a_definition_keep_their_own_floats(way, disable, names, generate):
    inductor_dedup.install(strict=True, disable=disable)
    code, _ = generate(way, Model(copied=False, gain=0.25))
    calls = re.findall(r"call_scale_(\d)\(\w+, \w+, 100L?, ([\d.]+)", code)
    assert calls == list(zip(names, ["3.0", "0.25"], strict=True))


@pytest.mark.skipif(TORCH < (2, 13), reason="C++ wrappers tune at compile time")
def test_a_cpp_wrapper_that_tunes_at_first_launch_finds_the_winner(generate, device, installed):
    from torch._inductor.runtime import triton_lazy_compile as lazy

    x, pending = ramp(100, device), {}
    run_tuned(FIRST, x, renumbered=True)
    code, _ = generate("cpp_wrapper", Model(copied=True))
    restart()
    source = code.partition('scale_0_source = R"TRITON(')[2].partition(')TRITON"')[0]
    with testing.record(timing=prefer(64)) as seen:  # as the C++ does
        lazy.start_kernel_compile(pending, "scale_0", source)
        lazy.run_triton_kernel_with_autotune(pending, "scale_0", 0, [x, y := x * 0, 100, 3.0])
    torch.testing.assert_close(y, 3 * x)
    assert (seen.benchmarks, seen.launches[0].config["BLOCK"]) == ([], 32)


@pytest.mark.parametrize(("cpp_wrapper", "distinct"), [(False, 1), (True, 6)])
def test_cached_cpp_does_not_bring_its_winners_into_another_mode(cpp_wrapper, distinct, device):
    graphs, keys = [], set()
    torch.compile(Model(copied=False), backend=lambda gm, _: graphs.append(gm) or gm)(
        ramp(100, device)
    )
    for records in ("use", "pin", "refresh", "skip") * 2:
        inductor_dedup.install(strict=True, records=records)
        with torch._inductor.config.patch(cpp_wrapper=cpp_wrapper):
            keys.add(FxGraphHashDetails(graphs[0], [], {}, []).inductor_dedup)
    assert len(keys) == distinct
