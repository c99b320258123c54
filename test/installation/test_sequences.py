"""Never worse than stock: over a sequence of compiles, we are right wherever it is."""

import os

import pytest
import sequences
from processes import last_line, run_scripts
from sequences import CHOICES, draw, mistakes
from support import start_cold

# More seeds: SEQUENCES=20 pytest test_sequences.py
SEEDS = [f"{c} {n}" for n in range(int(os.environ.get("SEQUENCES", 2))) for c in CHOICES]


@pytest.mark.parametrize("seed", SEEDS)
def test_in_one_process(seed, device):
    if ours := mistakes(draw(seed), device, plug_in=True):
        start_cold()
        assert set(ours) - set(mistakes(draw(seed), device, plug_in=False)) == set()


def test_in_two_processes_that_share_a_cache(tmp_path):
    def both_parts(plug_in, seeds):
        first, second = (
            last_line(*run_scripts([sequences.__file__, tmp_path, part, plug_in, *seeds], [{}]))
            for part in ("first", "second")
        )
        return {seed: {*first[seed], *second[seed]} for seed in seeds}

    seeds = SEEDS[: len(CHOICES)]
    ours = {seed: wrong for seed, wrong in both_parts("with", seeds).items() if wrong}
    stocks = both_parts("without", list(ours)) if ours else {}
    assert [wrong for seed in ours for wrong in ours[seed] - stocks[seed]] == []
