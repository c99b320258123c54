"""Tuning records: what a later run saves by them, and what happens to bad ones."""

import errno
import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import triton
from support import FIXTURE, record_files, run_stored, start_cold, tuned_and_winner

import inductor_dedup
from inductor_dedup import FallbackWarning
from inductor_dedup.store import records
from inductor_dedup.store.tree import Tree
from inductor_dedup.support import machine


@pytest.fixture
def record(root, device):
    """The file left by one run in which 32 won. Inductor's own caches are gone."""
    run_stored(device)
    shutil.rmtree(root / "inductor")
    (path,) = record_files(root)
    return path


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def config(block):
    return {"BLOCK": block, "num_stages": 3, "num_warps": 4}


def test_what_a_record_holds(record, root):
    data = json.loads(record.read_text())
    assert (data["format"], data["winner"]) == (1, config(32))
    assert data["times_ms"] == {
        f"BLOCK={block}, num_stages=3, num_warps=4": ms for block, ms in ((16, 2), (32, 1), (64, 2))
    }
    assert data["versions"] == {"torch": torch.__version__, "triton": triton.__version__}
    assert {"source", "signature", "configs", "hardware", "runtime"} < set(data["key"])
    assert (data["key"]["kernel"], data["key"]["problem"]["n"]) == ("stored", "100")
    assert str(root.parent) not in json.dumps(data["key"])


def test_a_changed_model_tunes_and_builds_nothing_known(root, device):
    first, second = run_stored(device), run_stored(device, shift=1, block=64)
    assert (first.built("stored"), *tuned_and_winner(first)) == (3, 3, 32)
    assert (second.built("stored"), *tuned_and_winner(second)) == (0, 0, 32)
    assert second.definitions == [1]


def test_with_only_the_records_kept_only_the_winner_is_built(record, root, device):
    shutil.rmtree(root / "triton")
    seen = run_stored(device, block=64)
    assert (seen.built("stored"), *tuned_and_winner(seen)) == (1, 0, 32)


def test_without_cache_dir_records_follow_inductors_cache(device, installed):
    for _ in range(2):
        start_cold()
        assert tuned_and_winner(run_stored(device)) == (3, 32)
        assert len(record_files(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "inductor_dedup"))) == 1


@pytest.mark.parametrize(
    "change", [{"factor": 4.0}, {"step": 2.0}, {"sizes": (32, 64, 128)}, {"key": ["gain"]}]
)
def test_an_edit_is_noticed_with_no_cache_cleared(change, root, device):
    run_stored(device)
    assert tuned_and_winner(run_stored(device, block=64, **change)) == (3, 64)


@pytest.mark.parametrize(("matching", "expected"), [("strict", (3, 64)), ("loose", (0, 32))])
def test_after_an_upgrade(matching, expected, record, device, monkeypatch):
    monkeypatch.setattr(machine, "versions", lambda: {"torch": "9.0", "triton": "9.0"})
    inductor_dedup.install(matching=matching)
    assert tuned_and_winner(run_stored(device, block=64)) == expected


@pytest.mark.parametrize(
    "winner",
    [
        {**config(64), "BLOCK": 64.0},
        {**config(64), "BLOCK": " 64"},
        {"BLOCK": 64},
        "BLOCK=64, num_stages=3, num_warps=4",
    ],
    ids=str,
)
@pytest.mark.parametrize("timed", [True, False])
def test_a_winner_as_people_type_it(winner, timed, record, device):
    edit(record, winner=winner, **({} if timed else {"times_ms": {}}))
    before = record.read_bytes()
    assert tuned_and_winner(run_stored(device, block=16)) == (0, 64)
    assert (record.read_bytes(), inductor_dedup.report().fallbacks) == (before, {})
    assert not timed or dict(records.read(record).winner)["BLOCK"] == "64"  # as `diff` sees it


@pytest.mark.parametrize(
    ("winner", "cause"),
    [(config(1024), "is none of"), ({"block": 16}, "is none of"), ({"num_warps": 4}, "fits 3 of")],
)
def test_a_winner_that_names_no_one_config_is_left_alone(winner, cause, record, device):
    edit(record, winner=winner)
    before = record.read_bytes()
    with pytest.warns(FallbackWarning, match=f"{record.name}: its winner, .*{cause}") as caught:
        assert tuned_and_winner(run_stored(device, block=64)) == (3, 64)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert record.read_bytes() == before


