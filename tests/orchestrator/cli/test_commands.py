import json
import subprocess
import sys

import pandas as pd
import pytest

from orchestrator import run, run_sweep
from tests.orchestrator import driver


@pytest.fixture
def standin(monkeypatch):
    monkeypatch.setattr(run, "execute", driver.execute)


def test_help_plan_status_and_functions_import_neither_ray_nor_torch(sweep):
    sweep.execute()
    where = ["--results", str(sweep.results)]
    commands = [["--help"], ["plan", str(sweep.path), *where], ["status", *where], ["functions"]]
    code = f"""
import sys
from orchestrator.cli import build_app
for arguments in {commands!r}:
    build_app()(arguments, standalone_mode=False)
    heavy = {{"ray", "torch", "transformers", *["pyarrow", "pydantic"] * ("--help" in arguments)}}
    assert not heavy & set(sys.modules), (arguments, heavy & set(sys.modules))
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_failed_trial_exits_1_and_status_shows_its_cause_and_log(sweep, cli, standin):
    sweep.script({"run 4": "raise"})
    printed = cli("run", sweep.path, "--results", sweep.results, "--in-process", expect=1)
    assert "failed: model notes woq fixed 4-bit: RuntimeError: a bug in the method" in printed.out
    assert "3 trials in" in printed.out
    assert "[3/3 done, 0 running, 1 failed]" in printed.err

    (status,) = json.loads(cli("status", "--results", sweep.results, "--json").out)
    assert (status["state"], status["planned"], status["counts"]) == ("done", 3, {"ok": 2, "failed": 1})
    place = next(trial["log"] for trial in status["trials"] if trial["status"] == "failed")
    path, line = place.rsplit(":", 1)
    with open(path) as log:
        heading, first = log.readlines()[int(line) - 1 :][:2]
    assert "4-bit: attempt 1" in heading
    assert "Traceback" in first
    assert place in cli("status", "--results", sweep.results).out
    assert "there is no run 'zzz'" in cli("status", "zzz", "--results", sweep.results, expect=2).err


def test_status_lists_reused_trials_with_the_log_of_the_run_that_measured_them(sweep, cli, standin):
    for _ in range(2):
        cli("run", sweep.path, "--results", sweep.results, "--in-process")
    first, second = json.loads(cli("status", "--results", sweep.results, "--json").out)
    assert len(first["trials"]) == 3
    assert second["trials"] == first["trials"]
    for name in ("last", "latest", second["run_id"][-6:]):
        printed = cli("status", name, "--results", sweep.results).out
        assert all(trial["log"] in printed for trial in first["trials"])


def test_plan_counts_what_is_stored_and_estimates_from_it(sweep, cli):
    def plan(*more):
        return json.loads(cli("plan", sweep.path, "--results", sweep.results, "--json", *more).out)

    assert (plan()["to_run"], plan()["worker_seconds"], plan()["assumed"]) == (3, None, "this machine")
    assert not sweep.results.exists()
    sweep.script({"run 4": 0.2, "run 8": 0.2})
    sweep.execute()
    sweep.change(methods=[{"method": "woq", "bits": [2, 3, 4, 5, 8]}])
    each = pd.DataFrame(sweep.rows()).query("method == 'woq'").trial_s.mean()
    assert (plan()["stored"], plan()["to_run"]) == (3, 3)
    assert plan()["worker_seconds"] == pytest.approx(3 * each)
    assert plan("--device", "cuda")["stored"] == 0
    assert "6 trials, 3 stored, 3 to run" in cli("plan", sweep.path, "--results", sweep.results).out


def test_plan_gives_gpu_hours_on_the_hardware_of_the_last_run(sweep, cli, monkeypatch, fake_gpus):
    fake_gpus("0, GPU-a, H100, 81559, Disabled")
    monkeypatch.setenv("STANDIN_DEVICE", "H100")
    sweep.execute(only="method=base")
    (row,) = sweep.rows()
    fake_gpus("")
    monkeypatch.setattr("socket.gethostname", lambda: "a-laptop")
    plan = json.loads(cli("plan", sweep.path, "--results", sweep.results, "--json").out)
    assert (plan["device"], plan["device_names"], plan["stored"]) == ("cuda", ["H100"], 1)
    assert row["run_id"] in plan["assumed"]
    assert plan["gpu_hours"] == pytest.approx(2 * row["trial_s"] / 3600)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"evl": {}}, "did you mean 'eval'"),
        ({"methods": [{"method": "woq", "bits": 9}]}, "did you mean 8"),
        ({"datasets": ["./gone.txt"]}, "gone.txt"),
        ({"eval": {"window": 256}}, "takes at most 128 tokens"),
        ({"methods": [{"method": "gptq", "bits": 4}], "calibration": {"path": "./lost.txt"}}, "lost.txt"),
        ({"resources": {"device": "cuda"}}, "nvidia-smi shows none"),
        ({"resources": {"cpus": 1000}}, "resources.cpus is 1000"),
        ({"exclude": [{"model": "model"}]}, "drops every trial"),
    ],
)
def test_bad_input_exits_2_before_anything_runs(sweep, cli, fake_gpus, change, cause):
    fake_gpus("")
    sweep.change(**change)
    assert cause in cli("run", sweep.path, "--results", sweep.results, expect=2).err
    assert not sweep.results.exists()


def test_an_unknown_model_exits_2(sweep):
    sweep.change(models=["nobody/no-such-model"])
    assert "nobody/no-such-model" in sweep.run(expect=2, env={"HF_HUB_OFFLINE": "1"})


def test_results_in_a_ray_jobs_temporary_folder_are_refused(sweep, cli, monkeypatch):
    job = sweep.folder / "session_1/runtime_resources/working_dir_files/_ray_pkg_1"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    assert "deleted with the job" in cli("run", sweep.path, expect=2).err


def test_a_results_path_that_cannot_be_written_is_named(sweep, cli):
    assert "notes.txt" in cli("run", sweep.path, "--results", sweep.folder / "notes.txt/x", expect=2).err


def test_functions_lists_the_pool(cli):
    listed = json.loads(cli("functions", "--json").out)
    assert (len(listed), listed[15]["name"], listed[15]["method"]) == (19, "asinh", "comb_15")


def test_a_window_longer_than_the_text_or_no_matching_layer_exits_2(sweep, cli, llama_dir):
    (sweep.folder / "short.txt").write_text("ba be bi")
    sweep.change(
        models=[str(llama_dir)], datasets=["./notes.txt", "./short.txt"], layers={"include": "nowhere.*"}
    )
    message = cli("run", sweep.path, "--results", sweep.results, "--in-process", expect=2).err
    assert "nowhere.*" in message
    assert "short" in message
    assert sweep.rows() == []


def test_text_and_speech_pair_up_and_run_sweep_returns_each_trial_once(
    tmp_path, llama_dir, whisper_dir, text_file
):
    from tests.tiny import write_audio

    spec = {
        "models": [llama_dir, whisper_dir],
        "datasets": [text_file, write_audio(tmp_path / "clips", clips=1)],
        "eval": {"window": 64, "max_tokens": 128},
        "methods": [{"method": "woq", "bits": 8}],
    }
    first = run_sweep(spec, tmp_path / "results", in_process=True, only="method=base")
    frame = run_sweep(spec, tmp_path / "results", in_process=True)
    assert sorted(zip(frame.model, frame.dataset, frame.method, frame.status, strict=True)) == [
        ("llama", "notes", "base", "ok"),
        ("llama", "notes", "woq", "ok"),
        ("whisper", "clips", "base", "ok"),
        ("whisper", "clips", "woq", "ok"),
    ]
    assert set(frame[frame.method == "base"].run_id) == set(first.run_id)
    with pytest.raises(ValueError, match="whisper is a speech model"):
        run_sweep(spec | {"datasets": [text_file]}, tmp_path / "results")
