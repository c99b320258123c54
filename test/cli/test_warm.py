"""`warm` builds the winners of a cache that holds records alone."""

import json
import shutil
import textwrap

import pytest
from processes import command, python
from support import FIXTURE

KERNELS = """
    import triton
    import triton.language as tl
    from cases import blocks

    @triton.jit
    def helper(v):
        return v * 2

    @triton.autotune(blocks(16, 32, 64), key=["n"])
    @triton.jit
    def eager(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, helper(tl.load(x + at, mask=at < n)).to(KIND), mask=at < n)

    @triton.autotune(blocks(16, 32, 64), key=["n"])
    @triton.jit
    def compiled(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, helper(tl.load(x + at, mask=at < n)) + 1, mask=at < n)
"""
SERVICE = """
    import torch, triton.language as tl, inductor_dedup
    from inductor_dedup import testing
    device = testing.enable()
    from cases import STATIC, launch_tuned, ramp
    import kernels

    inductor_dedup.install(strict=True)
    x = ramp(100, device)
    with testing.record(timing=lambda _, config: 1.0 + (config.get("BLOCK") != 32)) as seen:
        torch.testing.assert_close(launch_tuned(kernels.eager, x, tl.float32), 2 * x)
        got = torch.compile(lambda x: launch_tuned(kernels.compiled, x), **STATIC)(x)
    torch.testing.assert_close(got, 2 * x + 1)
    print([seen.built("eager"), seen.built("compiled"), len(seen.benchmarks)])
"""
STAND_IN = "from inductor_dedup import testing\ntesting.enable()\n"


@pytest.fixture
def service(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(STAND_IN + textwrap.dedent(KERNELS))
    monkeypatch.delenv("TRITON_CACHE_DIR")

    def serve(root):
        variables = {"INDUCTOR_DEDUP_CACHE_DIR": str(tmp_path / root)}
        return json.loads(python(SERVICE, env=variables, folder=tmp_path).stdout)

    return serve


def warm(folder, *modules):
    done = command("warm", "--json", "--cache-dir=shipped", "--workers=1", *modules, cwd=folder)
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    return outcome["built"], outcome["found"], {s["kernel"]: s["why"] for s in outcome["skipped"]}


def test_after_warm_a_first_step_builds_no_tuned_kernel(service, tmp_path):
    assert service("first") == [3, 3, 6]
    shutil.copytree(tmp_path / "first" / "tunings", tmp_path / "shipped" / "tunings")
    assert warm(tmp_path, "kernels") == (2, 0, {})
    assert service("shipped") == [0, 0, 0]

    source = (tmp_path / "kernels.py").read_text()
    (tmp_path / "kernels.py").write_text(source.replace(" + 1,", " + 11,"))
    assert warm(tmp_path, "kernels") == (0, 1, {"compiled": "the kernel's source has changed"})


def test_records_of_the_first_release_and_modules_that_are_not_named(cli, tmp_path):
    shutil.copytree(FIXTURE / "tunings", tmp_path / "shipped" / "tunings")
    outcome = cli("warm", "--json", "--cache-dir", tmp_path / "shipped", "json")
    assert (outcome["built"], [each["kernel"] for each in outcome["skipped"]]) == (0, ["stored"])
    assert "cannot import nowhere" in cli(
        "warm", "--cache-dir", tmp_path / "shipped", "nowhere", status=2
    )
