"""Results on a real S3 server. `test_bucket.py` runs these in a network namespace with only loopback."""

import asyncio
import itertools
import json
import secrets
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks.plain_reads import FAULTS, read_beside_drivers
from benchmarks.s3_server import BUCKET, s3_server
from orchestrator import load_results, run_sweep
from orchestrator.store import RunWriter, StoreError, lease, objects, read_manifests, read_rows
from orchestrator.store.location import locate
from orchestrator.store.nightly_state import editing, night_lock, read_state
from orchestrator.store.objects import ObjectStore
from orchestrator.store.patience import Patience
from orchestrator.store.schema import SCHEMA, TABLE_COLUMNS, as_parquet
from orchestrator.store.writer import compact_rows, new_file_name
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
    return lambda folder: [
        key.partition(f"/{folder}/")[2] for key in server.files.find(f"{results}/{folder}")
    ]


def bits(results):
    return sorted(read_rows(results, ["bits"])["bits"].to_pylist())


def plain_bits(results):
    return sorted(pd.read_parquet(f"{results}/trials")["bits"])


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
    stored = load_results(results, latest=False, bulky=True)
    assert sweep("compact").out.startswith("Wrote 3 objects in place of ")
    assert (len(names("trials")), len(names("logs")), len(plain_bits(results))) == (3, 3, 7)
    assert load_results(results, latest=False, bulky=True).to_json(date_format="iso") == stored.to_json(
        date_format="iso"
    )
    assert json.loads(sweep("compact", "--json").out) == {"written": 0, "deleted": 0, "damaged": 0}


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


def test_runs_only_add_to_what_a_plain_reader_sees(results, server, monkeypatch):
    """After each request, it finds every object that it could have listed before, unchanged, and each row once."""

    def watched(real):
        def request(*call):
            real(*call)
            found = server.files.find(f"{results}/trials", detail=True)
            now = {
                (key, facts["ETag"]) for key, facts in found.items() if key.rpartition("/")[2][0] not in "._"
            }
            assert seen <= now
            seen.update(now)
            assert plain_bits(results) == bits(results) == list(range(len(now)))

        return request

    seen, killed = set(), RunWriter(results, "killed")
    for width in (0, 1):
        killed.add({"bits": width})
    monkeypatch.setattr("orchestrator.store.writer.ROWS_PER_FILE", 3)
    monkeypatch.setattr(ObjectStore, "put", watched(ObjectStore.put))
    monkeypatch.setattr(ObjectStore, "delete", watched(ObjectStore.delete))
    with RunWriter(results, "r") as adding:
        for width in range(2, 7):
            adding.add({"bits": width})
    adding.add({"bits": 7})  # as a run does with a row that came while it was being interrupted
    assert len(seen) == 8


def test_plain_pandas_reads_beside_two_drivers(results, tmp_path):
    counts = read_beside_drivers(tmp_path / "drivers", results, reads=12)
    assert [counts[fault] for fault in FAULTS] == [0, 0, 0] and counts["rows"] >= 2


def test_our_reader_needs_one_request_for_a_sealed_file_however_many_its_parts(results, server, monkeypatch):
    with RunWriter(results, "r") as adding:
        for width in range(20):
            adding.add({"bits": width})
    calls, real = [], server.files._call_s3

    async def counted(method, *arguments, **options):
        answer = await real(method, *arguments, **options)
        calls.append(method)
        return answer

    monkeypatch.setattr(server.files, "_call_s3", counted)
    assert bits(results) == list(range(20)) and calls.count("get_object") == 1
    assert sum(map(len, ObjectStore("s3").list_top(f"{results[5:]}/trials"))) == 3


def test_the_parts_that_release_2d144a4_left_are_read_and_compacted(results, names, server):
    """One of its runs was killed while it wrote, and another in the middle of its compaction."""
    writing, ending = (new_file_name(run).removesuffix(".parquet") for run in "ab")
    left = {
        f"{writing}.first000002": [1, 2],
        f"{writing}.000003": [3],
        f"{ending}.000002": [5],
        ending: [4, 5],
    }
    for name, widths in left.items():
        table = pa.Table.from_pylist([{"bits": width} for width in widths], SCHEMA)
        server.files.pipe_file(f"{results}/trials/{name}.parquet", as_parquet(table))
    assert bits(results) == [1, 2, 3, 4, 5]
    assert quantsweep("compact", "--results", results).code == 0
    assert bits(results) == plain_bits(results) == [1, 2, 3, 4, 5] and len(names("trials")) == 2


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
                compact_rows(place)
                break
            except Killed:
                pass
        stored = bits(place)
        assert stored in (added, [*added, added[-1] + 1])
        compact_rows(place)
        assert bits(place) == sorted(pd.read_parquet(f"{place}/trials")["bits"]) == stored
        assert len(server.files.find(f"{place}/trials")) == 2
    assert (
        requests == 12
    )  # a probe and its removal, 2 parts, their copy, 2 compacted files, and 5 objects deleted


