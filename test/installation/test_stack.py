"""The `stack` stage, seen in the page faults of calls made at every depth beneath a compile."""

import resource
import sys

import pytest
import torch

import inductor_dedup

CALLS = 200


def page_faults_of_calls(depth):
    def leaf():
        pass

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        leaf()
    here = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
    return max(here, page_faults_of_calls(depth - 1)) if depth else here


@pytest.mark.skipif(not (3, 11) <= sys.version_info < (3, 14), reason="frames are kept otherwise")
@pytest.mark.parametrize("disable", [(), "stack"], ids=str)
def test_no_call_beneath_a_compile_maps_memory(disable):
    def backend(gm, inputs):
        worst.append(page_faults_of_calls(600))
        return gm

    worst = []
    inductor_dedup.install(strict=True, disable=disable)
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
    assert (worst[0] >= CALLS) == bool(disable)
