"""Stored traces are a cache: whatever happens to their files costs a trace, and nothing more."""

import os
import shutil

import pytest
from restarts import needs_traces

import inductor_dedup
from inductor_dedup.store import traces

pytestmark = needs_traces
SOURCE = "GAIN = 2\nmodel = lambda x: x * GAIN"
DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b"GAIN", b"LOSS")),
    "huge": lambda path: os.truncate(path, traces.LARGEST + 1),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_trace_costs_one_warning_and_a_trace(program, tmp_path, damage):
    restarted = program(SOURCE)
    restarted.start()
    (path,) = tmp_path.rglob("*.trace")
    DAMAGE[damage](path)
    with pytest.warns(inductor_dedup.FallbackWarning, match=path.name) as caught:
        assert restarted.start().counts == (1, 0)
    assert len(caught) == 1
    assert restarted.start().counts == (0, 1)


@pytest.mark.parametrize("folder", ["aotautograd", "fxgraph"])
def test_a_trace_whose_graph_is_gone(program, tmp_path, folder):
    restarted = program(SOURCE)
    restarted.start()
    shutil.rmtree(tmp_path / "inductor" / folder)
    again = restarted.start()
    assert (again.counts, again.reasons("traced")[0].startswith("its graph")) == ((1, 0), True)
    assert restarted.start().counts == (0, 1)


def test_traces_that_cannot_be_written(program, tmp_path):
    (tmp_path / "inductor" / "inductor_dedup").mkdir(parents=True)
    (tmp_path / "inductor" / "inductor_dedup" / "traces").touch()
    with pytest.warns(inductor_dedup.FallbackWarning, match="cannot store traces") as caught:
        start = program(SOURCE).start(sizes=(4, 5))
    assert (len(caught), start.total("stored"), list(start.report.fallbacks)) == (1, 0, ["traces"])


def test_clean_evicts_traces_and_nothing_beside_them(program, tmp_path, cli):
    root = tmp_path / "tree"
    program(SOURCE).start(cache_dir=root)
    (path,) = root.glob("traces/*/*.trace")
    (theirs := root / "traces" / "profile.trace").touch()
    cli("clean", "--cache-dir", root, "--max-size", "0")
    assert (path.exists(), theirs.exists()) == (False, True)


def test_a_frame_keeps_its_latest_traces(program, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MOST_FOR_A_FRAME", 2)
    restarted = program("NAME = 'a'\nmodel = lambda x: x + len(NAME)")
    counts = [restarted.start(f"NAME = {name!r}").counts[0] for name in "abacab"]
    assert (counts, len(list(tmp_path.rglob("*.trace")))) == ([1, 1, 0, 1, 0, 1], 2)


@pytest.mark.parametrize("setting", [{"tuning": "key"}, {"disable": "loops"}])
def test_other_settings_have_their_own_traces(program, setting):
    restarted = program(SOURCE)
    restarted.start()
    assert restarted.start(**setting).counts == (1, 0)
    assert restarted.start(progress=False, workers=1).counts == (0, 1)


def test_a_setting_of_torchs_has_its_own_traces(program):
    restarted = program(SOURCE)
    restarted.start()
    edit = "enter(torch._inductor.config.patch(emulate_precision_casts=True))"
    again = restarted.start(edit)
    assert again.counts == (1, 0)
    assert again.reasons("traced") == ["torch._inductor.config.emulate_precision_casts has changed"]


def test_nothing_private_is_stored(program, tmp_path, monkeypatch):
    secrets = ["from-the-environment", "from-an-attribute", "from-a-call"]
    monkeypatch.setenv("TOKEN", secrets[0])
    restarted = program("""
        @torch.compiler.assume_constant_result
        def assumed():
            return SECRETS[2]

        def model(x):
            return x * WEIGHT + len(os.environ["TOKEN"]) + len(SECRETS[1].upper()) + len(assumed())
    """)
    setup = f"SECRETS = {secrets}; WEIGHT = torch.full([16], 1234.5, device=DEVICE)"
    restarted.start(setup)
    assert restarted.start(setup).counts == (0, 1)
    (path,) = tmp_path.rglob("*.trace")
    weight = restarted.module.WEIGHT.cpu().numpy().tobytes()[:8]
    for private in (*map(str.encode, secrets), weight):
        assert private.lower() not in path.read_bytes().lower()
