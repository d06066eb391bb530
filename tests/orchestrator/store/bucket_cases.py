"""Results on a real S3 server. `test_bucket.py` runs these in a network namespace with only loopback."""

import itertools
import json
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

from benchmarks.s3_server import BUCKET, s3_server
from orchestrator import load_results, run_sweep
from orchestrator.store import RunWriter, StoreError, lease, read_manifests, read_rows
from orchestrator.store.location import locate
from orchestrator.store.nightly_state import editing, night_lock, read_state
from orchestrator.store.objects import ObjectStore
from orchestrator.store.schema import TABLE_COLUMNS
from quant import load_quantized
from tests.orchestrator.command import quantsweep
from tests.orchestrator.nightly.tiny_sweep import Sweep as TinySweep
from tests.orchestrator.rows import row, store_run
from tests.orchestrator.sweeps import until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def results(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTSWEEP_WEBHOOK_URL", raising=False)
    yield f"s3://{BUCKET}/{secrets.token_hex(4)}/results"
    assert not Path("s3:").exists() and not Path("results").exists()


@pytest.fixture
def names(server, results):
    return lambda folder: [key.rpartition("/")[2] for key in server.files.find(f"{results}/{folder}")]


def bits(results):
    return sorted(read_rows(results, ["bits"])["bits"].to_pylist())


def test_every_command_works_from_a_bucket(results, names, server, tmp_path, llama_dir, text_file):
    sweep = TinySweep(tmp_path, llama_dir, text_file)
    sweep.results = results
    frame = run_sweep(sweep.spec, results, in_process=True)
    assert sorted(frame["bits"]) == [4, 8, 32] and set(frame["status"]) == {"ok"}
    assert json.loads(sweep("plan", sweep.spec, "--json").out)["stored"] == 3
    assert f"3 reused. Reports are in {results}/reports" in sweep("run", sweep.spec, "--in-process").out

    night = sweep.night()
    assert (night.code, f"no regression against {frame['run_id'][0]}" in night.out) == (0, True)
    assert sweep("compare").code == sweep("accept", "latest").code == 0
    assert read_state(results, "s").baseline == read_manifests(results)[-1].run_id

    (pick,) = json.loads(sweep("best", "--max-bits", 6, "--json").out)
    assert pick["export_command"].endswith(f"--results {results}")
    assert sweep("export", pick["export_command"].split()[2], tmp_path / "out").code == 0
    assert load_quantized(tmp_path / "out").config.model_type == "llama"

    (tmp_path / "t.csv").write_text(",".join(TABLE_COLUMNS) + "\n0.5,4,0,d,woq,m,fixed,1,1,9,1,0\n")
    assert sweep("import", "t.csv").code == 0 and "already imported" in sweep("import", "t.csv").out
    assert json.loads(sweep("report", "--json").out)[-1] == f"{results}/reports/index.html"
    assert server.files.info(f"{results}/reports/tiny.html")["ContentType"] == "text/html"
    assert len(pd.read_parquet(f"{results}/trials")) == len(load_results(results, latest=False)) == 7
    assert (len(names("trials")), len(names("logs"))) == (3, 3)


def test_two_drivers_share_a_bucket_that_is_read_meanwhile(results, names, server, sweep):
    sweep.results = results
    sweep.script({"run 8": "gate"})
    sweep.change(methods=[{"method": "woq", "bits": 8}])
    first = sweep.start("--in-process")
    until(lambda: sweep.events("run 8") and "pid" in quantsweep("status", "--results", results).out)
    (status,) = json.loads(quantsweep("status", "--results", results, "--json").out)
    assert (status["state"], status["log"]) == ("running", f"{results}/logs/{status['run_id']}.*.log")
    part, line = status["trials"][0]["log"].rsplit(":", 1)
    assert status["trials"][0]["trial_id"] in server.files.read_text(part).splitlines()[int(line) - 1]
    assert pd.read_parquet(f"{results}/trials")["bits"].tolist() == [32]

    sweep.change(methods=[{"method": "woq", "bits": 4}])
    assert "2 trials, 1 stored" in sweep.run("--in-process")
    sweep.open_gate()
    sweep.finish(first)
    assert bits(results) == sorted(pd.read_parquet(f"{results}/trials")["bits"]) == [4, 8, 32]
    assert names("logs") == [f"{run.run_id}.log" for run in read_manifests(results)]
    assert server.files.read_text(f"{results}/logs/{status['run_id']}.log").count(": attempt 1") >= 2
    assert sorted(pd.read_csv(f"{results}/reports/model.tsv", sep="\t")["bits"]) == [4, 8, 32]


def test_a_search_resumes_from_its_journal_in_parts(results, names, sweep):
    sweep.results = results
    sweep.change(methods=[{"method": "comb", "bits": 4, "function": ["asinh", "atan", "log"]}], search={})
    sweep.change(calibration={"path": "./other.txt"})
    first = sweep.execute()
    asked = len(sweep.events("race"))
    assert asked and names("searches") == [f"{first.run_id}.jsonl"]
    for name in names("trials"):
        (locate(results) / "trials").discard(name)
    sweep.execute(fresh_since=first.started_at)
    assert len(sweep.events("race")) == asked


def test_no_file_of_rows_is_written_twice(results, names, monkeypatch):
    keys, put = [], ObjectStore.put
    monkeypatch.setattr(ObjectStore, "put", lambda *call: keys.append(call[1]) or put(*call))
    with RunWriter(results, "r") as writer:
        for width in (2, 3, 4):
            writer.add(row(bits=width))
            assert pd.read_parquet(f"{results}/trials")["bits"].tolist() == list(range(2, width + 1))
    assert len(set(keys)) == len(keys) and len(names("trials")) == 1
    writer.add(row(bits=5))  # as a run does with a row that came while it was being interrupted
    assert bits(results) == [2, 3, 4, 5]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("arrives", [False, True])
def test_a_death_at_any_request_loses_and_doubles_nothing(results, server, monkeypatch, arrives):
    def dying(real):
        def request(*call):
            with turn:
                if (left := next(countdown)) > 0 or (left == 0 and arrives):
                    real(*call)
            if left <= 0:
                raise Killed

        return request

    turn = threading.Lock()
    for requests in itertools.count(3):
        place, added, countdown = f"{results}/{requests}", [1, 2], itertools.count(requests, -1)
        killed_earlier = RunWriter(place, "a")
        for width in added:
            killed_earlier.add({"bits": width})
        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "put", dying(ObjectStore.put))
            patch.setattr(ObjectStore, "delete", dying(ObjectStore.delete))
            try:
                with RunWriter(place, "b") as writer:
                    for width in (3, 4):
                        writer.add({"bits": width})
                        added.append(width)
                break
            except Killed:
                pass
        stored = bits(place)
        assert stored in (added, [*added, added[-1] + 1])
        with RunWriter(place, "c"):
            pass
        assert bits(place) == sorted(pd.read_parquet(f"{place}/trials")["bits"]) == stored
        assert len(server.files.find(f"{place}/trials")) == 2
    assert requests == 10  # a probe and its removal, 2 parts, 2 compacted files, and 4 parts deleted


