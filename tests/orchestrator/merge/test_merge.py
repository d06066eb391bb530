import math
import shutil
from pathlib import Path

import pandas as pd

from orchestrator.store import RunWriter, read_manifests, read_rows
from orchestrator.store.nightly_state import editing, read_state
from orchestrator.store.run_log import RunLog
from orchestrator.store.schema import TABLE_COLUMNS
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import FIRST_NIGHT, row, store_run


def merge(results, *sources):
    """Merges twice, and checks that the second time changes nothing."""
    done = quantsweep("merge", *sources, "--results", results)
    before = {path: path.stat().st_mtime_ns for path in results.rglob("[!.]*.*")}
    assert quantsweep("merge", *sources, "--results", results).code == done.code
    assert before == {path: path.stat().st_mtime_ns for path in results.rglob("[!.]*.*")}
    return done


def rows(*folders):
    return sorted(repr(each) for folder in folders for each in read_rows(folder).to_pylist())


def test_both_formats_and_a_run_that_went_on_are_joined(tmp_path):
    old, live, results = Path(__file__).parents[1] / "store/format-1", tmp_path / "live", tmp_path / "all"
    run = store_run(live, [], night=3, state="running")
    log = RunLog(live, run.run_id)
    with RunWriter(live, run.run_id) as writer:
        for bits in (4, 8):
            writer.add(row(bits=bits, kl_p99=math.nan))
            log.note(f"{bits} bits")
            log.flush()
            assert merge(results, old, live).code == 0
    store_run(live, [], night=3)
    assert merge(results, live).code == 0
    assert rows(results) == rows(old, live)
    assert len(pd.read_parquet(results / "trials")) == len(rows(results))
    assert read_manifests(results) == read_manifests(old) + read_manifests(live)
    assert [path.read_bytes() for path in results.glob("logs/*")] == [log.path.read()]


def test_a_table_is_kept_once_and_another_of_its_name_is_renamed(tmp_path):
    for folder, name, perplexity in [("a", "t.csv", 9), ("b", "same.csv", 9), ("b", "t.csv", 7)]:
        values = f"0.5,4,0,d,woq,m,fixed,1,1,{perplexity},1,0"
        (tmp_path / name).write_text(",".join(TABLE_COLUMNS) + f"\n{values}\n")
        assert quantsweep("import", tmp_path / name, "--results", tmp_path / folder).code == 0
    assert merge(tmp_path / "a", tmp_path / "b").code == 0
    found = read_rows(tmp_path / "a").to_pylist()
    assert {(r["imported_from"], r["perplexity"]) for r in found} == {("t.csv", 9), ("t-2.csv", 7)}
    assert len(found) == 2


def test_what_cannot_be_reconciled_is_named_and_ours_is_kept(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for folder, night in ((ours, 1), (theirs, 2)):
        store_run(folder, [row(kl=night, created_at=FIRST_NIGHT)])
        with editing(folder, "s") as state:
            state.baseline = store_run(folder, [row()], night).run_id
        (folder / "searches").mkdir()
        (folder / "searches/r.jsonl").write_text(f"{night}\n")
    shutil.copytree(ours, tmp_path / "copy")
    (theirs / "trials/broken.parquet").write_text("no rows")
    done = merge(ours, theirs)
    assert done.code == 1
    assert all(text in done.out for text in ("have other values", "broken.parquet", "quantsweep accept"))
    assert read_rows(ours).sort_by("created_at")["kl_divergence"].to_pylist() == [1, 0.64, 0.64]
    assert sorted(path.read_text() for path in ours.glob("searches/*")) == ["1\n", "2\n"]
    assert merge(tmp_path / "new", tmp_path / "copy").code == 0
    assert read_state(ours, "s").baseline == read_state(tmp_path / "new", "s").baseline == "20250102-020000-s"
