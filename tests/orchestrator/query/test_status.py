"""`status` opens only the files of the runs that it shows."""

import json

from orchestrator.store import RunWriter, write_manifest
from orchestrator.store.run_log import Heartbeat, RunLog
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run


def shown(results, *arguments):
    done = quantsweep("status", "--results", results, "--json", *arguments)
    assert done.code == 0, done.err
    return [(run["run_id"], len(run["trials"])) for run in json.loads(done.out)]


def test_older_runs_are_not_read_unless_they_run_or_lend_rows(tmp_path, caplog):
    runs = [store_run(tmp_path, [row(bits=2 + n)], n, state="done" if n else "running") for n in range(5)]
    RunLog(tmp_path, runs[0].run_id).beat(Heartbeat())
    runs[4].rows += runs[1].rows
    write_manifest(tmp_path, runs[4])
    for path in tmp_path.glob(f"*/*{runs[2].run_id}*"):
        path.write_text("a reader would warn of this")
    assert shown(tmp_path, "--last", 2) == [(runs[0].run_id, 1), (runs[3].run_id, 1), (runs[4].run_id, 2)]
    assert not caplog.records


def test_an_old_run_is_found_by_name_and_in_a_renamed_file(tmp_path):
    runs = [store_run(tmp_path, [row()], n, state="error" if n else "done") for n in range(8)]
    next(tmp_path.glob(f"trials/*{runs[0].run_id}*")).rename(tmp_path / "trials" / "compacted.parquet")
    with RunWriter(tmp_path, runs[0].run_id) as writer:
        writer.add(row(bits=8))
    assert shown(tmp_path, "20250101") == shown(tmp_path, "latest") == [(runs[0].run_id, 2)]
    assert shown(tmp_path, "last") == [(runs[7].run_id, 1)]
    assert "fits 8 runs" in quantsweep("status", "2025", "--results", tmp_path).err
