"""A second start does no work again: on a kept tree, a moved one, or a read-only one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import PROGRAMS, child_environment, last_line, program, python
from support import record_files

from inductor_dedup.store.tree import Tree

NOTHING = {"compiled": 0, "built": [], "timed": 0}
# Root may write anywhere, unless it gives up these rights.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
JOB = PROGRAMS / "restart.py"
RUN = [sys.executable, "-m", "inductor_dedup", "run"]


@pytest.fixture(scope="module")
def baked(tmp_path_factory):
    """A tree that one cold start has filled."""
    root = tmp_path_factory.mktemp("baked") / "tree"
    work = program("restart", env={"INDUCTOR_DEDUP_CACHE_DIR": str(root)})
    assert (work["compiled"], work["built"].count("scale"), work["timed"]) == (1, 5, 5)
    return root


@pytest.fixture
def moved(baked, tmp_path):
    """A copy of it, with no way back to the original."""
    shutil.copytree(baked, tmp_path / "moved")
    baked.rename(hidden := baked.with_name("hidden"))
    yield tmp_path / "moved"
    hidden.rename(baked)


@pytest.fixture
def read_only(moved):
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    yield moved
    subprocess.run(["chmod", "-R", "u+rwX", moved], check=True)


def as_a_user(*command, root, **env):
    env = child_environment({"INDUCTOR_DEDUP_CACHE_DIR": str(root), **env})
    return subprocess.run([*AS_A_USER, *map(str, command)], env=env, capture_output=True, text=True)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("workers", [False, True])
def test_a_moved_tree_builds_nothing_whoever_loads_its_kernels(workers, moved):
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "WAIT_FOR_WORKERS": "1"} if workers else {}
    assert program("restart", env={"INDUCTOR_DEDUP_CACHE_DIR": str(moved), **env}) == NOTHING


def test_binaries_that_stock_has_built_over_two_starts_are_all_found(tmp_path, no_cubins):
    code = """
        import os, torch, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        import cases, support
        if os.environ["PLUG_IN"]:
            inductor_dedup.install(strict=True)
        with testing.record() as seen:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
            cases.launch(cases.scale, cases.ramp(8, device), 2.0)
        print(len(seen.cubins))
    """
    starts = [python(code, env={"PLUG_IN": on}, folder=tmp_path) for on in ("", "", "1")]
    assert [int(starts[0].stdout), int(starts[2].stdout)] == [2, 0]


def test_a_read_only_tree_is_read_and_new_work_is_kept_elsewhere(read_only, tmp_path):
    before = contents(read_only)
    done = as_a_user(sys.executable, JOB, 1, root=read_only, INDUCTOR_DEDUP_STRICT="1")
    assert (done.returncode, done.stderr.count("inductor_dedup:")) == (0, 0), done.stderr
    new = last_line(done)  # a graph with a new kernel of Inductor's, and an eager tuning
    assert (new["compiled"], new["built"].count("scale"), new["timed"]) == (1, 0, 2)
    assert new["built"]
    assert contents(read_only) == before
    (overlay,) = (tmp_path / "inductor" / "inductor_dedup").glob("overlay-*")
    assert sorted(path.is_symlink() for path in record_files(overlay)) == [False, True, True]
    assert last_line(as_a_user(sys.executable, JOB, 1, root=read_only)) == NOTHING


def test_expect_warm_passes_a_complete_image(read_only):
    done = as_a_user(*RUN, "--expect-warm", "--output=/dev/null", JOB, root=read_only)
    assert (done.returncode, last_line(done)) == (0, NOTHING), done.stderr


def test_expect_warm_names_the_work_of_every_process(read_only, tmp_path):
    subprocess.run(["chmod", "-R", "u+w", read_only], check=True)
    shutil.rmtree(read_only / "triton")
    subprocess.run(["chmod", "-R", "a-w", read_only], check=True)
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "WAIT_FOR_WORKERS": "1"}
    report = tmp_path / "report.json"
    options = ["--expect-warm", "--json", "--output", report]
    done = as_a_user(*RUN, *options, JOB, 1, root=read_only, **env)
    work = json.loads(report.read_text())["cold_work"]
    assert done.returncode == 1
    assert work["compiled"] == [f"a graph of step ({JOB}:{work['compiled'][0].split(':')[-1]}"]
    assert {name for name in work["built"] if " " not in name} == set(last_line(done)["built"])
    assert work["tuned"] == ["scale"]
    assert "the start was not warm\n  compiled: a graph of step" in done.stderr
    assert not list(tmp_path.glob("inductor/inductor_dedup/overlay-*"))  # a next run fails too


@pytest.mark.parametrize(("code", "status"), [("pass", 1), ("raise SystemExit(7)", 7)])
def test_expect_warm_fails_a_job_that_it_did_not_see(code, status, tmp_path):
    done = as_a_user(*RUN, "--expect-warm", sys.executable, "-c", code, root=tmp_path / "tree")
    assert done.returncode == status
    assert "unknown: no process was seen to import torch" in done.stderr


PREPARE = """
import json, os, pathlib
from inductor_dedup.store import overlay
tree, unreadable = overlay.prepare(pathlib.Path(os.environ["INDUCTOR_DEDUP_CACHE_DIR"]))
print(json.dumps([str(tree.inductor), unreadable]))
"""


def prepared(root, **env):
    """Where a user's `install()` would put Inductor's cache, and what it could not read."""
    done = as_a_user(sys.executable, "-c", PREPARE, root=root, **env)
    assert done.returncode == 0, done.stderr
    cache, unreadable = last_line(done)
    return Path(cache), unreadable


def small_tree(root):
    Tree(root).create()
    for name in ("inductor/fxgraph/ab/key/entry", "inductor/locks/a.lock", "triton/HASH/k.cubin"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(name)
    group = {"child_paths": {"k.cubin": "/where/it/was/baked/k.cubin"}}
    (root / "triton/HASH/__grp__k.json").write_text(json.dumps(group))
    return root


@pytest.mark.parametrize("theirs", [".", "inductor", "triton", "inductor/fxgraph/ab"])
def test_a_tree_with_another_users_folder_in_it_is_read_only(theirs, tmp_path):
    (small_tree(root := tmp_path / "tree") / theirs).chmod(0o555)
    cache, unreadable = prepared(root)
    assert (cache.is_relative_to(tmp_path / "inductor"), unreadable) == (True, [])
    assert (cache / "fxgraph/ab/key/entry").read_text() == "inductor/fxgraph/ab/key/entry"
    assert not (cache / "locks/a.lock").exists()
    entry = cache.parent / "triton" / "HASH"
    listed = json.loads((entry / "__grp__k.json").read_text())
    assert listed == {"child_paths": {"k.cubin": str(entry / "k.cubin")}}


def test_an_overlay_follows_its_tree(tmp_path):
    small_tree(root := tmp_path / "tree").chmod(0o555)
    cache, _ = prepared(root)
    (cache / "fxgraph/ab/key/own").touch()
    (root / "inductor/fxgraph/ab/key/entry").rename(root / "inductor/fxgraph/ab/key/later")
    assert prepared(root) == (cache, [])
    assert sorted(os.listdir(cache / "fxgraph/ab/key")) == ["later", "own"]
    shutil.rmtree(root / "inductor/fxgraph")
    assert prepared(root) == (cache, [])
    assert os.listdir(cache / "fxgraph/ab/key") == ["own"]


def test_a_file_that_cannot_be_read_costs_only_its_entry(tmp_path):
    small_tree(root := tmp_path / "tree").chmod(0o555)
    (root / "triton/HASH/k.cubin").chmod(0)
    cache, unreadable = prepared(root)
    assert unreadable == [str(root / "triton/HASH/k.cubin")]
    assert os.listdir(cache.parent / "triton/HASH") == []


def test_an_overlay_is_never_put_inside_its_tree(tmp_path):
    small_tree(root := tmp_path / "tree").chmod(0o555)
    env = {"TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"), "TMPDIR": str(tmp_path)}
    cache, _ = prepared(root, **env)
    assert cache.relative_to(tmp_path).parts[0].startswith("torchinductor_")


def test_a_missing_tree_that_cannot_be_made_is_a_fault(tmp_path):
    (tmp_path / "mount").mkdir(0o555)
    done = as_a_user(sys.executable, "-c", PREPARE, root=tmp_path / "mount" / "missing")
    assert "PermissionError" in done.stderr


def test_with_nowhere_to_put_an_overlay_the_caches_stay(tmp_path):
    small_tree(root := tmp_path / "tree").chmod(0o555)
    (tmp_path / "inductor").mkdir()
    (tmp_path / "inductor" / "inductor_dedup").touch()
    done = as_a_user(*RUN[:-1], "doctor", "--json", root=root)
    facts = json.loads(done.stdout)
    assert (facts["inductor_cache"], facts["cache_overlay"]) == (str(tmp_path / "inductor"), None)
    assert "inductor_dedup" in facts["cache_problem"]
