"""Configs that need more shared memory than the GPU has, as winners and as rivals."""

import json
import warnings

import pytest
import torch
import triton
from cases import STATIC
from support import restart, square

import inductor_dedup
from inductor_dedup import FallbackWarning, testing


def run(device, stages, K):
    """A new run in which more stages are faster; 8 fit only if `K` is small."""
    restart()
    tuned = triton.autotune([triton.Config({}, num_stages=s) for s in stages], key=[])(square)

    def fn(a):
        out = a.new_empty(64, 64, dtype=torch.float32)
        tuned[(1,)](a, out, 512, K)
        return out

    with testing.record(timing=lambda kernel, config: 1 / config["num_stages"]) as seen:
        got = torch.compile(fn, **STATIC)(torch.ones(64, 512, device=device).half())
    assert got.unique().tolist() == [512]
    return len(seen.benchmarks), seen.launches[-1].config["num_stages"]


@pytest.fixture(params=["here", "in workers"])
def anywhere(request):
    if request.param == "in workers":
        request.getfixturevalue("workers")


def test_a_winner_that_no_longer_fits_is_tuned_afresh(anywhere, root, device):
    inductor_dedup.install(tuning="key")
    assert run(device, (2, 3, 8), K=32) == (3, 8)
    assert run(device, (2, 3, 8), K=256) == (2, 3)
    assert run(device, (2, 3, 8), K=256) == (0, 3)  # and only once
    assert run(device, (2, 3, 8), K=64) == (0, 8)  # the record still stands
    assert inductor_dedup.report().fallbacks == {}


def test_a_winner_edited_to_one_that_does_not_fit(anywhere, root, device):
    assert run(device, (2, 3, 8), K=256) == (2, 3)
    (path,) = root.glob("tunings/*/*.json")
    record = json.loads(path.read_text())
    path.write_text(edited := json.dumps({**record, "winner": {"num_stages": 8}}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run(device, (2, 3, 8), K=256)[1] == 3
    (warning,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert str(path) in warning and "num_stages=8" in warning and path.read_text() == edited
    inductor_dedup.install(records="pin")
    with pytest.raises(Exception, match=r"cannot pin square: its winner, num_stages=8.*shared mem"):
        run(device, (2, 3, 8), K=256)


def test_the_one_config_that_fits_can_be_pinned(anywhere, root, device):
    assert run(device, (2, 8), K=256) == (0, 2)
    inductor_dedup.install(records="pin")
    assert run(device, (2, 8), K=256) == (0, 2)
