"""Real sweeps of a tiny model, night after night."""

import json
import subprocess
import sys
from datetime import timedelta

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from orchestrator.nightly import night as module
from orchestrator.store import read_manifests
from orchestrator.store.nightly_state import read_state
from tests.orchestrator.nightly.faults import clocked, failing, heavier, lock_held, worse_checkpoint


def test_unchanged_nights_measure_afresh_and_stay_quiet(sweep, webhook):
    first, second = sweep.night(), sweep.night("--json")
    assert (first.code, second.code, webhook.texts) == (0, 0, [])
    assert "this run is the baseline" in first.out
    assert json.loads(second.out)["comparison"]["matched"] == 3
    rows = sweep.rows()
    assert len(rows) == 6 and rows["reused_from"].isna().all() and rows["time_ms"].is_unique
    assert rows.groupby("trial_key")["perplexity"].nunique().tolist() == [1, 1, 1]


def test_a_worse_checkpoint_alarms_every_night_until_it_is_accepted(sweep, webhook):
    sweep.night()
    with worse_checkpoint(sweep.model, sweep.text, 64, 0.01):
        for done in (sweep.night(), sweep.night(), sweep("compare")):
            assert done.code == 3 and "tiny on notes: base: perplexity" in done.out
            assert "(+1.00%, paired standard error" in done.out and "changed: model content" in done.out
        assert (
            len(webhook.texts) == 2 and "3 regressions" in webhook.texts[0] and "+1.00%" in webhook.texts[0]
        )
        assert "3 regressions in the last nightly run" in sweep.page()
        assert sweep("accept", "latest").code == 0
        assert "in the last nightly run" not in sweep.page()
        assert sweep.night().code == 0
    assert not any(b"s3cr3t" in path.read_bytes() for path in sweep.results.rglob("*") if path.is_file())


def test_slow_drift_adds_up(sweep):
    sweep.night()
    for share, code in ((0.003, 0), (0.006, 3)):
        with worse_checkpoint(sweep.model, sweep.text, 64, share):
            assert sweep.night().code == code


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda: failing(8), "woq, 8 bits: status ok → failed (RuntimeError: the kernel is gone)"),
        (lambda: heavier(8, 0.1), "woq, 8 bits: peak memory"),
    ],
)
def test_a_fault_in_one_trial_names_it_and_a_fix_ends_the_alarm(sweep, webhook, fault, told):
    sweep.night()
    webhook.status = 500
    with fault():
        done = sweep.night()
    assert done.code == 3 and "1 regression " in done.out and told in done.out and told in webhook.texts[0]
    assert sweep.night().code == 0


@pytest.mark.parametrize(("times_ms", "code"), [([10.0, 13.0, 13.0], 3), ([10.0, 13.0, 11.0], 0)])
def test_time_alarms_only_when_measured_twice(sweep, times_ms, code):
    sweep.write(time=0.2)
    with clocked(8, times_ms):
        sweep.night()
        done = sweep.night()
    assert done.code == sweep("compare").code == code and "ms when measured again" in done.out
    recheck = read_manifests(sweep.results)[-1]
    assert recheck.kind == "recheck" and len(recheck.rows) == 1


@pytest.mark.parametrize("same_night", [True, False])
def test_a_night_that_was_cut_off_goes_on_but_the_next_starts_anew(sweep, monkeypatch, same_night):
    with failing(8, KeyboardInterrupt()):
        assert sweep.night().code == 130
    kept = len(sweep.rows())
    assert 0 < kept < 3 and read_state(sweep.results, "s").baseline is None
    if not same_night:
        monkeypatch.setattr(module, "SINCE_START", timedelta(0))
        monkeypatch.setattr(module, "SINCE_LAST_ROW", timedelta(0))
    assert "this run is the baseline" in sweep.night().out
    assert len(sweep.rows()) == (3 if same_night else 3 + kept)
    assert len(read_manifests(sweep.results)[-1].rows) == 3


def test_a_second_night_steps_aside(sweep):
    with lock_held(sweep.results, "s", hours=1):
        done = sweep.night()
    assert done.code == 0 and "stepping aside" in done.err
    assert read_manifests(sweep.results) == []


def test_the_baseline_is_the_first_run_of_the_whole_sweep(sweep):
    sweep("run", sweep.spec, "--in-process", "--only", "bits=4")
    sweep("run", sweep.spec, "--in-process")
    assert sweep.night().code == 0
    assert read_state(sweep.results, "s").baseline == read_manifests(sweep.results)[1].run_id


def test_a_trial_that_always_failed_is_a_failure_and_no_regression(sweep, webhook):
    with failing(8):
        assert [sweep.night().code, sweep.night().code] == [1, 1]
    assert "no regression" in webhook.texts[1] and "the kernel is gone" in webhook.texts[1]


def test_a_night_that_can_compare_nothing_does_not_pass(sweep, webhook):
    sweep.night()
    sweep.write(window=32)
    done = sweep.night()
    assert done.code == 2 and "nothing was compared" in webhook.texts[0] and "quantsweep accept" in done.out


@pytest.mark.parametrize("lost", ["nightly/s.json", "runs/*.json", "trials/*.parquet"])
def test_a_damaged_baseline_is_never_replaced_in_silence(sweep, lost):
    sweep.night()
    (path,) = sweep.results.glob(lost)
    path.write_text("{")
    done = sweep.night()
    assert done.code == 2 and "quantsweep accept" in done.out + done.err


@pytest.mark.slow
def test_on_ray_the_second_measurement_has_the_threads_of_the_first(sweep):
    """The first night's times are rewritten, as if everything had been a thousand times as fast."""

    def night():
        command = [
            sys.executable,
            "-m",
            "orchestrator.cli",
            "nightly",
            sweep.spec,
            "--results",
            sweep.results,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    sweep.write(time=0.2)
    assert night().returncode == 0
    (path,) = sweep.results.glob("trials/*.parquet")
    table = pq.read_table(path)
    faster = pc.divide(table["time_ms"], 1000)
    pq.write_table(table.set_column(table.column_names.index("time_ms"), "time_ms", faster), path)
    done = night()
    assert done.returncode == 3 and "when measured again" in done.stdout, done.stdout + done.stderr
    assert [run.kind for run in read_manifests(sweep.results)] == ["nightly", "nightly", "recheck"]
    assert sweep.rows()["threads"].nunique() == 1