def test_another_driver_may_compact_under_a_writer_and_a_reader(results, names):
    with RunWriter(results, "slow") as writer:
        for width in range(1, 7):
            writer.add({"bits": width})
            (listed,) = (locate(results) / "trials").files(".parquet")
            content = listed.read()
            with RunWriter(results, "quick"):
                pass
            assert (listed.read(), len(names("trials"))) == (content, 1)
    assert bits(results) == pd.read_parquet(f"{results}/trials")["bits"].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_damaged_part_is_named_and_is_not_compacted_away(results, names, server, caplog):
    store_run(results, [row(bits=8)])
    with RunWriter(results, "r") as writer:
        writer.add(row(bits=3))
        writer.add(row(bits=4))
        damaged = names("trials")[-1]
        server.files.pipe_file(f"{results}/trials/{damaged}", b"no rows")
    assert bits(results) == [8] and damaged in caplog.text
    server.files.rm_file(f"{results}/trials/{damaged}")
    assert bits(results) == [3, 8]


@pytest.mark.parametrize("filter", [None, pc.field("model") == "m"])
@pytest.mark.parametrize("windows", [8, 500_000])
def test_a_fault_of_the_server_never_passes_for_damage(results, server, monkeypatch, filter, windows):
    scores = np.random.default_rng(0).random(windows).tolist()
    store_run(results, [row(window_kl=scores)])
    assert read_rows(results, ["window_kl"], filter)["window_kl"].to_pylist() == [scores]
    sizes, get = [], ObjectStore.get
    monkeypatch.setattr(ObjectStore, "get", lambda *call: sizes.append(len(got := get(*call))) or got)
    assert read_rows(results, ["bits", "kl_p99"], filter).to_pylist() == [{"bits": 4, "kl_p99": None}]
    assert sum(sizes) < 1_000_000  # the scores take 4 MB

    def fail(*arguments, **options):
        raise OSError(5, "We encountered an internal error")

    monkeypatch.setattr(server.files, "cat_file", fail)
    for read in (lambda: read_rows(results, filter=filter), lambda: read_manifests(results)):
        with pytest.raises(StoreError, match=f"cannot read {results}/.*internal error"):
            read()


