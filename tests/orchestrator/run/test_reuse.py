"""What is measured again and what is not, with the stand-in session in this process."""

import json
import shutil
from datetime import UTC, datetime

import pandas as pd
import pytest

from benchmarks.standin import write_model
from orchestrator import load_results
from orchestrator.cluster import cluster
from orchestrator.planning import machine
from orchestrator.store import StoreError
from quant.errors import InputError
from tests.tiny import write_text


def ran(sweep, **options):
    before = len(sweep.events())
    manifest = sweep.execute(**options)
    assert manifest.state == "done"
    assert len(manifest.rows) == manifest.planned
    return sorted(event["name"].removeprefix("run ") for event in sweep.events()[before:])


def test_a_second_run_runs_nothing_and_a_new_width_runs_alone(sweep):
    assert ran(sweep) == ["4", "8", "base"]
    assert ran(sweep) == []
    sweep.change(methods=[{"method": "woq", "bits": [4, 6, 8]}])
    assert ran(sweep) == ["6"]
    assert len(sweep.rows()) == 4
    assert ran(sweep, force=True, only="bits=4") == ["4"]
    assert len(sweep.rows()) == 5


def test_a_stored_run_starts_no_ray(sweep, monkeypatch):
    sweep.execute()
    monkeypatch.setattr(cluster, "embedded_ray", lambda *_: pytest.fail("Ray was started"))
    assert ran(sweep, in_process=False) == []


@pytest.mark.parametrize("replaced", ["weights", "text"])
def test_content_replaced_at_the_same_path_is_measured_again(sweep, replaced):
    ran(sweep)
    if replaced == "weights":
        write_model(sweep.folder / "model", weight=1)
    else:
        write_text(sweep.folder / "notes.txt", seed=7)
    assert ran(sweep) == ["4", "8", "base"]


def test_going_back_to_old_weights_shows_their_rows_again_without_measuring(sweep):
    first = sweep.execute()
    write_model(sweep.folder / "model", weight=1)
    ran(sweep)
    write_model(sweep.folder / "model", weight=0)
    assert ran(sweep) == []
    shown = load_results(sweep.results)
    assert set(shown.trial_id) == {row.trial_id for row in first.rows}
    assert set(shown.reused_from) == {first.run_id}


def test_another_device_or_library_is_not_served_these_rows(sweep, monkeypatch):
    ran(sweep)
    monkeypatch.setattr(machine, "cpu_name", lambda: "Other")
    monkeypatch.setenv("STANDIN_DEVICE", "Other")
    assert ran(sweep) == ["4", "8", "base"]
    assert ran(sweep) == []
    (sweep.folder / "site/torchao-9.9.dist-info").mkdir(parents=True)
    (sweep.folder / "site/torchao-9.9.dist-info/METADATA").write_text("Name: torchao\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(sweep.folder / "site")
    assert ran(sweep) == ["4", "8", "base"]
    assert sweep.rows()[-1]["torchao_version"] == "9.9"


def test_a_device_that_only_the_worker_can_name_still_reuses(sweep, monkeypatch):
    monkeypatch.setenv("STANDIN_DEVICE", "A100 MIG 1g.5gb")
    ran(sweep)
    assert ran(sweep) == []


def test_a_new_label_adds_rows_that_say_where_they_came_from(sweep):
    first = sweep.execute()
    shutil.copytree(sweep.folder / "model", sweep.folder / "copy")
    sweep.change(models=["./copy"])
    assert ran(sweep) == []
    old, new = (load_results(sweep.results, model=label).sort_values("bits") for label in ("model", "copy"))
    assert list(new.perplexity) == list(old.perplexity)
    assert set(new.reused_from) == {first.run_id}
    assert not set(new.trial_key) & set(old.trial_key)
    assert {json.loads(row["settings"])["model"]["name"] for row in sweep.rows()[3:]} == {"copy"}
    assert ran(sweep) == []
    assert len(sweep.rows()) == 6


def test_one_model_under_two_labels_is_measured_once(sweep):
    sweep.change(models=["./model", {"name": "twin", "path": "./model"}])
    assert ran(sweep) == ["4", "8", "base"]
    assert sorted(row["model"] for row in sweep.rows()) == ["model"] * 3 + ["twin"] * 3


def test_a_failed_first_row_is_readable_hides_nothing_and_runs_again(sweep):
    sweep.script({"run base": "raise"})
    ran(sweep)
    frame = pd.read_parquet(sweep.results / "trials")
    assert list(frame.status) == ["failed", "ok", "ok"]
    assert frame.error[0] == "RuntimeError: a bug in the method"
    sweep.script({})
    assert ran(sweep) == ["base"]


def test_fresh_since_takes_no_older_measurement_even_through_a_new_copy(sweep):
    ran(sweep)
    since = datetime.now(UTC)
    sweep.change(models=[{"name": "renamed", "path": "./model"}])
    assert ran(sweep) == []
    assert ran(sweep, fresh_since=since, only="bits=4") == ["4"]
    assert ran(sweep, fresh_since=since) == ["8", "base"]


def test_trial_keys_run_only_those(sweep):
    ran(sweep)
    assert ran(sweep, force=True, trial_keys=[sweep.by_bits()[8]["trial_key"]]) == ["8"]


def test_every_model_is_checked_before_any_trial(sweep):
    write_model(sweep.folder / "second", weight=2)
    sweep.change(models=["./model", "./second"])
    sweep.script({"check 8": "refuse"})
    with pytest.raises(InputError, match=r"(?s)2 problems.*model is refused.*second is refused"):
        sweep.execute()
    assert sweep.events() == sweep.rows() == []


def test_rows_of_a_damaged_file_are_measured_again_and_the_file_is_named(sweep, caplog):
    ran(sweep, only="method=base")
    (damaged,) = (sweep.results / "trials").iterdir()
    ran(sweep)
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert ran(sweep) == ["base"]
    assert damaged.name in caplog.text
    assert damaged.stat().st_size == 200


def test_a_disk_that_fills_up_ends_the_run_and_keeps_its_rows(sweep, monkeypatch):
    def fsync(descriptor):
        if len(sweep.events()) > 1:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=r"trials.*the disk is full"):
        patch.setattr("os.fsync", fsync)
        sweep.execute()
    assert len(pd.read_parquet(sweep.results / "trials")) == 1
    assert ran(sweep) == ["4", "8"]


def test_tokens_reach_no_file_and_no_output(sweep, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-any-shape")
    sweep.script({"run 4": "leak"})
    ran(sweep)
    assert sweep.by_bits()[4]["error"] == "401 for token [redacted]"
    assert "sent Authorization: [redacted]" in next(sweep.results.glob("logs/*.log")).read_text()
    assert "a-secret" not in capsys.readouterr().err
    assert not [path for path in sweep.results.rglob("*.*") if b"a-secret" in path.read_bytes()]


def test_odd_labels_stay_text_and_inside_the_results(sweep, capsys):
    label = "../../=a|b\t[red]\x1b[2J"
    sweep.change(name=label, models=[{"name": label, "path": "./model"}])
    before = set(sweep.folder.parent.rglob("*"))
    ran(sweep)
    assert {row["model"] for row in sweep.rows()} == {label}
    outside = {
        path for path in set(sweep.folder.parent.rglob("*")) - before if sweep.results not in path.parents
    }
    assert {path.name for path in outside if sweep.folder in path.parents} == {"results", "events.jsonl"}
    assert "../../=a|b\\t[red]\\x1b[2J notes base: ok" in capsys.readouterr().err
