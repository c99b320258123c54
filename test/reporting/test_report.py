"""The report, as a table and as JSON."""

import dataclasses
import json
from xml.etree import ElementTree

from cases import CASES
from expecttest import assert_expected_inline
from support import restart, run_case

import inductor_dedup
from inductor_dedup import FrameReport


def test_table(device, installed):
    for name in ("two_single_config_autotuners", "factory_copies", "reset_or_restore"):
        run_case(CASES[name](device))
    report = inductor_dedup.report()
    costs = dict(zip(("scale", "halve_and_shift", "accumulate"), (0.5, 0.25, 2), strict=True))
    steady = dataclasses.replace(
        report,
        kernels=tuple(dataclasses.replace(k, seconds=costs[k.name]) for k in report.kernels),
        cold_start={"dynamo": 1, "inductor": 0.01, "tuning": 3},
        avoided={"definitions": report.avoided["definitions"]},
        advice={},
        frames=(
            FrameReport("step", "/job/train.py:7", 1.5, 2, 2, 1, {"miss": 2}, "n == 3", "print"),
            FrameReport("forward", "/lib/loss.py:9", uncompiled_because="it has little to fuse"),
        ),
    )
    assert_expected_inline(
        str(steady),
        """\
Cold start: 4.0 s. Largest cost: tuning compiled kernels, 3.0 s.

part                     seconds  share
tuning compiled kernels      3.0    75%
Dynamo                       1.0    25%

Dynamo met 1 frame: 2 compiles, 2 graphs, 1 graph break. AOTAutograd's cache: 2 miss.

frame  seconds  compiles  cache   where and why
step       1.5         2  2 miss  job/train.py:7
                                  compiled again: n == 3
                                  graph break: print

kernel           seconds  call sites  graphs  definitions  analyses  tunings  binaries  kept apart by
accumulate           2.0           2       1            2         1        1         2  reset_to_zero: ('total'), unset; restore_value: unset, ('total')
scale                0.5           2       1            2         2        0         2  BLOCK: 64, 256
halve_and_shift      0.2           4       1            1         1        0         1

Avoided: 3 definitions.
forward at lib/loss.py:9 is uncompiled: it has little to fuse.""",
    )


def test_a_notebook_gets_tables_and_no_markup_from_a_kernel(device, installed):
    run_case(CASES["two_single_config_autotuners"](device))
    report = dataclasses.replace(
        inductor_dedup.report(), cold_start={"dynamo": 1.0}, fallbacks={"define": "<b>&"}
    )
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    parts, _, kernels = page.findall("table")
    assert "Dynamo" in [row[0].text for row in parts]
    assert [cell.text for cell in kernels[1]][2:] == [*"212202", "BLOCK: 64, 256"]
    assert page[-1].text == "define fell back to stock: <b>&"


def test_json(device, installed):
    run_case(CASES["many_partitions"](device))
    data = json.loads(inductor_dedup.report().to_json())
    assert data == inductor_dedup.report().to_dict()
    (kernel,) = data.pop("kernels")
    assert "cases.py:" in kernel.pop("location")
    assert len(kernel.pop("fingerprint")) == 16
    assert [binary["won"] for binary in kernel.pop("binaries")] == [True]
    assert min(data.pop("seconds").values()) > 0
    assert 0 < kernel.pop("seconds") < sum(data.pop("cold_start").values())
    assert data.pop("avoided")["analyses"] > 0 and set(data.pop("advice")) <= {"cache"}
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
        "eager_because": None,
    }
    assert set(data.pop("stages").values()) - {"needless"} == {"on"}
    assert [(frame["compiles"], frame["graphs"]) for frame in data.pop("frames")] == [(2, 2)]
    assert data.pop("provisional") == data.pop("hazards") == data.pop("layers") == {}
    assert data.pop("layers_kept_apart") == {"split: it cannot be captured in a CUDA graph": 10}
    assert data == {"version": 1, "graphs_compiled": 2, "graphs_from_cache": 0, "fallbacks": {}}


def test_kernels_that_share_a_name_get_a_row_each(device, installed):
    run_case(CASES["same_name_other_body"](device))
    report = inductor_dedup.report()
    assert [(k.name, k.call_sites) for k in report.kernels] == [("apply", 2), ("apply", 1)]
    assert len({line[:13] for line in str(report).splitlines() if line.startswith("apply #")}) == 2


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
