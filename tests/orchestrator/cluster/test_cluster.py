"""Faults on a cluster of real Ray nodes on loopback. The tests share it, and run the stand-in session."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

from benchmarks.loopback_cluster import loopback_cluster
from tests.orchestrator.sweeps import until

SIX = [{"method": "woq", "bits": [2, 3, 4, 5, 6, 8]}]
PINNED = {"device": "cpu", "gpus": 1}


@pytest.fixture(scope="module")
def shared_cluster():
    with loopback_cluster() as cluster:
        cluster.add_node(num_cpus=2, num_gpus=2, resources={"accelerator_type:A100": 1})
        yield cluster


@pytest.fixture
def cluster(shared_cluster, sweep, monkeypatch):
    """A head and one node with two logical GPUs, which runs find through RAY_ADDRESS."""
    monkeypatch.setenv("RAY_ADDRESS", shared_cluster.address)
    sweep.change(resources=PINNED)
    yield shared_cluster
    for node in shared_cluster.nodes[1:]:
        shared_cluster.kill_node(node)
    until(lambda: sum(node["Alive"] for node in state(shared_cluster).node_table()) == 2)


def state(cluster):
    return cluster._cluster.global_state


def free_gpus(cluster):
    return sum(node.get("GPU", 0) for node in state(cluster).available_resources_per_node().values())


def test_crashes_hangs_and_lack_of_memory_fail_their_trials_and_no_others(cluster, sweep):
    sweep.change(methods=SIX, resources=PINNED | {"retries": 1, "timeout": "3s"})
    sweep.script({"run 2": "crash", "run 3": "oom", "run 4": "hang", "run 5": "raise"})
    sweep.run(expect=1)
    rows = sweep.by_bits()
    assert {bits: (row["status"], row["attempts"]) for bits, row in rows.items()} == {
        2: ("failed", 2),
        3: ("failed", 2),
        4: ("failed", 1),
        5: ("failed", 1),
        6: ("ok", 1),
        8: ("ok", 1),
        32: ("ok", 1),
    }
    assert rows[2]["error"].startswith("the worker died: its process ended abruptly")
    assert rows[3]["error"] == "out of memory: tried to allocate 9 GiB (2 attempts)"
    assert rows[4]["error"].startswith("timed out after 3.0 s")
    assert len({event["pid"] for event in sweep.events("run 3")}) == 2
    assert "last words of the worker" in next(sweep.results.glob("logs/*.log")).read_text()
    until(lambda: not psutil.pid_exists(sweep.events("run 4")[0]["pid"]) and free_gpus(cluster) == 2)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_gpus_go_back_as_the_queue_drains(cluster, sweep):
    sweep.script({"run 4": "gate"})
    process = sweep.start()
    (first,) = until(lambda: sweep.events("run 4"))
    until(lambda: len(sweep.rows()) == 2 and free_gpus(cluster) == 1)
    os.kill(first["pid"], signal.SIGKILL)
    until(lambda: len(sweep.events("run 4")) == 2)
    sweep.open_gate()
    sweep.finish(process)
    assert (sweep.by_bits()[4]["status"], sweep.by_bits()[4]["attempts"]) == ("ok", 2)
    assert all("py_modules_files" in event["code"] for event in sweep.events())


def test_a_new_node_gets_work_and_its_loss_costs_no_row(cluster, sweep):
    sweep.change(methods=SIX)
    sweep.script({"run": "gate"})
    process = sweep.start()
    until(lambda: len(sweep.events()) == 2)
    until(
        lambda: any(
            actor["State"] == "PENDING_CREATION" for actor in state(cluster).actor_table(None).values()
        )
    )
    node = cluster.add_node(num_gpus=1)
    lost = until(lambda: sweep.events()[2:])[0]
    cluster.kill_node(node)
    sweep.open_gate()
    sweep.finish(process)
    assert [row["status"] for row in sweep.by_bits().values()] == ["ok"] * 7
    assert [row["trial_id"] for row in sweep.rows() if row["attempts"] > 1] == [lost["trial_id"]]


@pytest.mark.slow
def test_two_runs_share_a_results_folder(cluster, sweep):
    sweep.change(methods=SIX)
    sweep.script({"run": "gate"})
    runs = [sweep.start("--workers", "1"), sweep.start("--workers", "1")]
    until(lambda: len(sweep.events()) == 2)
    sweep.open_gate()
    for process in runs:
        sweep.finish(process)
    assert list(pd.read_parquet(sweep.results / "trials").groupby("run_id").size()) == [7, 7]
    assert sorted(pd.read_csv(sweep.results / "reports" / "model.tsv", sep="\t").bits) == [
        2,
        3,
        4,
        5,
        6,
        8,
        32,
    ]


@pytest.mark.slow
def test_after_kill_9_at_any_moment_the_same_command_runs_exactly_the_missing(cluster, sweep):
    sweep.script({"run": 0.02})
    sweep.change(
        methods=[{"method": "woq", "bits": [2, 3, 4, 5, 6, 7, 8], "clip": [n / 100 for n in range(40)]}]
    )
    for delay in (0.0, 0.013, 0.1, 0.27, 0.41, None):
        stored, since = {row["trial_id"] for row in sweep.rows()}, time.time()
        process = sweep.start()
        until(lambda since=since: [event for event in sweep.events() if event["at"] > since])
        if delay is None:
            sweep.finish(process)
        else:
            time.sleep(delay)
            process.kill()
            until(lambda: free_gpus(cluster) == 2)
        assert not stored & {event["trial_id"] for event in sweep.events() if event["at"] > since}
        assert len(pd.read_parquet(sweep.results / "trials")) == len(sweep.rows())
    assert len(sweep.rows()) == len({row["trial_id"] for row in sweep.rows()}) == 281


@pytest.mark.slow
def test_a_request_that_no_node_meets_exits_or_waits_for_one(cluster, sweep):
    sweep.change(resources=PINNED | {"accelerator_type": "H100", "gpus": 0.5})
    message = sweep.run(expect=2)
    assert "needs 0.5 H100 GPU" in message
    assert "2 GPUs (A100)" in message
    process = sweep.start("--wait")
    until(lambda: "waiting: a worker needs" in process.output())
    node = cluster.add_node(num_gpus=1, resources={"accelerator_type:H100": 1})
    sweep.finish(process)
    assert {row["node"] for row in sweep.rows()} == {f"{socket.gethostname()}/{node.node_id[:8]}"}


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
@pytest.mark.slow
def test_a_node_without_the_model_or_with_other_libraries_is_named(cluster, sweep):
    # This path is the model only where the current folder is the sweep's: in the driver, and on one node.
    sweep.change(models=["/proc/self/cwd/model"], methods=SIX)
    assert "cannot see the folder /proc/self/cwd/model" in sweep.run(expect=2)
    (sweep.folder / "site/torchao-9.9.dist-info").mkdir(parents=True)
    (sweep.folder / "site/torchao-9.9.dist-info/METADATA").write_text("Name: torchao\nVersion: 9.9\n")
    node = cluster.add_node(cwd=sweep.folder, env={"PYTHONPATH": str(sweep.folder / "site")}, num_gpus=1)
    said = sweep.run()
    assert f"{node.node_id[:8]} has torch" in said
    assert {(row["status"], row["torchao_version"]) for row in sweep.by_bits().values()} == {("ok", "9.9")}
    sweep.run()
    assert len(sweep.events()) == 7


@pytest.mark.slow
def test_a_broken_gpu_is_named_and_the_others_do_the_work(cluster, sweep):
    sweep.change(methods=SIX)
    sweep.script({"run": "gate"})
    node = cluster.add_node(env={"STANDIN_BROKEN": "1"}, num_gpus=1)
    process = sweep.start()
    until(lambda: f"{node.node_id[:8]} cannot start: torch cannot use the GPU" in process.output())
    sweep.open_gate()
    sweep.finish(process)
    assert [row["status"] for row in sweep.rows()] == ["ok"] * 7


@pytest.mark.slow
def test_a_search_is_spread_over_workers_and_outlives_one(cluster, sweep):
    sweep.change(methods=[{"method": "comb", "function": "all", "bits": 4}], calibration="./other.txt")
    sweep.change(search={"screen": None}, resources=PINNED | {"gpus": 0.5, "retries": 0})
    sweep.script({"race": 0.3, "race erf": "crash"})
    sweep.run("--workers", "2", expect=1)
    statuses = {row["function"]: row["status"] for row in sweep.rows()}
    assert (len(sweep.rows()), statuses["erf"]) == (20, "failed")
    assert {name for name, status in statuses.items() if status == "ok"} in ({None, "asinh"}, {None, "atan"})
    assert len({event["pid"] for event in sweep.events("race")}) >= 2
    assert all(row["shared_timing"] for row in sweep.rows() if row["status"] == "ok")


@pytest.mark.slow
def test_a_sibling_that_kills_its_worker_takes_no_other_trial_with_it(cluster, sweep):
    sweep.change(
        methods=[{"method": "comb", "function": ["sin", "cos", "tan"], "bits": 4}], resources={"retries": 0}
    )
    sweep.script({"run sin": "crash"})
    sweep.run("--workers", "1", expect=1)
    assert [len(event["siblings"]) for event in sweep.events("run sin")] == [2, 0]
    assert [row["function"] for row in sweep.rows() if row["status"] != "ok"] == ["sin"]


def test_a_wrong_token_or_a_dead_address_exits_2(cluster, sweep):
    assert "RAY_AUTH_TOKEN" in sweep.run(expect=2, env={"RAY_AUTH_TOKEN": "0" * 64})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in sweep.run(
            "--address", f"127.0.0.1:{unused.getsockname()[1]}", expect=2
        )


def test_a_plug_in_reaches_a_node_that_lacks_it(cluster, sweep, llama_dir):
    site = sweep.folder / "site"
    (site / "mine-1.dist-info").mkdir(parents=True)
    (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (site / "mine-1.dist-info/entry_points.txt").write_text("[quantsweep.methods]\nmine = my_method:Mine\n")
    (site / "my_method.py").write_text(
        "from quant.methods.woq import Woq\n"
        "class Mine(Woq):\n"
        "    version = '1'\n    supported_bits = (4,)\n    settings = ()\n    calibrated = False\n"
    )
    sweep.change(models=[str(llama_dir)], methods=["mine", {"method": "woq", "bits": 4}], eval={"window": 64})
    command = [sys.executable, "-m", "orchestrator.cli", "run", sweep.path, "--workers", "1", "--json"]
    done = subprocess.run(
        command, cwd=sweep.folder, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    scores = {row["method"]: row["perplexity"] for row in json.loads(done.stdout)["rows"]}
    assert scores["mine"] == scores["woq"] != scores["base"]
