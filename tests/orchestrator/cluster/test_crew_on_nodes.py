"""`auto` with real sessions on two Ray nodes, which share no folder with each other or with the driver."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest

from benchmarks.loopback_cluster import loopback_cluster
from quant.export.receipt import read_receipt
from tests.llama_cpp import tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.orchestrator.sweeps import until


def weights(folder):
    (name,) = read_receipt(Path(folder)).weights
    return Path(folder, name).read_bytes()


def log():
    return "".join(path.read_text() for path in Path("results/logs").glob("*.log"))


def kill_the_forecasts_worker():
    def worker():
        beats = "".join(path.read_text() for path in Path("results/logs").glob("*.json"))
        return re.search(r'"call":"forecast".*?"pid":(\d+)', beats)

    os.kill(int(until(worker, seconds=240)[1]), signal.SIGKILL)


@pytest.mark.parametrize("kill", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_export_holds_what_was_scored_and_is_what_one_worker_makes(tmp_path, monkeypatch, kill):
    model = tiny_gguf_model(tmp_path / "tiny", dtype="bfloat16", num_hidden_layers=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
    monkeypatch.setattr("orchestrator.run.monitor._BEAT_SECONDS", 0.0)
    command = "auto", model, "--effort", "low", "--answers", "2"

    def cache(name):
        monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / name))

    with loopback_cluster() as cluster:
        for name in ("one", "other"):
            cluster.add_node(num_cpus=1, env={"QUANTSWEEP_CACHE": str(tmp_path / name)})
        cache("driver")
        if kill:
            threading.Thread(target=kill_the_forecasts_worker, daemon=True).start()
        done = quantsweep(*command, "--out", "shared", "--address", cluster.address)
        assert done.code == 0 and "Quantizing" not in done.err, done.err
        cache("later")
        trial_id = read_receipt(Path("shared")).trial_id
        again = quantsweep("export", trial_id, "again", "--address", cluster.address)
        assert again.code == 0 and "Quantizing" not in again.err, again.err
    assert "helped for" in log() and ("it runs again" in log()) == kill
    assert not (tmp_path / "driver/statistics").exists()

    cache("alone")
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    assert quantsweep(*command, "--out", "alone-out", "--in-process", "--results", "alone-results").code == 0
    assert weights("shared") == weights("again") == weights("alone-out")