def test_a_winner_that_only_inductor_has_can_be_pinned(root, device):
    run_stored(device)
    shutil.rmtree(root / "tunings")
    assert tuned_and_winner(run_stored(device, block=64)) == (0, 32)
    inductor_dedup.install(records="pin")
    assert tuned_and_winner(run_stored(device, block=64, shift=1)) == (0, 32)


def test_a_record_replaced_from_another_machine_is_read_again(record, monkeypatch):
    errors, stock = [OSError(errno.ESTALE, "Stale file handle")], os.fstat

    def fstat(handle):
        if errors:
            raise errors.pop()
        return stock(handle)

    monkeypatch.setattr(os, "fstat", fstat)
    assert (dict(records.read(record).winner)["BLOCK"], errors) == ("32", [])


@pytest.mark.parametrize("at_compile_time", [False, True])
@pytest.mark.parametrize(("mode", "kept"), [("skip", 32), ("refresh", 64)])
def test_tuning_afresh_overrides_every_cache(mode, kept, at_compile_time, root, device):
    with torch._inductor.config.patch({"triton.autotune_at_compile_time": at_compile_time}):
        run_stored(device)
        inductor_dedup.install(records=mode)
        seen = run_stored(device, block=64)
        assert inductor_dedup.report().graphs_from_cache == 1
        assert tuned_and_winner(seen) == (3, 64)
        inductor_dedup.install(records="use")
        assert tuned_and_winner(run_stored(device, block=16)) == (0, kept)


@pytest.mark.parametrize("shift", [0, 1])  # a hit in the FX-graph cache, and a miss
def test_pinning_overrides_every_cache(shift, root, device):
    run_stored(device)
    inductor_dedup.install(records="pin")
    (record,) = record_files(root)
    edit(record, winner=config(16))
    assert tuned_and_winner(run_stored(device, shift=shift)) == (0, 16)
    assert inductor_dedup.report().graphs_from_cache == 1 - shift
    record.unlink()
    with pytest.raises(Exception, match=r"records='pin' cannot pin stored.*'n': '100'"):
        run_stored(device, shift=shift)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(
            json.loads(text, object_pairs_hook=lambda p: dict(p[::-1]))
        ).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "reordered"],
)
def test_a_record_edited_by_hand(save, record, device):
    record.write_bytes(save(record.read_text()))
    assert tuned_and_winner(run_stored(device, block=64)) == (0, 32)


DAMAGE = {
    "truncated": lambda path: path.write_text(path.read_text()[:200]),
    "binary": lambda path: path.write_bytes(b"\x80\x04cos\nsystem\n"),
    "deep": lambda path: path.write_text("[" * 100_000),
    "oversized": lambda path: edit(path, padding="x" * records.MAX_BYTES),
    "wrong type": lambda path: edit(path, winner=[32]),
    "another key": lambda path: edit(path, key={"kernel": "other"}),
    "newer": lambda path: edit(path, format=2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_record_is_skipped_with_one_warning(damage, record, device):
    DAMAGE[damage](record)
    before = record.read_bytes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tuned_and_winner(run_stored(device, block=64)) == (3, 64)
    (warning,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert str(record) in warning and str(record) in inductor_dedup.report().fallbacks["store"]
    if damage == "newer":
        assert record.read_bytes() == before
    else:
        assert dict(records.read(record).winner)["BLOCK"] == "64"


def test_a_full_disk_costs_only_the_caching(root, device, monkeypatch):
    def write(path, content, stock=Path.write_bytes):
        if "tunings" not in str(path):
            return stock(path, content)
        stock(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    inductor_dedup.install(strict=False)
    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.warns(FallbackWarning, match="No space left"):
        assert tuned_and_winner(run_stored(device)) == (3, 32)
    assert [path for path in (root / "tunings").rglob("*") if path.is_file()] == []


def test_force_disable_caches_keeps_away_from_the_store(record, device):
    before = record.read_bytes()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert tuned_and_winner(run_stored(device, block=64)) == (3, 64)
    assert record.read_bytes() == before


def test_the_first_format_is_still_read(tmp_path, device):
    """Never regenerate this fixture. It also holds the key's form still between torch releases."""
    root = shutil.copytree(FIXTURE, tmp_path / "old")
    ((_, old),) = records.Store(Tree(root), None).all()
    assert (old.kernel, dict(old.winner)["BLOCK"], len(old.times_ms)) == ("stored", "32", 3)
    if device == "cpu":  # the stand-in is the hardware that it was made on
        inductor_dedup.install(strict=True, cache_dir=root, matching="loose", records="pin")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(machine, "gpu_runtime", lambda: old.key["runtime"])
            assert tuned_and_winner(run_stored(device, block=64)) == (0, 32)
