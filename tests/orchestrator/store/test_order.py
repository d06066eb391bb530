"""Runs keep the order in which they were made, whatever the clocks say."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import load_results
from orchestrator.store import read_manifests, read_rows
from orchestrator.store.manifest import newest_manifests
from orchestrator.store.order import in_order, new_run_id, turn_of
from tests.orchestrator.clocks import HOUR, YEAR, clock_off_by
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import FIRST_NIGHT, row, store_run

RELEASED = Path(__file__).parents[2] / "release/fixtures/sweep/results"


def test_every_reader_takes_the_last_run_for_the_newest(sweep):
    made = []
    for error in (YEAR, HOUR, timedelta(0), -YEAR):
        with clock_off_by(error):
            made.append(sweep.execute(force=True))
        assert abs(made[-1].started_at - error - datetime.now(UTC)) < HOUR / 2
    ids = [run.run_id for run in made]
    assert [run.run_id for run in read_manifests(sweep.results)] == ids
    assert [run.run_id for run in newest_manifests(sweep.results)] == ids[::-1]
    assert list(load_results(sweep.results, latest=False).run_id.unique()) == ids
    assert set(load_results(sweep.results).run_id) == {ids[-1]}

    def asked(*command):
        return json.loads(quantsweep(*command, "--results", sweep.results, "--json").out)

    assert [run["run_id"] for run in asked("status")] == ids
    assert asked("best")[0]["best"]["run_id"] == ids[-1]
    assert [asked("compare")[side] for side in ("before", "after")] == ids[-2:]
    assert {reused.run_id for reused in sweep.execute().rows} == {ids[-1]}


def test_a_checkpoint_that_comes_back_is_shown_although_another_has_later_times(sweep):
    config = sweep.folder / "model/config.json"
    first = config.read_text()
    sweep.execute()
    (fingerprint,) = set(load_results(sweep.results).model_fingerprint)
    config.write_text(first + " ")
    with clock_off_by(YEAR):
        sweep.execute()
    config.write_text(first)
    sweep.execute()
    assert len(sweep.events("run")) == 6
    assert set(load_results(sweep.results).model_fingerprint) == {fingerprint}


def test_runs_of_a_release_keep_the_order_of_their_times_and_new_ones_follow(sweep):
    shutil.copytree(RELEASED, sweep.results)
    records = [json.loads(path.read_text()) for path in RELEASED.glob("runs/*.json")]
    old = [record["run_id"] for record in sorted(records, key=lambda record: record["started_at"])]
    rows = read_rows(sweep.results, ["run_id", "created_at"])
    assert in_order(rows).equals(rows.sort_by("created_at"))
    with clock_off_by(-30 * YEAR):
        new = sweep.execute()
    assert [run.run_id for run in read_manifests(sweep.results)] == [*old, new.run_id]


def test_merged_folders_fall_into_the_order_of_their_times(tmp_path):
    long = [store_run(tmp_path / "a", [row(kl=1.0)], night) for night in (0, 1, 3)]
    short = [store_run(tmp_path / "b", [row(kl=kl)], night) for night, kl in ((2, 2.0), (4, 4.0))]
    assert quantsweep("merge", tmp_path / "b", "--results", tmp_path / "a").code == 0
    assert read_manifests(tmp_path / "a") == [*long[:2], short[0], long[2], short[1]]
    assert list(load_results(tmp_path / "a").kl_divergence) == [4.0]


@pytest.mark.parametrize(
    ("names", "second"),
    [
        ([], "20250101-020000"),
        (["20241231-235959-a"], "20250101-020000"),
        (["20250101-020000-ffffff"], "20250101-020001"),
        (["20251231-235959-a", "20259999-000000-a", "notes"], "20260101-000000"),
    ],
)
def test_an_id_holds_the_time_unless_a_run_is_there_already(tmp_path, names, second):
    (tmp_path / "runs").mkdir()
    for name in names:
        (tmp_path / "runs" / f"{name}.json").write_text("damaged")
    assert new_run_id(tmp_path, FIRST_NIGHT + timedelta(seconds=0.5)).rpartition("-")[0] == second


IDS = ["20250101-020000-a", "20250101-020000-b", "20250101-020002-a", "import-1", "20250199-020000-a"]


@given(st.lists(st.tuples(st.sampled_from(IDS), st.integers(-4, 8))))
def test_tables_and_single_rows_have_one_order(pairs):
    rows = [{"run_id": run, "created_at": FIRST_NIGHT + timedelta(seconds=n / 2)} for run, n in pairs]
    schema = pa.schema([("run_id", pa.string()), ("created_at", pa.timestamp("us", tz="UTC"))])
    assert in_order(pa.Table.from_pylist(rows, schema)).to_pylist() == sorted(rows, key=turn_of)
