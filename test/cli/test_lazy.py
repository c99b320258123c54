"""Under `run`, a stage waits until the program imports what it needs."""

import json
import textwrap

from processes import command, python

LOOK_AROUND = """
    import json, os, sys
    import torch
    heavy = [name for name in ("torch._dynamo", "torch._inductor", "triton") if name in sys.modules]
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # which a launcher's ranks would inherit

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"  # vLLM sets it this late
    from torch._inductor.async_compile import get_compile_threads
    print(json.dumps([heavy, cache, get_compile_threads()]))
"""
STEP_BY_STEP = """
    import json, torch, inductor_dedup

    def states():
        stages = inductor_dedup.report().stages
        return stages["eager"], stages["define"]

    seen = [states()]
    import triton
    seen.append(states())
    torch.compile(abs, backend="eager")
    seen.append(states())
    print(json.dumps(seen))
"""


def under_run(code, folder):
    (folder / "train.py").write_text(textwrap.dedent(code))
    done = command("run", "--output=report", "train.py", cwd=folder, INDUCTOR_DEDUP_STRICT="1")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_importing_torch_imports_and_sets_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    alone = json.loads(python(LOOK_AROUND, folder=tmp_path, fresh=True).stdout)
    assert under_run(LOOK_AROUND, tmp_path) == alone
    assert alone[1:] == [None, 3]


def test_each_stage_is_attached_before_it_is_needed(tmp_path):
    seen = under_run(STEP_BY_STEP, tmp_path)
    assert seen == [["waiting", "waiting"], ["on", "waiting"], ["on", "on"]]


def test_a_vllm_that_skips_our_entry_point_still_gets_our_key(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("import torch")
    (tmp_path / "vllm" / "envs.py").write_text("def compile_factors(): return {'A': 1}")
    code = "import json, vllm.envs; print(json.dumps(list(vllm.envs.compile_factors())))"
    assert under_run(code, tmp_path) == ["A", "inductor_dedup"]
