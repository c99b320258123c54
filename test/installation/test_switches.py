"""install, uninstall, the config flag and the settings."""

import sys
import threading

import pytest
import torch
from cases import CASES
from processes import python
from support import FLAG, run_case, start_cold
from torch._inductor import config

import inductor_dedup
from inductor_dedup import SettingsError


def definitions(device, **compile_kwargs):
    start_cold()
    return run_case(CASES["factory_copies"](device), **compile_kwargs).definitions


def torch_functions():
    """Every function in torch's compiler modules and in their classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("torch._inductor", "torch._dynamo", "torch._higher", "torch._functorch")
        ):
            for key, value in list(vars(module).items()):
                owned = isinstance(value, type) and value.__module__ == name
                members = vars(value) if owned or key == "log" else {"": value}
                for attribute, member in members.items():
                    if callable(member):
                        found[name, key, attribute] = id(member)
    return found


def test_uninstall_restores_everything(device):
    inductor_dedup.install(strict=True)  # imports what it patches
    inductor_dedup.uninstall()
    before, settings = torch_functions(), config.get_config_copy()
    caches, config_hash = list(torch._inductor.utils._registered_caches), config.get_hash()
    inductor_dedup.install(strict=True)
    assert inductor_dedup.is_installed()
    assert torch_functions() != before
    assert config.get_hash() != config_hash
    inductor_dedup.uninstall()
    inductor_dedup.uninstall()
    assert not inductor_dedup.is_installed()
    assert torch_functions() == before
    assert (config.get_config_copy(), config.get_hash()) == (settings, config_hash)
    assert torch._inductor.utils._registered_caches == caches
    assert not hasattr(config, FLAG)
    assert definitions(device) == [4]


def test_install_is_idempotent_and_thread_safe(device):
    barrier = threading.Barrier(8)

    def install():
        barrier.wait()
        inductor_dedup.install(strict=True)

    threads = [threading.Thread(target=install) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert definitions(device) == [1]
    assert inductor_dedup.report().kernels[0].call_sites == 4
    inductor_dedup.uninstall()
    assert definitions(device) == [4]


def test_compiled_code_outlives_uninstall(device, installed):
    case = CASES["layer_scalar_outside_key"](device)
    run_case(case)
    inductor_dedup.uninstall()
    assert run_case(case).modules == []


def test_flag_by_assignment(device, installed):
    assert config.dedup_user_triton_kernels is True
    config.dedup_user_triton_kernels = False
    assert definitions(device) == [4]
    assert set(inductor_dedup.report().stages.values()) == {"off"}
    config.dedup_user_triton_kernels = True
    assert definitions(device) == [1]


def test_flag_by_patch(device, installed):
    with config.patch({FLAG: False}):
        assert definitions(device) == [4]
    assert definitions(device) == [1]


def test_flag_by_options(device, installed):
    assert definitions(device, options={FLAG: False}) == [4]
    with pytest.raises(RuntimeError, match=FLAG):
        torch.compile(abs, options={FLAG: "no"})


def test_options_reach_the_backward_graph_when_the_variable_starts_it_off(device, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP", "0")
    inductor_dedup.install(strict=True)
    assert definitions(device) == [4]
    assert inductor_dedup.report().kernels == ()
    run_case(CASES["forward_and_backward"](device), mode=None, options={FLAG: True})
    assert inductor_dedup.report().graphs_compiled == 2


@pytest.mark.parametrize(
    ("word", "value"), [("0", False), (" Off ", False), ("FALSE", False), ("yes", True), ("", True)]
)
def test_spellings(word, value, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP", word)
    inductor_dedup.install(strict=True)
    assert config.dedup_user_triton_kernels is value


@pytest.mark.parametrize("suffix", ["", "_TUNING", "_DISABLE", "_STRICT"])
def test_a_bad_variable_is_named(suffix, monkeypatch):
    monkeypatch.setenv(f"INDUCTOR_DEDUP{suffix}", "perhaps")
    with pytest.raises(SettingsError, match=f"^INDUCTOR_DEDUP{suffix} .*'perhaps'"):
        inductor_dedup.install()
    assert not inductor_dedup.is_installed()


@pytest.mark.parametrize(
    "bad", [{"tuning": "fast"}, {"disable": ["grid"]}, {"disable": 3}, {"strict": 2}]
)
def test_a_bad_argument_changes_nothing(bad):
    inductor_dedup.install(disable="grids")
    before = inductor_dedup.report().stages
    with pytest.raises(SettingsError, match=f"^{next(iter(bad))} "):
        inductor_dedup.install(**bad)
    assert inductor_dedup.report().stages == before


def test_later_calls_change_only_what_they_name(monkeypatch):
    def off():
        return [name for name, state in inductor_dedup.report().stages.items() if state == "off"]

    monkeypatch.setenv("INDUCTOR_DEDUP_DISABLE", "trace, Analyse")
    inductor_dedup.install(strict=True)
    assert off() == ["cdiv", "grids", "shapes", "aot_key", "decompose", "analyse"]
    inductor_dedup.install(disable="define")
    inductor_dedup.install()
    assert off() == ["define", "tune", "compile", "names", "scalars", "layers"]
    config.dedup_user_triton_kernels = False
    inductor_dedup.install(tuning="key")
    assert config.dedup_user_triton_kernels is False


def test_importing_does_not_import_torch_and_torch_logs_works(tmp_path):
    python(
        "import sys, inductor_dedup; assert 'torch' not in sys.modules", folder=tmp_path, fresh=True
    )
    code = """
        import torch
        import inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        import cases, support
        inductor_dedup.install(strict=True)
        support.run_case(cases.CASES["factory_copies"](device))
    """
    done = python(code, env={"TORCH_LOGS": "+inductor_dedup"}, folder=tmp_path)
    assert "defined halve_and_shift_0" in done.stderr
