import json
import math

import numpy as np
import pytest

from orchestrator.query.compare import compare_runs
from orchestrator.store import read_manifests, write_manifest
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run

USUAL = {"perplexity": 100.0, "peak_mem_alloc_mb": 100.0, "time_ms": 100.0, "wer": 0.1}


def compared(results, before, after, again=None, spec=None):
    first = store_run(results, [row(**USUAL | before)])
    second = store_run(results, [row(**USUAL | after)], night=1, kind="nightly", spec=spec)
    if again:
        store_run(results, [row(**USUAL | again)], night=1.1, kind="recheck")
    return compare_runs(results, read_manifests(results), first, second)


def verdicts(comparison):
    return {c.column: c.verdict for c in comparison.changes if c.verdict != "within tolerance"}


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({}, {}),
        ({"perplexity": 100.5, "wer": 0.105, "peak_mem_alloc_mb": 105.0, "time_ms": 120.0}, {}),
        ({"perplexity": 100.6}, {"perplexity": "regression"}),
        ({"perplexity": 99.0}, {"perplexity": "improvement"}),
        ({"wer": 0.106}, {"wer": "regression"}),
        ({"peak_mem_alloc_mb": 110.0}, {"peak_mem_alloc_mb": "regression"}),
        ({"time_ms": 150.0}, {"time_ms": "unconfirmed"}),
        ({"time_ms": 150.0, "threads": 1}, {}),
        ({"time_ms": 150.0, "perplexity": 101.0, "device_name": "Other"}, {"perplexity": "regression"}),
        ({"perplexity": 150.0, "text": "other"}, {"perplexity": "unchecked"}),
        ({"status": "failed"}, {"status": "regression"}),
        ({"status": "collapsed"}, {"status": "regression"}),
        ({"status": "skipped"}, {"status": "regression"}),
        ({"status": "pruned"}, {"status": "changed"}),
    ],
)
def test_what_counts_as_a_regression(tmp_path, after, expected):
    comparison = compared(tmp_path, {}, after)
    assert comparison.matched == 1 and verdicts(comparison) == expected


def test_a_mended_trial_is_an_improvement(tmp_path):
    assert verdicts(compared(tmp_path, {"status": "failed"}, {})) == {"status": "improvement"}


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ({}, {}, "regression"),
        ({"time_ms_iqr": 5.0, "yardstick_ms": 1.1}, {"time_ms_iqr": 5.0, "yardstick_ms": 0.5}, "regression"),
        ({}, {"time_ms": 105.0}, "noise"),
        ({"time_ms_iqr": 40.0}, {}, "noise"),
        ({}, {"time_ms_iqr": 40.0}, "noise"),
        ({"yardstick_ms": 1.4}, {"yardstick_ms": 1.4}, "noise"),
        ({}, {"threads": 1}, "unconfirmed"),
    ],
)
def test_time_needs_two_clear_measurements(tmp_path, first, second, verdict):
    slow = {"time_ms": 150.0, "yardstick_ms": 1.0}
    comparison = compared(tmp_path, {"yardstick_ms": 1.0}, slow | first, slow | second)
    assert verdicts(comparison) == {"time_ms": verdict}


def test_the_specs_tolerances_apply(tmp_path):
    after = {"perplexity": 101.0, "peak_mem_alloc_mb": 101.0}
    comparison = compared(tmp_path, {}, after, spec={"tolerances": {"perplexity": 0.02, "memory": 0.001}})
    assert verdicts(comparison) == {"peak_mem_alloc_mb": "regression"}


def test_a_wide_standard_error_is_shown_but_does_not_gate(tmp_path):
    gaps = np.array([0.5, -0.48] * 4)
    before = {"window_nll": [math.log(100)] * 8}
    after = {"window_nll": list(math.log(100) + gaps), "perplexity": 100 * math.exp(0.01)}
    (change,) = compared(tmp_path, before, after).regressions
    assert change.stderr == pytest.approx(after["perplexity"] * gaps.std(ddof=1) / math.sqrt(8))
    assert (
        "m on text: woq, 4 bits: perplexity 100.00 → 101.01 (+1.01%, paired standard error 19)" in change.text
    )


def test_what_differed_and_what_could_not_be_compared_are_told(tmp_path):
    comparison = compared(
        tmp_path, {}, {"checkpoint": "b", "text": "u", "torch_version": "2.1", "device_name": "Other"}
    )
    assert comparison.differences == [
        "data of text: tttttttttttt → u",
        "hardware: Test CPU → Other",
        "model content of m: aaaaaaaaaaaa → b",
        "torch: 2.0 → 2.1",
    ]
    assert [warning.split()[0] for warning in comparison.warnings] == ["quality", "time"]


def test_reused_new_dropped_and_lost_rows(tmp_path):
    first = store_run(tmp_path, [row(bits=4), row(bits=5)])
    second = store_run(tmp_path, [row(bits=6)], night=1)
    second.rows += [first.rows[0], first.rows[0].model_copy(update={"trial_key": "lost"})]
    write_manifest(tmp_path, second)
    comparison = compare_runs(tmp_path, [first, second], first, second)
    assert comparison.matched == 1
    assert (comparison.only_before, comparison.only_after) == (
        ["m on text: woq, 5 bits"],
        ["m on text: woq, 6 bits"],
    )
    assert comparison.warnings == [f"1 row of {second.run_id} cannot be read from the store"]


def test_the_commands_choose_runs(tmp_path):
    def compare(*names):
        done = quantsweep("compare", *names, "--results", tmp_path, "--json")
        return done.code, done.out and [json.loads(done.out)[side][6:8] for side in ("before", "after")]

    store_run(tmp_path, [row(perplexity=100.0)])
    assert compare() == (2, "")
    for night in (1, 2):
        store_run(tmp_path, [row(perplexity=100 + 0.4 * night)], night)
    store_run(tmp_path, [row()], 3, state="interrupted")
    assert compare() == (0, ["02", "03"])
    assert compare("20250101", "latest") == (3, ["01", "03"])
    assert compare("2025") == compare("nope") == compare("baseline", "latest") == (2, "")
    assert "did not finish" in quantsweep("accept", "20250104", "--results", tmp_path).err
    assert quantsweep("accept", "20250101", "--results", tmp_path).code == 0
    assert compare() == (3, ["01", "03"])
    assert compare("20250102") == (0, ["01", "02"])
    store_run(tmp_path, [row(window=64)], 4)
    assert compare()[0] == 2  # nothing in common is not a pass
