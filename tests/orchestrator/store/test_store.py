import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.report import write_reports
from orchestrator.store import RunWriter, StoreError, load_results, read_manifests, read_rows
from orchestrator.store.files import safe_name
from orchestrator.store.schema import FORMAT_KEY, FORMAT_VERSION, SCHEMA
from orchestrator.store.writer import ROWS_PER_FILE
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run

# Adds rows until it has the number asked for, and prints each key once `add` has returned.
ADDING = """
import sys
from orchestrator.store import RunWriter
results, run, amount = sys.argv[1:]
with RunWriter(results, run) as writer:
    for index in range(int(amount)):
        writer.add({"trial_key": f"{run}-{index}", "model": "m", "window_kl": [0.5] * 50})
        print(f"{run}-{index}", flush=True)
"""


def adding(results, run, amount):
    command = [sys.executable, "-c", ADDING, str(results), run, str(amount)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_row_is_readable_by_plain_pandas_once_added_even_after_a_failed_first(tmp_path):
    with RunWriter(tmp_path, "r") as writer:
        writer.add({"model": "007", "status": "failed", "error": "no file \udcff"})
        assert pd.read_parquet(tmp_path / "trials")["error"].tolist() == ["no file \\udcff"]
        writer.add(row(model="007", perplexity=21.5))
        frame = pd.read_parquet(tmp_path / "trials")
    assert frame["model"].tolist() == ["007", "007"]
    assert frame["run_id"].tolist() == ["r", "r"]
    assert frame["perplexity"].isna().tolist() == [True, False]
    assert frame["perplexity"][1] == 21.5


def test_a_folder_without_a_store_reads_as_empty_and_is_not_made(tmp_path):
    assert read_rows(tmp_path / "none", ["model"]).shape == (0, 1)
    assert read_manifests(tmp_path / "none") == []
    assert not (tmp_path / "none").exists()


def test_a_full_file_is_never_written_again(tmp_path):
    with RunWriter(tmp_path, "r") as writer:
        writer.add_many({"bits": index} for index in range(ROWS_PER_FILE))
        (full,) = (tmp_path / "trials").iterdir()
        inode = full.stat().st_ino
        writer.add({"bits": -1})
    assert full.stat().st_ino == inode
    assert sorted(pq.read_metadata(path).num_rows for path in full.parent.iterdir()) == [1, ROWS_PER_FILE]


def test_a_folder_has_nothing_to_compact(tmp_path):
    store_run(tmp_path, [row()])
    before = snapshot(tmp_path)
    done = quantsweep("compact", "--results", tmp_path)
    assert (done.code, "nothing to join" in done.out, snapshot(tmp_path)) == (0, True, before)
    assert "there are no results" in quantsweep("compact", "--results", tmp_path / "mistyped").err


def test_mistakes_of_the_caller_are_not_swallowed(tmp_path):
    with RunWriter(tmp_path, "r") as writer:
        writer.add(row())
        with pytest.raises(KeyError, match="perplexty"):
            writer.add({"perplexty": 1.0})
    with pytest.raises(ValueError, match="modle"):
        read_rows(tmp_path, filter=pc.field("modle") == "m")


def test_two_runs_share_a_folder_while_it_is_read(tmp_path):
    with adding(tmp_path, "a", 150) as first, adding(tmp_path, "b", 150) as second:
        counts = []
        while first.poll() is None or second.poll() is None:
            counts.append(read_rows(tmp_path, ["trial_key", "window_kl"]).num_rows)
            if counts[-1]:
                plain = pd.read_parquet(tmp_path / "trials")["trial_key"]
                assert plain.is_unique and len(plain) >= counts[-1]
    assert counts == sorted(counts)  # a file that was caught half written would lower a count
    assert any(0 < count < 300 for count in counts)
    keys = pd.read_parquet(tmp_path / "trials")["trial_key"]
    assert sorted(keys) == sorted(f"{run}-{index}" for run in "ab" for index in range(150))


def test_kill_9_at_any_moment_keeps_every_row_that_was_added(tmp_path):
    moments, added = random.Random(0), set()
    for run in "abcdef":
        with adding(tmp_path, run, 10_000) as writer:
            added.add(writer.stdout.readline().strip())
            time.sleep(moments.random() * 0.05)
            writer.send_signal(signal.SIGKILL)
            added.update(line.strip() for line in writer.stdout if line.endswith("\n"))
        stored = pd.read_parquet(tmp_path / "trials")["trial_key"]
        assert added <= set(stored) and stored.is_unique


def test_a_kill_between_the_write_and_the_rename_leaves_nothing_in_the_way(tmp_path):
    store_run(tmp_path, [row()])
    dying = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n" + ADDING
    assert subprocess.run([sys.executable, "-c", dying, tmp_path, "b", "1"]).returncode == -9
    assert len(list((tmp_path / "trials").iterdir())) == 2
    assert len(pd.read_parquet(tmp_path / "trials")) == len(load_results(tmp_path)) == 1


def test_a_full_disk_is_named_and_costs_no_stored_row(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with RunWriter(tmp_path, "r") as writer:
        writer.add(row(bits=4))
        before = snapshot(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(StoreError, match=r"trials/.*the disk is full"):
            patch.setattr(os, "fsync", full)
            writer.add(row(bits=5))
        assert snapshot(tmp_path) == before
        writer.add(row(bits=6))
    assert load_results(tmp_path)["bits"].tolist() == [4, 6]


@contextmanager
def as_ordinary_user():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_folder_is_refused_at_once_and_can_still_be_read():
    with tempfile.TemporaryDirectory() as name:
        results = Path(name)
        store_run(results, [row()])
        assert len(load_results(results)) == 1
        for folder in (results / "trials", results):
            folder.chmod(0o555)
        with as_ordinary_user():
            with pytest.raises(StoreError, match=f"{results}/trials: the folder is read-only"):
                RunWriter(results, "r").__enter__()
            with pytest.raises(StoreError, match=f"{results}/reports: the folder is read-only"):
                write_reports(results)
            assert len(load_results(results)) == 1


def flip_a_score(path):
    """The file still parses, and would give another number."""
    column = pq.read_metadata(path).row_group(0).column(SCHEMA.names.index("perplexity"))
    content = bytearray(path.read_bytes())
    content[column.data_page_offset - 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(b""),
        lambda path: pd.DataFrame({"other": [1]}).to_parquet(path),
        flip_a_score,
    ],
    ids=["cut short", "empty", "foreign", "one bit"],
)
def test_a_damaged_file_is_named_once_and_the_rest_loads(tmp_path, caplog, damage):
    store_run(tmp_path, [row(bits=4)])
    (path,) = (tmp_path / "trials").iterdir()
    store_run(tmp_path, [row(bits=8)], night=1)
    damage(path)
    before = snapshot(tmp_path / "trials")
    assert load_results(tmp_path)["bits"].tolist() == [8]
    write_reports(tmp_path)
    assert [str(path) in record.getMessage() for record in caplog.records] == [True]
    assert snapshot(tmp_path / "trials") == before


def test_a_damaged_manifest_is_named_and_the_rest_are_in_order(tmp_path, caplog):
    runs = [store_run(tmp_path, [row()], night) for night in (2, 0, 1)]
    (tmp_path / "runs" / f"{runs[2].run_id}.json").write_text("{")
    assert read_manifests(tmp_path) == [runs[1], runs[0]]
    assert runs[2].run_id in caplog.text


def test_a_newer_format_is_refused_for_reading_and_writing(tmp_path):
    run = store_run(tmp_path, [row()])
    newer = read_rows(tmp_path).replace_schema_metadata({FORMAT_KEY: str(FORMAT_VERSION + 1)})
    pq.write_table(newer, tmp_path / "trials" / f"f{999 - FORMAT_VERSION}-later.parquet")
    record = run.model_copy(update={"format_version": FORMAT_VERSION + 1})
    (tmp_path / "runs" / "later.json").write_text(record.model_dump_json())
    for attempt in (load_results, read_manifests, lambda results: RunWriter(results, "r").__enter__()):
        with pytest.raises(StoreError, match=f"later.* is in results format {FORMAT_VERSION + 1}.*upgrade"):
            attempt(tmp_path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_still_opens(tmp_path, version):
    results = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "results")
    (old,) = {pq.read_schema(path).remove_metadata() for path in (results / "trials").iterdir()}
    assert all(SCHEMA.field(field.name).type == field.type for field in old)
    assert version < FORMAT_VERSION or old.names == SCHEMA.names, "a new column needs a new format"

    frame = load_results(results, bulky=True).set_index("bits")
    assert frame["status"].to_dict() == {32: "ok", 4: "ok", 3: "failed"}
    assert frame.loc[4, "kl_divergence"] == 0.64 and len(frame.loc[4, "window_kl"]) == 8
    assert [len(run.rows) for run in read_manifests(results)] == [3]
    store_run(results, [row(bits=8)], night=1)
    write_reports(results)
    assert pd.read_csv(results / "reports" / "m.tsv", sep="\t")["bits"].tolist() == [4, 8, 32]


def test_format_1_opens_whole_alone_and_beside_new_rows(tmp_path):
    results = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "results")
    (path,) = (results / "trials").iterdir()
    written = pq.read_table(path)
    assert read_rows(results, written.column_names).to_pylist() == written.to_pylist()
    assert pd.read_parquet(results / "trials").shape == written.shape

    store_run(results, [row(bits=8, notes="A note.", streamed=True, load_s=1.5)], night=1)
    for frame in (load_results(results, bulky=True), pd.read_parquet(results / "trials")):
        assert list(frame.columns) == SCHEMA.names
        frame = frame.set_index("bits")
        assert frame.loc[8, ["notes", "streamed", "load_s"]].tolist() == ["A note.", True, 1.5]
        assert frame.loc[4, ["notes", "streamed", "load_s", "logits_dtype", "kl_noise"]].isna().all()
        assert frame.loc[4, "kl_divergence"] == 0.64


@given(st.text(), st.text())
def test_any_label_is_one_visible_name_of_its_own(label, other):
    name = safe_name(label)
    assert Path(name).name == name and name[0] not in ".-=+" and len(name.encode()) < 200
    assert (name == safe_name(other)) == (label == other)


@pytest.mark.parametrize("filter", [None, pc.field("model") == "m"])
@pytest.mark.parametrize("columns", [None, ["kernel"], ["window_kl", "model"]])
def test_columns_that_an_older_file_lacks_are_null(tmp_path, filter, columns):
    store_run(tmp_path, [row(kernel="plain")])
    older = read_rows(tmp_path).drop_columns(["kernel", "window_kl"])
    pq.write_table(older, tmp_path / "trials" / "older.parquet")
    table = read_rows(tmp_path, columns, filter)
    assert table.num_rows == 2 and table.column_names == (columns or SCHEMA.names)
    assert table["kernel" if columns is None else columns[0]].null_count == 1
