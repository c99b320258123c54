"""The managed cache tree."""

import os
import shutil
import tempfile

import pytest
from processes import python
from support import record_files, run_stored, tuned_and_winner

import inductor_dedup
from inductor_dedup import FallbackWarning, SettingsError
from inductor_dedup.cli import main


def directories():
    return os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"]


def test_nothing_moves_without_the_setting_or_after_uninstall(tmp_path, monkeypatch):
    before = directories()
    inductor_dedup.install(strict=True)
    assert directories() == before
    monkeypatch.setenv("HOME", str(tmp_path))
    inductor_dedup.install(cache_dir="~/a")
    assert directories() == (f"{tmp_path}/a/inductor", f"{tmp_path}/a/triton")
    monkeypatch.chdir(tmp_path)
    inductor_dedup.install(cache_dir="b")
    assert directories() == (f"{tmp_path}/b/inductor", f"{tmp_path}/b/triton")
    inductor_dedup.uninstall()
    assert directories() == before


@pytest.mark.parametrize("shift", [0, 1])  # a hit in the FX-graph cache, and a miss
def test_a_moved_tree_builds_no_cubin_again(shift, tmp_path, device):
    inductor_dedup.install(strict=True, cache_dir=tmp_path / "here")
    run_stored(device)
    inductor_dedup.uninstall()
    (tmp_path / "here").rename(tmp_path / "over there")
    inductor_dedup.install(strict=True, cache_dir=tmp_path / "over there", records="refresh")
    seen = run_stored(device, shift=shift)
    assert (seen.built("stored"), len(seen.benchmarks)) == (0, 3)
    assert shift or seen.cubins == []


def test_across_real_processes_with_workers(tmp_path):
    code = """
        import os, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        from support import run_stored, tuned_and_winner
        from torch._inductor.async_compile import AsyncCompile
        if os.environ["WAIT"]:
            AsyncCompile.wait_pool_ready()  # the workers start before the tree is chosen
        inductor_dedup.install(strict=True)
        seen = run_stored(device, shift=int(os.environ["SHIFT"]))
        print(sum(c.in_worker for c in seen.cubins if c.kernel == "stored"), seen.built("stored"),
              *tuned_and_winner(seen))
    """

    def process(root, shift, workers):
        env = {"INDUCTOR_DEDUP_CACHE_DIR": str(root), "SHIFT": str(shift), "WAIT": "1" * workers}
        env["TORCHINDUCTOR_COMPILE_THREADS"] = "2" if workers else "1"
        return [int(word) for word in python(code, env=env, folder=tmp_path).stdout.split()]

    assert process(tmp_path / "a", 0, workers=True) == [3, 3, 3, 32]
    kinds = {path.suffix for path in (tmp_path / "a").glob("triton/*/stored.*")}
    assert kinds >= {".source", ".ttir", ".ttgir", ".llir", ".ptx", ".json", ".cubin"}
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert process(tmp_path / "b", 1, workers=False) == [0, 0, 0, 32]


def test_a_folder_with_someone_elses_cache_in_it_is_refused(tmp_path):
    (tmp_path / "theirs" / "triton").mkdir(parents=True)
    before = directories()
    with pytest.raises(SettingsError, match=r"cache_dir .* already holds triton"):
        inductor_dedup.install(cache_dir=tmp_path / "theirs")
    assert (directories(), inductor_dedup.is_installed()) == (before, False)


@pytest.mark.parametrize("value", [7, "", __file__, f"{__file__}/below"])
def test_a_bad_path_is_named(value):
    with pytest.raises(SettingsError, match=r"^cache_dir "):
        inductor_dedup.install(cache_dir=value)


def test_a_tree_on_a_full_disk_still_gives_its_records(tmp_path, device, monkeypatch):
    def full(*args, **kwargs):
        return open("/dev/full", "wb", buffering=0)

    inductor_dedup.install(cache_dir=tmp_path / "tree")
    run_stored(device)
    inductor_dedup.uninstall()
    before = directories()
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="No space left"):
        patch.setattr(tempfile, "TemporaryFile", full)
        inductor_dedup.install(cache_dir=tmp_path / "tree")
    assert directories() == before
    assert tuned_and_winner(run_stored(device, block=64)) == (0, 32)
    assert len(record_files(tmp_path / "tree")) == 1


def test_records_behind_a_link_are_listed_and_not_cleaned(root, device, tmp_path, capsys):
    run_stored(device)
    (root / "tunings").rename(tmp_path / "shipped")
    (root / "tunings").symlink_to(tmp_path / "shipped")
    assert main(["clean", "--cache-dir", str(root), "--max-size", "0"]) == 0
    assert main(["ls", "--cache-dir", str(root)]) == main(["diff", str(root), str(root)]) == 0
    printed = capsys.readouterr().out
    assert "BLOCK=32" in printed and "0 differ, 1 agree" in printed
