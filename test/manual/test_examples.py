"""The programs and commands that the README and the guides show do what they say."""

import json
import math
import re
import shlex

import pytest
from processes import ROOT, command

from inductor_dedup import settings

EXAMPLES = ROOT / "examples"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks" / "README.md"]
STAND_IN = "from inductor_dedup import testing\ntesting.enable()\n"


@pytest.fixture
def copy_example(tmp_path, device):
    """Puts an example into the test's folder, changed to run on the stand-in if there is no GPU."""

    def copy(name, new_name):
        code = (EXAMPLES / name).read_text().replace('"cuda"', repr(device))
        (tmp_path / new_name).write_text(code if device == "cuda" else STAND_IN + code)

    return copy


def run(*arguments, folder, **variables):
    """What a program printed under `inductor-dedup run`, and the report."""
    words = ("run", "--json", "--output=report", *arguments)
    done = command(*words, cwd=folder, INDUCTOR_DEDUP_STRICT="1", **variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines(), json.loads((folder / "report").read_text())


def test_the_readmes_program(copy_example, tmp_path):
    assert (EXAMPLES / "quickstart.py").read_text() in (ROOT / "README.md").read_text()
    copy_example("quickstart.py", "quickstart.py")
    printed, report = run("quickstart.py", folder=tmp_path)
    wanted = 1.0
    for layer in range(16):
        wanted = math.tanh(wanted * (1 + layer / 8))
    assert float(printed[0]) == pytest.approx(wanted, abs=1e-5)
    (kernel,) = report["kernels"]
    assert (kernel["call_sites"], kernel["definitions"], kernel["tunings"]) == (16, 1, 1)


@pytest.mark.parametrize("more", [[], pytest.param(["--lora"], marks=pytest.mark.gpu)], ids=str)
def test_fine_tuning_gives_the_uncompiled_losses(more, copy_example, tmp_path):
    pytest.importorskip("transformers")
    copy_example("fine_tune.py", "train.py")
    small = [
        "train.py",
        *more,
        "--width=64",
        "--layers=1",
        "--vocabulary=64",
        "--lengths",
        "8",
        "6",
    ]
    eager, _ = run(*small, "--no-compile", folder=tmp_path)
    ours, report = run(*small, folder=tmp_path)
    assert json.loads(ours[-1]) == pytest.approx(json.loads(eager[-1]), abs=0.02)
    assert len(json.loads(ours[-1])) == 2 and report["graphs_compiled"] > 0


@pytest.mark.gpu
def test_fla_is_tuned_once_for_a_cache(tmp_path):
    variables = {"INDUCTOR_DEDUP_CACHE_DIR": "cache", "INDUCTOR_DEDUP_SEARCH": "quick"}
    tunings = []
    for _ in range(2):
        printed, report = run(EXAMPLES / "fla_attention.py", folder=tmp_path, **variables)
        assert [float(line.split()[-1]) < 0.01 for line in printed] == [True, True]
        tunings.append(sum(kernel["tunings"] for kernel in report["kernels"]))
    assert tunings[0] > 0 == tunings[1]


def test_the_container_guides_commands(copy_example, tmp_path):
    copy_example("quickstart.py", "train.py")
    guide = (ROOT / "docs" / "guides" / "containers.md").read_text()
    tunings = []
    for line in re.findall(r"^inductor-dedup (.*?)(?: +#.*)?$", guide, re.MULTILINE):
        verb, *words = shlex.split(line)
        done = command(verb, "--json", *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-3000:]
        if verb == "run":
            report = json.loads(done.stdout[done.stdout.index("{\n") :])
            tunings.append(report["kernels"][0]["tunings"])
    assert tunings == [1, 0]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_what_exists(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https:)([^) ]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link
    variables = {variable for variable, _ in settings._FIELDS.values()}
    assert set(re.findall(r"INDUCTOR_DEDUP(?:_[A-Z]+)*\b", text)) <= variables
