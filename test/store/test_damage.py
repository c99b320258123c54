"""A damaged record or recipe is skipped with one message that names it, whatever is in it."""

import json
import os
import shutil

import pytest
from processes import python
from support import FIXTURE

from inductor_dedup.cli import main
from inductor_dedup.store import recipes
from inductor_dedup.support import machine

WITH_A_RECIPE = FIXTURE.with_name("recipe_format_1")  # of `cases.scale`; never regenerate it


def edit(**fields):
    return lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def replace_by(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


ANY_FILE = {
    "empty": (lambda path: path.write_text(""), "is not JSON"),
    "deep": (lambda path: path.write_text("[" * 100_000), "nested more than 32 levels"),
    "3 GiB": (lambda path: os.truncate(path, 3 << 30), "is larger than"),
    "pipe": (replace_by(os.mkfifo), "not a regular file"),
    "folder": (replace_by(os.mkdir), "not a regular file"),
    "dead link": (replace_by(lambda path: path.symlink_to("nowhere")), "a link to nothing"),
}
A_RECIPE = {
    "deep literal": (edit(options="-" * 100_000 + "1"), "not a Python literal"),
    "negative stages": (edit(options="{'num_stages': -1}"), "num_stages is not a number from 0"),
    "far line": (edit(lines=[10**8, 10**8]), "'lines' are not numbers from 0"),
}


@pytest.fixture
def tree(tmp_path):
    return shutil.copytree(WITH_A_RECIPE, tmp_path / "tree")


@pytest.fixture
def warm(tree, cli, monkeypatch):
    (record,) = tree.glob("tunings/*/*.json")
    hardware = json.loads(record.read_text())["key"]["hardware"]
    monkeypatch.setattr(machine, "gpu_kind", lambda index: hardware)
    monkeypatch.setenv("INDUCTOR_DEDUP_MATCHING", "loose")
    return lambda: cli("warm", "--json", "--workers=0", "--cache-dir", tree, "cases")


def test_a_recipe_of_the_first_format_is_still_built(tree, tmp_path, device):
    (path,) = tree.glob("tunings/*/*.recipe")
    assert recipes.read(path).winner == "BLOCK=32, num_stages=3, num_warps=4"
    if device == "cpu":  # the stand-in is the hardware that it was made on
        code = f"""
            from inductor_dedup import cli, testing
            testing.enable()
            cli.main(["warm", "--json", "--workers=0", "--cache-dir", {str(tree)!r}, "cases"])
        """
        done = python(code, env={"INDUCTOR_DEDUP_MATCHING": "loose"}, folder=tmp_path)
        assert json.loads(done.stdout) == {"built": 1, "found": 0, "skipped": []}


@pytest.mark.parametrize("name", {**ANY_FILE, **A_RECIPE})
def test_a_recipe(name, tree, warm):
    damage, cause = {**ANY_FILE, **A_RECIPE}[name]
    (path,) = tree.glob("tunings/*/*.recipe")
    damage(path)
    (skipped,) = warm()["skipped"]
    assert str(path) in skipped["why"] and cause in skipped["why"]


@pytest.mark.parametrize("name", ANY_FILE)
def test_a_record(name, tree, capsys):
    damage, cause = ANY_FILE[name]
    (path,) = tree.glob("tunings/*/*.json")
    damage(path)
    assert main(["ls", "--json", "--cache-dir", str(tree)]) == 0
    listed, complaint = capsys.readouterr()
    assert (json.loads(listed), complaint.count(str(path))) == ([], 1)
    assert cause in complaint


def test_a_winner_that_python_cannot_hash(tree, cli):
    edit(winner={"BLOCK": "{[]: 1}"})(*tree.glob("tunings/*/*.json"))
    assert [row["winner"] for row in cli("ls", "--json", "--cache-dir", tree)] == ["BLOCK={[]: 1}"]
