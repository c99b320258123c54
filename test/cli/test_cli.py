"""The command line."""

import dataclasses
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from processes import command, python
from support import FIXTURE, record_files, run_stored

import inductor_dedup
from inductor_dedup.store.records import Store
from inductor_dedup.store.tree import Tree

DAY = 86400


@pytest.fixture
def root(tmp_path, device):
    inductor_dedup.install(strict=True, cache_dir=tmp_path / "tree")
    run_stored(device)
    return tmp_path / "tree"


def made_up(root, *names, winner=None):
    """A tree with one record for each name, each a day older, and unused a day longer."""
    ((_, template),) = Store(Tree(FIXTURE), None).all()
    store = Store(Tree(root), None)
    for age, name in enumerate(names):
        key, when = {**template.key, "kernel": name}, time.time() - (age + 0.5) * DAY
        record = dataclasses.replace(
            template, key=key, created=when, winner=winner or template.winner
        )
        store.offer(record, lambda first: False)
        os.utime(store.path(key, record.versions), (when, when))
    return root


def test_ls_is_newest_first_and_odd_names_stay_text(cli, tmp_path):
    names = ["new", "../../up", "é\x1b[31m\nred"]
    root = made_up(tmp_path / "tree", *names)
    assert [row["kernel"] for row in cli("ls", "--json", "--cache-dir", root)] == names
    lines = cli("ls", "--cache-dir", root).splitlines()
    assert len(lines) == 4 and "é\\x1b[31m\\nred" in lines[3] and "BLOCK=32" in lines[1]
    (written,) = cli("export", "--json", "--cache-dir", root, "../../up", tmp_path / "out")
    assert Path(written).resolve().parents[1] == tmp_path / "out"


def test_ls_names_a_damaged_record_and_goes_on(tmp_path):
    root = made_up(tmp_path / "tree", "one", "two")
    (damaged := record_files(root)[0]).write_text("{")
    done = command(
        "ls", "--json", cwd=tmp_path, INDUCTOR_DEDUP_CACHE_DIR="tree", PYTHONPROFILEIMPORTTIME="1"
    )
    assert (done.returncode, len(json.loads(done.stdout))) == (0, 1)
    assert done.stderr.count(str(damaged)) == 1
    assert " torch\n" not in done.stderr and " inductor_dedup.cli\n" in done.stderr


def test_the_default_cache_is_inside_inductors(cli, device, installed):
    assert cli("ls").startswith("No tuning records")
    run_stored(device)
    assert [row["kernel"] for row in cli("ls", "--json")] == ["stored"]
    assert len(cli("ls", "--json", "--cache-dir", os.environ["TORCHINDUCTOR_CACHE_DIR"])) == 1
    assert all(cli("show", "--json", "stored")[0]["files"].values())


