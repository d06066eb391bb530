"""Runs that start a private Ray."""

import ipaddress
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from orchestrator import run_sweep
from orchestrator.cluster.janitor import has_ended
from orchestrator.query.status import run_statuses
from tests.orchestrator.sweeps import until

SIX = [{"method": "woq", "bits": [2, 3, 4, 5, 6, 8]}]
PINNED = {"device": "cpu", "gpus": 1}


def test_trials_run_side_by_side_on_four_logical_gpus_and_never_two_on_one(sweep):
    sweep.change(
        methods=[{"method": "woq", "bits": [2, 3, 4, 5, 6, 7, 8], "clip": [0, 0.01]}], resources=PINNED
    )
    sweep.script({"run": "gate"})
    process = sweep.start("--workers", "4")
    until(lambda: len(sweep.events()) == 4)
    assert sorted(event["gpu"] for event in sweep.events()) == ["0", "1", "2", "3"]
    sweep.open_gate()
    sweep.finish(process)
    events = {event["trial_id"]: event for event in sweep.events()}
    assert len({(event["pid"], event["gpu"]) for event in events.values()}) == 4
    assert all(row["gpu_id"] == events[row["trial_id"]]["gpu"] for row in sweep.rows())
    spans = sorted((row["gpu_id"], events[row["trial_id"]]["at"], row["eval_s"]) for row in sweep.rows())
    assert len(spans) == 15
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_a_real_sweep_is_quiet_and_a_trial_scores_the_same_alone(sweep, llama_dir, gpt2_dir):
    methods = [
        {"method": "woq", "bits": [4, 8]},
        {"method": "comb", "function": ["sin", "asinh", "log"], "bits": 4},
    ]
    sweep.change(
        models=[str(llama_dir), str(gpt2_dir)], methods=methods, eval={"window": 64, "max_tokens": 256}
    )
    command = [sys.executable, "-m", "orchestrator.cli", "run", sweep.path, "--results", sweep.results]
    done = subprocess.run([*command, "--workers", "2"], capture_output=True, text=True, check=True)
    said = done.stderr.splitlines()
    assert [bool(re.search(r": ok, .*/12 done", line)) for line in said] == [False] * 2 + [True] * 12, said
    assert "12 ok; 0 reused" in done.stdout
    assert (sweep.results / "reports" / "llama.tsv").exists()

    together = pd.read_parquet(sweep.results / "trials").set_index("trial_id")
    (alone,) = run_sweep(
        sweep.path, sweep.folder / "alone", in_process=True, only="model=gpt2,function=log"
    ).itertuples()
    row = together.loc[alone.trial_id]
    assert row.peak_mem_alloc_mb == alone.peak_mem_alloc_mb
    assert (row.perplexity, row.kl_divergence) == pytest.approx(
        (alone.perplexity, alone.kl_divergence), rel=1e-5
    )


@pytest.mark.parametrize(
    "number, group",
    [
        (signal.SIGINT, True),
        pytest.param(signal.SIGTERM, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "sigterm", "sigterm-to-all", "kill-9"],
)
def test_a_signal_keeps_the_rows_and_leaves_no_process(sweep, number, group):
    sweep.change(methods=SIX, resources={"retries": 0})
    sweep.script({"run 4": "hang"})
    process = sweep.start("--workers", "1")
    until(lambda: sweep.events("run 4") and len(sweep.rows()) == 3)
    (status,) = until(
        lambda: [s for s in run_statuses(sweep.results) if s.running and s.running[0].call == "run"]
    )
    assert status.state == "running"
    ours = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if group else os.kill)(process.pid, number)
    if number == signal.SIGKILL:
        process.wait()
        until(lambda: all(map(has_ended, ours)), 10)
    else:
        assert "3 of 7 rows are stored" in sweep.finish(process, expect=130)
        assert [child for child in ours if not has_ended(child)] == []
        assert len(pd.read_csv(sweep.results / "reports" / "model.tsv", sep="\t")) == 3
    assert run_statuses(sweep.results)[0].state == ("killed" if number == signal.SIGKILL else "interrupted")
    assert list(pd.read_parquet(sweep.results / "trials").status) == ["ok"] * 3
    sweep.script({})
    sweep.execute()
    assert [event["name"] for event in sweep.events()[4:]] == ["run 4", "run 5", "run 6", "run 8"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("program", ["gcs_server", "raylet"])
def test_a_signal_while_ray_starts_leaves_no_process(sweep, number, program):
    process = sweep.start()
    driver = psutil.Process(process.pid)
    until(lambda: any(not has_ended(child) and child.name() == program for child in driver.children()))
    ours = driver.children(recursive=True)
    process.send_signal(number)
    sweep.finish(process, expect=130)
    assert [child for child in ours if not has_ended(child)] == []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_ray_binds_and_connects_on_loopback_only(sweep):
    trace = sweep.folder / "trace"
    # The head asks for cloud metadata, if it does, as it starts; the pause leaves it the time to.
    sweep.script({"run base": 3.0})
    sweep.run(
        "--workers", "1", prefix=["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", trace]
    )
    calls = re.findall(r'(bind|connect)\(.*?_port=htons\((\d+)\).*?"([0-9a-f.:]+)"', trace.read_text())
    assert {call for call, _, _ in calls} == {"bind", "connect"}
    addresses = [
        (call, port, ipaddress.ip_address(text.removeprefix("::ffff:"))) for call, port, text in calls
    ]
    assert [entry for entry in addresses if not entry[2].is_loopback] == []


def test_a_device_that_torch_cannot_use_is_an_error_not_a_cpu_run(sweep):
    assert "cannot start: torch cannot use the GPU" in sweep.run(expect=2, env={"STANDIN_BROKEN": "1"})
    assert sweep.rows() == []


@pytest.mark.slow
def test_two_runs_from_one_python_process_leave_its_environment_alone(sweep):
    import ray

    before = dict(os.environ)
    sweep.execute(in_process=False, only="bits=4")
    sweep.execute(in_process=False)
    assert sorted(sweep.by_bits()) == [4, 8, 32]
    assert dict(os.environ) == before
    assert not ray.is_initialized()


@pytest.mark.slow
def test_a_busy_worker_tells_its_phase_and_keeps_its_tasks_on_one_thread(sweep, cli):
    sweep.script({"run 4": "gate"})
    process = sweep.start("--workers", "1")
    until(lambda: sweep.events("run 4"))
    until(lambda: "quantize 3/14" in cli("status", "--results", sweep.results).out, 30)
    sweep.open_gate()
    sweep.finish(process)
    assert [event["same_thread"] for event in sweep.events()] == [True] * 3