def test_a_compaction_may_run_under_a_writer_and_a_reader(results, names):
    with RunWriter(results, "slow") as adding:
        for width in range(1, 7):
            adding.add({"bits": width})
            (listed,) = (locate(results) / "trials").files(".parquet")
            content = listed.read()
            compact_rows(results)
            assert (listed.read(), len(names("trials"))) == (content, 1)
    assert bits(results) == plain_bits(results) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("windows", [8, 500_000])
def test_a_reader_follows_a_copy_that_a_compaction_moves(results, windows):
    store_run(results, [row(window_kl=np.random.default_rng(0).random(windows).tolist())])
    (listed,) = (locate(results) / "trials").files(".parquet")
    content = listed.read()
    assert compact_rows(results).deleted == 2
    with listed.open() as file:
        assert file.read() == content


def test_a_damaged_part_is_named_and_is_not_compacted_away(results, names, server, caplog):
    store_run(results, [row(bits=8)])
    with RunWriter(results, "r") as adding:
        adding.add(row(bits=3))
        adding.add(row(bits=4))
        damaged = names("trials")[-1]
        server.files.pipe_file(f"{results}/trials/{damaged}", b"no rows")
    assert bits(results) == [8] and damaged in caplog.text
    assert quantsweep("compact", "--results", results).code == 1 and damaged in names("trials")
    server.files.rm_file(f"{results}/trials/{damaged}")
    assert bits(results) == [3, 8]


@pytest.mark.parametrize("index", [0, 1, 2], ids=["copy", "first part", "second part"])
def test_a_compaction_mends_a_sealed_file_from_what_is_whole(results, names, server, caplog, index):
    with RunWriter(results, "r") as adding:
        adding.add(row(bits=3))
        adding.add(row(bits=4))
    damaged = names("trials")[index]
    server.files.pipe_file(f"{results}/trials/{damaged}", b"no rows")
    assert (bits(results), damaged in caplog.text) == (([3, 4], False) if index else ([], True))
    assert quantsweep("compact", "--results", results).code == 0
    assert bits(results) == plain_bits(results) == [3, 4] and len(names("trials")) == 1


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

    async def fail(*arguments, **options):
        raise OSError(5, "We encountered an internal error")

    monkeypatch.setattr(server.files, "_cat_file", fail)
    for read in (lambda: read_rows(results, filter=filter), lambda: read_manifests(results)):
        with pytest.raises(StoreError, match=f"cannot read {results}/.*internal error"):
            read()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_BUCKET_TIMEOUT", "2")
    monkeypatch.setitem(objects._PATIENCE, "s3", Patience())


def test_a_server_that_never_answers_is_announced_and_given_up(
    results, server, impatient, monkeypatch, caplog
):
    store_run(results, [row()])
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        patch.setattr(ObjectStore, "_files", type(server.files)(endpoint_url=address))
        done = quantsweep("status", "--results", results)
        assert (done.code, "its server has not answered for 2 s" in done.err) == (2, True)
        assert caplog.text.count(f"Still waiting for the server to list {results}/") == 1
        began = time.monotonic()
        with pytest.raises(StoreError, match=r"cannot write .* has not answered"):
            (locate(results) / "heartbeat").write(b"")
        assert time.monotonic() - began < 1.5  # what tidies up does not wait as long again
    assert bits(results) == [4]


def test_a_slow_request_is_awaited_while_the_server_answers_others(results, server, impatient, monkeypatch):
    store_run(results, [row()])
    real = server.files._ls

    async def slow(*arguments, **options):
        await asyncio.sleep(3)
        return await real(*arguments, **options)

    monkeypatch.setattr(server.files, "_ls", slow)
    assert bits(results) == [4]


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_timeout_that_is_no_time_is_refused(results, monkeypatch, seconds):
    monkeypatch.setenv("QUANTSWEEP_BUCKET_TIMEOUT", seconds)
    done = quantsweep("status", "--results", results)
    assert (done.code, "set it to a number of seconds above 0" in done.err) == (2, True)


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
