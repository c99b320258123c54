"""vLLM and SGLang. The tests that need one of them run under `python dev.py hosts`."""

import importlib.metadata
import importlib.util
import sys
import types

import pytest
import torch
from cases import CASES
from processes import program, python
from support import FLAG, run_case

import inductor_dedup
from inductor_dedup import FallbackWarning, SettingsError
from inductor_dedup.caches import keys

GROUPS = ["vllm.general_plugins", "sglang.srt.plugins", "sglang.multimodal_gen.plugins"]


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def load_as_a_host_does(group=GROUPS[0]):
    (entry,) = importlib.metadata.entry_points(group=group, name="inductor_dedup")
    entry.load()()


@pytest.mark.parametrize("group", GROUPS)
def test_the_entry_point_installs(group, device, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP_DISABLE", "analyse")
    load_as_a_host_does(group)
    load_as_a_host_does(group)
    assert run_case(CASES["factory_copies"](device)).definitions == [1]
    assert inductor_dedup.report().stages["analyse"] == "off"


def test_switched_off_it_touches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP", "0")
    monkeypatch.setenv("INDUCTOR_DEDUP_CACHE_DIR", str(tmp_path / "root"))
    monkeypatch.setenv("INDUCTOR_DEDUP_TUNING", "nonsense")
    load_as_a_host_does()
    assert not inductor_dedup.is_installed() and not (tmp_path / "root").exists()


def test_without_triton_it_touches_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    load_as_a_host_does()
    assert not inductor_dedup.is_installed()


@pytest.mark.parametrize(
    "build", [{"cuda": None, "hip": "7.0"}, {"cuda": None, "hip": None}], ids=["ROCm", "XPU"]
)
def test_on_another_kind_of_gpu_it_touches_nothing(build, monkeypatch):
    for name, value in build.items():
        monkeypatch.setattr(torch.version, name, value)
    load_as_a_host_does()
    assert not inductor_dedup.is_installed()


def test_with_a_placeholder_for_triton_it_touches_nothing(tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '3.6.0'")
    code = """
        import inductor_dedup.integrations
        inductor_dedup.integrations.register()
        print(inductor_dedup.is_installed())
    """
    done = python(code, folder=tmp_path, fresh=True)
    assert (done.stdout, "fell back" in done.stderr) == ("False\n", False)


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP", "of")
    with pytest.raises(SettingsError, match="INDUCTOR_DEDUP must be"):
        load_as_a_host_does()


def assert_follows_our_settings(key, monkeypatch):
    stock = key()
    load_as_a_host_does()
    seen = [stock, ours := key()]
    with torch._inductor.config.patch({FLAG: False}):
        assert key() == stock
    inductor_dedup.install(matching="loose", stall_seconds=5, disable="tune")  # in no artifact
    assert key() == ours
    for change in ({"tuning": "key"}, {"disable": "define"}):
        inductor_dedup.install(**change)
        seen.append(key())
    monkeypatch.setattr(keys, "_own_source", lambda: "the next release")
    seen.append(key())
    assert len(set(map(str, seen))) == 5
    inductor_dedup.uninstall()
    assert key() == stock


def imitate_vllm(monkeypatch, **functions):
    envs = types.ModuleType("vllm.envs")
    vars(envs).update(functions)
    monkeypatch.setitem(sys.modules, "vllm.envs", envs)
    return envs


@pytest.mark.parametrize(("name", "value"), [("compile_factors", {"A": 1}), ("compute_hash", "a1")])
def test_our_settings_reach_either_form_of_vllms_key(name, value, monkeypatch):
    envs = imitate_vllm(monkeypatch, **{name: lambda: value})
    assert_follows_our_settings(lambda: getattr(envs, name)(), monkeypatch)


def test_vllm_may_be_imported_after_install(installed, monkeypatch):
    envs = imitate_vllm(monkeypatch, compile_factors=dict)
    load_as_a_host_does()
    assert list(envs.compile_factors()) == ["inductor_dedup"]


def test_a_vllm_whose_keys_are_unknown_gets_stocks_code(device, monkeypatch):
    imitate_vllm(monkeypatch)
    with pytest.warns(FallbackWarning, match="compile_factors was not found"):
        load_as_a_host_does()
    assert run_case(CASES["factory_copies"](device)).definitions == [4]


@needs("vllm")
@pytest.mark.parametrize("which", ["compile", "aot"])
def test_our_settings_are_in_vllms_keys(which, device, monkeypatch):
    from vllm.compilation import caching
    from vllm.config import DeviceConfig, VllmConfig

    config = VllmConfig(device_config=DeviceConfig(device))
    key = {
        "compile": lambda: caching.compute_env_and_config_hashes(config)[:2],
        "aot": lambda: caching.aot_compile_hash_factors(config),
    }
    assert_follows_our_settings(key[which], monkeypatch)


@needs("vllm")
@pytest.mark.parametrize(("way", "stocks", "ours"), [("split", 5, 2), ("graph", 1, 1)])
def test_vllm_compiles_a_model_and_loads_it_again(way, stocks, ours, tmp_path):
    def serve(start, **variables):
        env = {
            "VLLM_CACHE_ROOT": str(tmp_path / "vllm"),
            "VLLM_NO_USAGE_STATS": "1",
            "TRITON_CACHE_DIR": str(tmp_path / start),
            "INDUCTOR_DEDUP_STRICT": "1",
        }
        counts = program("vllm_model", way, env={**env, **variables}, fresh=True)
        return [counts[n] for n in ("loaded", "analyses", "definitions", "cubins", "benchmarks")]

    assert serve("off", INDUCTOR_DEDUP="0") == [False, 20, stocks, 2, 2]
    assert serve("cold") == [False, 1, ours, 2, 2]  # stock's artifact is there, and is not used
    assert serve("warm") == [True, 0, ours, 0, 0]


@needs("vllm")
def test_vllms_one_graph_compiles_a_layer_once_and_loads_it_again(tmp_path):
    env = {
        "VLLM_CACHE_ROOT": str(tmp_path),
        "VLLM_NO_USAGE_STATS": "1",
        "INDUCTOR_DEDUP_STRICT": "1",
    }
    cold, warm = (program("vllm_model", "graph", "deep", env=env, fresh=True) for _ in range(2))
    assert (cold["loaded"], cold["layers"]) == (False, {"found": 5, "compiled": 1})
    assert (warm["loaded"], warm["layers"], warm["benchmarks"]) == (True, {}, 0)


@needs("sglang")
@pytest.mark.parametrize(("switch", "definitions"), [("", "[1]"), ("0", "[4]")])
@pytest.mark.parametrize("loader", ["srt.plugins", "multimodal_gen.runtime.platforms.plugins"])
def test_sglangs_loaders(loader, switch, definitions, tmp_path):
    code = f"""
        from sglang.{loader} import load_plugins
        load_plugins()
        import torch
        assert not torch.cuda.is_initialized()
        from inductor_dedup import testing
        device = testing.enable()
        from cases import CASES
        from support import run_case
        print(run_case(CASES["factory_copies"](device)).definitions)
    """
    env = {"INDUCTOR_DEDUP": switch, "SGLANG_CACHE_DIR": str(tmp_path / "sglang")}
    assert python(code, env=env, folder=tmp_path, fresh=True).stdout.splitlines()[-1] == definitions
