"""What a long trial shows while it runs, and where its time went afterwards."""

import json
import threading

import pytest

from orchestrator.query.status import run_statuses
from orchestrator.run import monitor
from orchestrator.store import read_manifests
from tests.orchestrator.sweeps import until


def phases(sweep):
    runs = run_statuses(sweep.results) if read_manifests(sweep.results) else []
    return [task.progress for run in runs for task in run.running]


def test_in_process_a_long_trial_gets_lines_in_a_log_and_the_next_does_not_inherit_its_phase(
    sweep, monkeypatch, capsys
):
    monkeypatch.setattr(monitor, "_LINE_SECONDS", 0.5)
    sweep.change(methods=[{"method": "woq", "bits": 4}])
    sweep.script({"run base": "gate", "run 4": 1.5})

    def open_once_shown():
        try:
            until(lambda: phases(sweep) == ["quantize 3/14"], 20)
        finally:
            sweep.open_gate()

    watcher = threading.Thread(target=open_once_shown)
    watcher.start()
    sweep.execute()
    watcher.join()
    assert [event["name"] for event in sweep.events()] == ["run base", "run 4"]
    lines = [line for line in capsys.readouterr().err.splitlines() if "running for" in line]
    assert {(" base:" in line, line.endswith(", quantize 3/14")) for line in lines} == {
        (True, True),
        (False, False),
    }
    assert all(event["same_thread"] for event in sweep.events())


def test_the_run_shows_notes_and_status_shows_each_phase_once(sweep, cli):
    sweep.script({"run 4": "note"})
    sweep.execute()
    assert (
        "note on woq, 4 bits: It was timed eagerly." in cli("run", sweep.path, "--results", sweep.results).out
    )
    times = cli("status", "last", "--results", sweep.results).out.partition("time of")[2]
    (line,) = [line for line in times.splitlines() if "4-bit (streamed)" in line]
    assert " ".join(line.split()[6:16]) == "2.0 s 3.0 s 4.0 s 5.0 s 6.0 s"
    trials = json.loads(cli("status", "last", "--json", "--results", sweep.results).out)[0]["trials"]
    assert [trial["calibration_s"] for trial in trials if trial["bits"] == 4] == [4.0]


@pytest.mark.parametrize("gpus, passed", [(1, {}), (0.5, {"device_share": 0.5})])
def test_a_session_is_told_its_share_only_of_a_shared_gpu(sweep, fake_gpus, gpus, passed):
    fake_gpus("0, GPU-aa, H100, 81559, Disabled")
    sweep.change(resources={"gpus": gpus})
    sweep.execute()
    assert [event["share"] for event in sweep.events()] == [passed] * 3
