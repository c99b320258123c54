"""Traces in real new processes, which have other addresses, hash seeds and ranks."""

import shutil

import processes
import pytest
from restarts import needs_traces
from support import TORCH

import inductor_dedup
from inductor_dedup.store import overlay


def start(root, rank=0, **env):
    settings = {"INDUCTOR_DEDUP_TRACES": "reuse", "INDUCTOR_DEDUP_CACHE_DIR": str(root)}
    return processes.program("traced", env={**settings, "RANK": str(rank), **env})


@needs_traces
def test_a_restart_on_a_moved_tree_and_another_rank(tmp_path):
    assert start(tmp_path / "tree", PYTHONHASHSEED="1") == [8, 0]
    shutil.move(tmp_path / "tree", moved := tmp_path / "moved")
    assert start(moved, PYTHONHASHSEED="2") == [0, 8]
    assert start(moved, rank=1) == [8, 0]


@needs_traces
def test_traces_in_a_read_only_tree_serve_through_its_overlay(program, tmp_path):
    restarted = program("model = lambda x: x.sin()")
    restarted.start(cache_dir=tmp_path / "tree")
    inductor_dedup.uninstall()
    tree, _ = overlay._overlay_of(overlay.Tree(tmp_path / "tree"))
    assert restarted.start(cache_dir=tree.root).counts == (0, 1)


@needs_traces
@pytest.mark.gpu
def test_a_frame_after_the_first_attention(tmp_path):
    """Torch reorders its attention kernels when it first picks one, which a trace does."""
    code = """
        import torch, inductor_dedup
        inductor_dedup.install(strict=True, traces="reuse")

        def model(x):
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            torch._dynamo.graph_break()
            return x + 1

        x = torch.ones(1, 2, 64, 64, device="cuda", dtype=torch.bfloat16)
        torch.testing.assert_close(torch.compile(model)(x), x + 1)
        print(sum(frame.reused for frame in inductor_dedup.report().frames))
    """
    assert [processes.last_line(processes.python(code, folder=tmp_path)) for _ in "12"] == [0, 2]


@pytest.mark.skipif(TORCH >= (2, 11), reason="for a torch that is too old")
def test_an_old_torch_warns_once_and_traces(program):
    with pytest.warns(inductor_dedup.FallbackWarning, match="traces fell back") as caught:
        start = program("model = lambda x: x.sin()").start(strict=False)
    assert (len(caught), start.counts, list(start.report.fallbacks)) == (1, (1, 0), ["traces"])
