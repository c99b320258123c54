"""The gate can fail: for an error, for a missing gradient, and for another layout."""

import math
from collections import Counter

import pytest
import torch

from inductor_dedup import testing
from verify.calls import recording_calls
from verify.cases import EVERY_CASE, TASKS, Case
from verify.verdicts import Sample, faults

STOCK = Sample({"(output)": 0.01, "weight": 0.02}, Counter(), pieces=0)


@pytest.mark.parametrize(
    ("errors", "failed"),
    [
        ({"(output)": 0.02, "weight": 0.0}, []),
        ({"(output)": 0.01, "weight": 0.041}, ["weight"]),
        ({"(output)": math.nan, "weight": 0.02}, ["(output)"]),
        ({"(output)": 0.01}, ["weight"]),
    ],
    ids=["twice stock's", "more", "nan", "no gradient"],
)
def test_errors(errors, failed):
    found = faults(STOCK, Sample(errors, Counter(), pieces=0))
    assert [line.partition(":")[0] for line in found] == failed


@pytest.mark.parametrize(("error", "count"), [(3e-5, 0), (3e-4, 1)])
def test_a_loss_that_stock_has_right_by_chance(error, count):
    stock, ours = (Sample({"(loss)": each}, Counter(), pieces=0) for each in (1e-6, error))
    assert len(faults(stock, ours)) == count


def test_a_matmul_that_is_given_other_strides(device):
    def sample(x):
        with testing.record(), recording_calls() as calls:
            torch.compile(torch.mm, dynamic=False)(x, torch.ones(16, 16, device=device))
        return Sample({}, calls, pieces=0)

    x = torch.ones(16, 16, device=device)
    assert faults(sample(x), sample(x)) == []
    columns, rows = faults(sample(x), sample(x.t()))
    assert rows.startswith("aten.mm.out(float32[16, 16][16, 1],") and "1 with stock, 0" in rows
    assert columns.startswith("aten.mm.out(float32[16, 16][1, 16],")


def test_it_covers_twelve_architectures_and_every_task():
    assert len({case.model for case in EVERY_CASE}) >= 12
    assert {case.task for case in EVERY_CASE} == set(TASKS)
    with pytest.raises(ValueError, match="is not of the form MODEL/"):
        Case.parse("llama/training")


@pytest.mark.parametrize(
    ("stocks", "ours", "expected"),
    [(0, 0, ["old", "again"]), (0, 1, ["old", "again"]), (1, 0, ["old", "again"]), (1, 1, ["old"])],
)
def test_a_frame_may_be_traced_again_only_if_stock_cannot_cache_it(stocks, ours, expected):
    stock = Sample({}, Counter(), 0, uncacheable=stocks)
    sample = Sample({}, Counter(), 0, uncacheable=ours, stale=("old",), retraced=("again",))
    assert faults(stock, sample) == expected