def test_show_and_export(cli, root, tmp_path):
    winner = next(b for b in inductor_dedup.report().kernels[0].binaries if b.won)
    root = root.rename(tmp_path / "moved")
    (line,) = [x for x in cli("show", "--cache-dir", root, "stored").splitlines() if x[0] == "*"]
    assert "BLOCK=32" in line and "1.0000" in line and f"{root}/triton/" in line
    record_id = cli("ls", "--json", "--cache-dir", root)[0]["id"]
    cli("export", "--cache-dir", root, record_id[:10], tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*/*/stored.ptx"))) == 3
    (cubin,) = (tmp_path / "out").glob("*/winner-*/stored.cubin")
    assert cubin.read_bytes() == winner.cubin
    shutil.rmtree(root / "tunings")
    assert len(cli("show", "--json", "--cache-dir", root, "stored")[0]["files"]) == 3
    assert "no kernel or record 'other'" in cli("show", "--cache-dir", root, "other", status=2)


def test_diff(cli, tmp_path):
    a, b = made_up(tmp_path / "a", "same", "moved", "lone"), made_up(tmp_path / "b", "same")
    assert cli("diff", a, b) == "0 differ, 1 agree, 2 only in A, 0 only in B\n"
    made_up(b, "moved", winner=(("BLOCK", "64"),))
    (different,) = cli("diff", "--json", a, b, status=1)["different"]
    assert (different["kernel"], different["b"]) == (
        "moved",
        ["BLOCK=64, num_stages=3, num_warps=4"],
    )
    assert "not a cache" in cli("diff", a, tmp_path / "missing", status=2)


def test_clean_by_age_and_size_takes_the_least_recently_used(cli, tmp_path):
    def left():
        return [row["kernel"] for row in cli("ls", "--json", "--cache-dir", root)]

    root = made_up(tmp_path / "tree", "a", "b", "c", "d")
    assert (
        len(cli("clean", "--json", "--cache-dir", root, "--max-age=2d", "--dry-run")["removed"])
        == 2
    )
    assert left() == ["a", "b", "c", "d"]
    store = Store(Tree(root), None)
    oldest = store.all()[-1][1]
    assert store.winner(oldest.key, oldest.versions, [oldest.winner], loose=False)  # a use
    cli("clean", "--cache-dir", root, "--max-age", "2d")
    assert left() == ["a", "b", "d"]
    size = sum(path.stat().st_size for path in record_files(root))
    cli("clean", "--cache-dir", root, "--max-size", size - 1)
    assert left() == ["a", "d"]


def test_clean_removes_whole_entries_and_follows_no_link(cli, root, tmp_path, device):
    outside = tmp_path / "outside"
    (outside / "folder").mkdir(parents=True)
    (outside / "folder" / "file").write_text("precious")
    for place in (
        root / "triton",
        next((root / "triton").iterdir()),
        root / "tunings",
        root / "inductor",
    ):
        (place / "link").symlink_to(outside)
    (root / "tunings" / "notes.txt").write_text("mine")
    whole = {entry: sorted(entry.iterdir()) for entry in (root / "triton").iterdir()}
    size = cli("clean", "--json", "--cache-dir", root, "--max-size=1T")["bytes_left"]
    assert (
        0
        < cli("clean", "--json", "--cache-dir", root, f"--max-size={size // 2}")["bytes_left"]
        <= size // 2
    )
    assert all(sorted(entry.iterdir()) == files for entry, files in whole.items() if entry.exists())
    assert cli("clean", "--json", "--cache-dir", root, "--max-size=0")["bytes_left"] == 0
    assert (outside / "folder" / "file").read_text() == "precious" and (
        root / "tunings" / "notes.txt"
    ).exists()
    assert run_stored(device).built("stored") == 3


def test_clean_refuses_a_tree_that_we_did_not_make(cli, tmp_path):
    for name in ("tunings", "triton"):
        (tmp_path / name / "entry").mkdir(parents=True)
    assert "not a cache" in cli("clean", "--cache-dir", tmp_path, "--max-size=0", status=2)
    assert "--max-size" in cli("clean", "--cache-dir", tmp_path, status=2)
    assert (tmp_path / "triton" / "entry").exists()


def test_clean_beside_a_running_compile(root, device, monkeypatch):
    outcomes, stock = [], torch._inductor.graph.GraphLowering.codegen

    def codegen(graph):
        done = command("clean", "--json", "--cache-dir", root, "--max-size=0", cwd=root)
        outcomes.append(json.loads(done.stdout))
        return stock(graph)

    monkeypatch.setattr(torch._inductor.graph.GraphLowering, "codegen", codegen)
    assert run_stored(device, shift=1).built("stored") == 0
    assert [o["compile_running"] for o in outcomes] == [True]
    assert sorted(Path(path).suffix for path in outcomes[0]["removed"]) == [".json", ".recipe"]


def test_doctor(cli, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP_DISABLE", "grids")
    monkeypatch.delattr(torch._inductor.pattern_matcher.Match, "replace_by_example")
    stages = cli("doctor", "--json", status=1)["stages"]
    assert stages["define"] == {"state": "on", "why": None}
    assert stages["grids"]["state"] == "off" and "INDUCTOR_DEDUP_DISABLE" in stages["grids"]["why"]
    assert (
        stages["decompose"]["state"] == "stock"
        and "replace_by_example" in stages["decompose"]["why"]
    )


def test_doctor_checks_what_times_cuda_graphs(tmp_path):
    code = """
        import torch._inductor.compile_fx
        from inductor_dedup.cli import main
        from inductor_dedup.support import imports

        def rename():
            del torch._inductor.cudagraph_trees.CUDAGraphTreeManager.run_eager

        imports.after_import("torch._inductor.cudagraph_trees", rename)
        assert main(["doctor", "--json"]) == 1
    """
    phases = json.loads(python(code, folder=tmp_path).stdout)["stages"]["phases"]
    assert phases["state"] == "stock" and "run_eager" in phases["why"]


def test_doctor_gives_libraries_workers_and_the_cache(tmp_path):
    (info := tmp_path / "fla_core-0.6.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: fla-core\nVersion: 0.6.2\n")
    variables = {"INDUCTOR_DEDUP_WORKERS": "3", "TORCHINDUCTOR_COMPILE_THREADS": "5"}
    facts = json.loads(
        command("doctor", "--json", "--cache-dir=tree", cwd=tmp_path, **variables).stdout
    )
    assert facts["libraries"]["fla-core"]["version"] == "0.6.2"
    assert "outside Inductor" in facts["libraries"]["fla-core"]["what"]
    assert facts["workers"] == {"compiled": 5, "eager": 3}
    assert facts["cache"] == str(tmp_path / "tree")


def test_ls_on_an_empty_folder(cli, tmp_path):
    assert cli("ls", "--json", "--cache-dir", tmp_path) == []
    assert list(tmp_path.iterdir()) == []


def test_doctor_says_when_there_is_no_gpu(tmp_path):
    facts = json.loads(command("doctor", "--json", cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout)
    assert facts["gpus"] is None
    assert "torch finds no GPU" in facts["gpu_problem"]
    assert "CUDA_VISIBLE_DEVICES is ''" in facts["gpu_problem"]