def test_wrong_credentials_are_an_error_and_not_an_empty_bucket(results, server, monkeypatch):
    store_run(results, [row()])
    stranger = type(server.files)(key="nobody", secret="wrong")
    monkeypatch.setattr(ObjectStore, "_files", stranger)
    for command in ("status", "best", "report"):
        done = quantsweep(command, "--results", results)
        assert (done.code, done.err.startswith(f"error: cannot list {results}/")) == (2, True)


def test_merge_moves_results_into_a_bucket_and_back(results, tmp_path):
    released = Path(__file__).parents[2] / "release/fixtures/sweep/results"
    killed = RunWriter(results, "killed")
    for width in (3, 5):
        killed.add(row(bits=width))
    for source, destination in ((released, results), (results, tmp_path / "back")):
        assert quantsweep("merge", source, "--results", destination).code == 0
        assert "added 0 rows and 0 other files" in quantsweep("merge", source, "--results", destination).out
    assert bits(tmp_path / "back") == sorted([3, 5, *bits(released)])
    for path in (
        path for name in ("trials", "runs", "logs", "searches") for path in (released / name).iterdir()
    ):
        assert (tmp_path / "back" / path.relative_to(released)).read_bytes() == path.read_bytes()
    assert read_state(tmp_path / "back", "grid").baseline == read_state(released, "grid").baseline


def test_only_one_conditional_put_wins(results):
    key, store = f"{results.removeprefix('s3://')}/key", ObjectStore("s3")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.put_if_absent(key, b"%d" % n), range(8)))
    assert sum(won) == 1 and store.get(key) == b"%d" % won.index(True)


def test_edits_under_a_lease_do_not_undo_each_other(results, names):
    def edit(_):
        with editing(results, "s") as state:
            state.baseline = f"{state.baseline or ''}x"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(edit, range(12)))
    assert read_state(results, "s").baseline == "x" * 12 and len(names("nightly/.state.lock")) == 1


def test_a_night_steps_aside_for_a_living_one_and_outwaits_a_dead_one(results, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3.0)
    with night_lock(results, "s") as first, night_lock(results, "s") as second:
        assert not first.held_by and not first.killed and second.held_by

    with monkeypatch.context() as patch:
        patch.setattr(lease.Lease, "_renew", lambda *_: None)
        patch.setattr(lease, "LEASE_SECONDS", 1.0)
        frozen = night_lock(results, "s")
        assert not frozen.__enter__().killed
    began = time.monotonic()
    with night_lock(results, "s") as attempt:
        assert attempt.killed and time.monotonic() - began > 1
        frozen.__exit__(None, None, None)  # it wakes up, and must leave its successor's lock alone
        assert read_state(results, "s").holder.since > attempt.killed.since
        with night_lock(results, "s") as third:
            assert third.held_by


def test_a_holder_whose_lease_was_taken_writes_nothing(results, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_renew", lambda *_: None)
    with pytest.raises(StoreError, match="another process has taken it"), monkeypatch.context() as patch:
        patch.setattr(lease, "LEASE_SECONDS", 0.2)
        with editing(results, "s") as late, editing(results, "s") as successor:
            late.baseline, successor.baseline = "late", "successor"
    assert read_state(results, "s").baseline == "successor"
