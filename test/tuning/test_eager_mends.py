"""Faults of Triton's own autotuner and cache, which eager launches no longer meet."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from cases import STATIC, blocks, ramp
from support import (
    FLAG,
    autotuned,
    copy_of_scale,
    restart,
    run_eagerly,
    tuned_and_winner,
)
from triton.runtime.cache import RemoteCacheBackend, RemoteCacheManager

import inductor_dedup
from inductor_dedup import FallbackWarning, testing


@triton.jit
def bump(x, n, spare=None, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


def bumped(kernel, x, **more):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x), **more)
    return x.unique().tolist()


class Intruder:
    """At the first call of `pause`, runs another launch from start to end in another thread."""

    def __init__(self, launch):
        self._launch = launch
        self._thread = threading.current_thread()
        self.result = None

    def pause(self, *args, **kwargs):
        if threading.current_thread() is self._thread and self.result is None:
            with ThreadPoolExecutor(1) as other:
                self.result = other.submit(self._launch).result(timeout=60)


@pytest.mark.parametrize("tuned_by", ["us", "stock"])
@pytest.mark.parametrize("moment", ["pruning", "timing", "launching"])
@pytest.mark.parametrize(("declared", "start"), [("restore_value", 1), ("reset_to_zero", 0)])
def test_another_thread_launches_the_kernel_during_its_tuning(
    declared, start, moment, tuned_by, device, installed
):
    def prune(configs, arguments, **kwargs):
        if moment == "pruning":
            intruder.pause()
        return configs

    def do_bench(fn, quantiles):
        if moment == "timing":
            intruder.pause()
        return fn() or [1.0] * 3

    def gain(arguments):  # between an autotuner's two hooks
        if moment == "launching" and not arguments["warmup"]:
            intruder.pause()

    configs = blocks(16, 32, 64)
    if tuned_by == "stock":  # as these two differ only in a hook
        configs.append(triton.Config({"BLOCK": 16}, pre_hook=len))
    pruning = {"early_config_prune": prune, "perf_model": lambda n, **_: n, "top_k": 3}
    if tuned_by == "stock":
        pruning["top_k"] = 4
    inner = triton.heuristics({"spare": gain})(bump)
    options = {"prune_configs_by": pruning, "do_bench": do_bench, declared: ["x"]}
    kernel = triton.autotune(configs, ["n"], **options)(inner)
    intruder = Intruder(lambda: bumped(kernel, torch.full((50,), 20.0, device=device)))
    mine = bumped(kernel, torch.full((40,), 10.0, device=device))
    assert (mine, intruder.result) == ([10 * start + 1], [20 * start + 1])


@pytest.mark.parametrize("declared", ["reset_to_zero", "restore_value"])
@pytest.mark.parametrize("passed", [{"spare": None}, {}], ids=["passed", "by default"])
def test_an_optional_tensor_may_be_missing(declared, passed, device, installed, no_cubins):
    for _ in ("cold", "warm"):
        kernel = autotuned(function=bump, cache_results=True, **{declared: ["x", "spare"]})
        assert bumped(kernel, torch.zeros(40, device=device), **passed) == [1]


def test_an_authors_pre_hook_does_not_stop_a_restore(device, installed):
    kernel = autotuned(function=bump, restore_value=["x"], pre_hook=lambda *_, **__: None)
    assert bumped(kernel, torch.full((40,), 5.0, device=device)) == [6]


def test_an_authors_reset_runs_on_a_warm_start_too(device, installed, no_cubins):
    def reset(arguments, reset_only=False):
        arguments["x"].fill_(7)

    for _ in ("cold", "warm"):
        kernel = autotuned(function=bump, pre_hook=reset, cache_results=True)
        assert bumped(kernel, torch.zeros(40, device=device)) == [8]


def test_the_one_config_that_pruning_leaves_is_not_timed(device, installed):
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[1:2]}
    kernel = autotuned(function=bump, prune_configs_by=pruning)
    with testing.record() as seen:
        assert bumped(kernel, torch.zeros(40, device=device)) == [1]
    assert tuned_and_winner(seen) == (0, 32)


@pytest.mark.parametrize(("top_k", "timed"), [(0.1, []), (0.5, [32, 64]), (3, [16, 32, 64])])
def test_top_k_is_a_share_of_what_is_left_and_never_nothing(top_k, timed, device, installed):
    pruning = {
        "early_config_prune": lambda configs, *_, **__: configs[2:],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": top_k,
    }
    kernel = autotuned(2, 4, 8, 16, 32, 64, prune_configs_by=pruning)
    seen = run_eagerly(kernel, ramp(100, device), block=64)
    assert sorted(launch.config["BLOCK"] for launch in seen.benchmarks) == timed
    assert seen.launches[-1].config["BLOCK"] == 64


def test_pruning_everything_is_named_as_the_cause(device, installed):
    kernel = autotuned(prune_configs_by={"early_config_prune": lambda *_, **__: []})
    with pytest.raises(Exception, match="early_config_prune"):
        run_eagerly(kernel, ramp(100, device))


def test_a_key_that_names_no_argument_is_pointed_out(device, installed):
    try:
        kernel = autotuned(key=["size"])
    except ValueError as error:  # from Triton 3.9
        told = str(error)
    else:
        run_eagerly(kernel, ramp(100, device))
        told = " ".join(inductor_dedup.report().advice.values())
    assert "key" in told and "size" in told


@triton.jit
def negate_tile(x, out, TILE: tl.constexpr):
    at = tl.arange(0, TILE[0])[:, None] * TILE[1] + tl.arange(0, TILE[1])[None, :]
    tl.store(out + at, -tl.load(x + at))


@pytest.mark.parametrize("disable", [(), "tune"], ids=["with records", "without"])
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_stored_config_may_hold_a_tuple(way, disable, device, no_cubins):
    def start(best):
        restart()
        configs = [triton.Config({"TILE": tile}) for tile in ((4, 8), (8, 4))]
        kernel = triton.autotune(configs, [], cache_results=True)(negate_tile)

        def fn(x):
            kernel[(1,)](x, out := torch.empty_like(x))
            return out

        x = ramp(32, device)
        with testing.record(timing=lambda _, config: 1.0 + (config["TILE"] != best)) as seen:
            got = fn(x) if way == "eager" else torch.compile(fn, **STATIC)(x)
        torch.testing.assert_close(got, -x)
        return len(seen.benchmarks), seen.launches[-1].config["TILE"]

    inductor_dedup.install(strict=True, disable=disable)
    assert [start((8, 4)), start((4, 8))] == [(2, (8, 4)), (0, (8, 4))]


def test_a_key_that_json_cannot_hold_is_still_recorded(device, installed, no_cubins):
    def start():
        kernel = triton.autotune(blocks(16, 32), ["spare"], None, ["x"], cache_results=True)(typed)
        with testing.record() as seen:
            assert bumped(kernel, torch.zeros(40, device=device), spare=tl.float16) == [1]
        return len(seen.benchmarks)

    @triton.jit
    def typed(x, n, spare: tl.constexpr, BLOCK: tl.constexpr):
        bump(x, n, None, BLOCK)

    assert [start(), start()] == [2, 0]


def test_a_stored_winner_is_one_of_the_kernels_own_configs(device, no_cubins):
    def start(override):
        configs = [triton.Config({"BLOCK": b}, ir_override=override) for b in (16, 32)]
        kernel = triton.autotune(configs, ["n"], cache_results=True)(copy_of_scale())
        run_eagerly(kernel, ramp(100, device))
        return kernel.best_config is configs[1]

    inductor_dedup.install(strict=True, disable="tune")
    assert [start("old.none"), start("new.none"), start("new.none")] == [True] * 3


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


def start_with_cache(device):
    restart()
    kernel = autotuned(16, 32, function=copy_of_scale(), cache_results=True)
    return run_eagerly(kernel, ramp(100, device))


@pytest.mark.parametrize(
    ("name", "built"),
    [("__grp__scale.json", 1), ("scale.json", 1), ("scale.cubin", 1), ("scale.autotune.json", 0)],
)
def test_a_damaged_file_in_tritons_cache_is_made_again(name, built, device, no_cubins):
    inductor_dedup.install(strict=True)
    start_with_cache(device)
    files = {path: path.read_bytes() for path in no_cubins.glob(f"*/{name}")}
    for damage in DAMAGE.values():
        for path, content in files.items():
            path.write_bytes(damage(content))
        inductor_dedup.uninstall()
        inductor_dedup.install(strict=True)
        with pytest.warns(FallbackWarning, match=f"skipped .*/{name}: it is damaged"):
            seen = start_with_cache(device)
        assert (seen.built("scale"), *tuned_and_winner(seen)) == (built, 0, 32)
        assert start_with_cache(device).built("scale") == 0


def test_a_missing_cubin_is_built_again(device, installed, no_cubins):
    start_with_cache(device)
    for path in list(no_cubins.glob("*/scale.cubin")):
        path.unlink()
    assert start_with_cache(device).built("scale") == 1


@pytest.mark.filterwarnings("ignore:.*it is damaged")
@pytest.mark.parametrize("fault", ["evicted", "emptied", "no list"])
def test_a_remote_cache_that_has_lost_a_file(fault, device, installed, no_cubins):
    stored = {}

    class InMemory(RemoteCacheBackend):
        def __init__(self, key):
            self.files = stored.setdefault(key, {})

        def get(self, filenames):
            return {name: self.files[name] for name in filenames if name in self.files}

        def put(self, filename, data):
            self.files[filename] = data

    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = RemoteCacheManager
        triton.knobs.cache.remote_manager_class = InMemory
        start_with_cache(device)
        for files in (files for files in stored.values() if "scale.cubin" in files):
            if fault == "evicted":
                del files["scale.cubin"]
            else:
                files["scale.cubin" if fault == "emptied" else "__grp__scale.json"] = b""
        assert [start_with_cache(device).built("scale") for _ in range(2)] == [1, 0]


def test_with_the_flag_off_a_damaged_file_fails_as_in_stock(device, installed, no_cubins):
    start_with_cache(device)
    next(no_cubins.glob("*/scale.autotune.json")).write_text("")
    with torch._inductor.config.patch({FLAG: False}), pytest.raises(ValueError, match="Expecting"):
        start_with_cache(device)
