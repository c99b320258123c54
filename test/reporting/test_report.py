"""The report, as a table and as JSON."""

import json
import re

from cases import CASES
from expecttest import assert_expected_inline
from support import restart, run_case

import inductor_dedup


def test_table(device, installed):
    for name in ("two_single_config_autotuners", "factory_copies", "reset_or_restore"):
        run_case(CASES[name](device))
    table, seconds = str(inductor_dedup.report()).rsplit("\n", 1)
    assert re.fullmatch(
        r"Seconds: trace \S+, analyse \S+, define \S+, compile \S+, tune \S+", seconds
    )
    assert_expected_inline(
        table,
        """\
kernel           call sites  graphs  definitions  analyses  tunings  binaries  kept apart by
scale                     2       1            2         2        0         2  BLOCK: 64, 256
halve_and_shift           4       1            1         1        0         1
accumulate                2       1            2         1        1         2  reset_to_zero: ('total'), unset; restore_value: unset, ('total')""",
    )


def test_json(device, installed):
    run_case(CASES["many_partitions"](device))
    data = json.loads(inductor_dedup.report().to_json())
    assert data == inductor_dedup.report().to_dict()
    (kernel,) = data.pop("kernels")
    assert "cases.py:" in kernel.pop("location")
    assert len(kernel.pop("fingerprint")) == 16
    assert [binary["won"] for binary in kernel.pop("binaries")] == [True]
    assert min(data.pop("seconds").values()) > 0
    assert kernel.pop("analyses") in (1, 2)  # by whether this torch folds the size in
    assert kernel == {
        "name": "scale",
        "call_sites": 12,
        "graphs": 2,
        "definitions": 2,
        "tunings": 0,
        "kept_apart_by": {},
        "unique_because": None,
        "eager": False,
    }
    assert set(data.pop("stages").values()) - {"needless"} == {"on"}
    assert data.pop("hazards") == {}
    assert data == {"version": 1, "graphs_compiled": 2, "graphs_from_cache": 0, "fallbacks": {}}


def test_kernels_that_share_a_name_get_a_row_each(device, installed):
    run_case(CASES["same_name_other_body"](device))
    report = inductor_dedup.report()
    assert [(k.name, k.call_sites) for k in report.kernels] == [("apply", 2), ("apply", 1)]
    assert len({line.split("  ")[0] for line in str(report).splitlines()[1:3]}) == 2


def test_a_graph_from_the_cache_is_noted(device, installed):
    run_case(CASES["factory_copies"](device))
    inductor_dedup.report(clear=True)
    restart()
    run_case(CASES["factory_copies"](device))
    report = inductor_dedup.report()
    assert (report.graphs_compiled, report.graphs_from_cache) == (0, 1)
    assert "1 graph came from Inductor's cache" in str(report)


def test_before_install():
    assert_expected_inline(
        str(inductor_dedup.report()),
        """\
No user-defined Triton kernel has been compiled.
inductor_dedup is not installed.""",
    )
