"""What release 2d144a4 stored opens whole, and each of its rows exports the model that was measured."""

import json
import platform
import runpy
import shutil

import pandas as pd
import pytest
from safetensors.torch import load_file

from benchmarks.llama_cpp import load_float32
from quant.config.trial import Trial
from quantsweep import SweepSpec, load_results, run_sweep
from tests.orchestrator.command import quantsweep
from tests.release.stored import Stored, exported_model, some_logits

STORED = Stored("fixtures-2d144a4")
SWEEP = STORED.folder / "sweep"
QUANTIZED = [row for row in STORED.rows if row["status"] == "ok" and row["method"] != "base"]
PREDICTIONS = load_file(STORED.folder / "predictions.safetensors")


def label(row):
    return f"{row['model']}-{row['dataset']}-{row['method']}-{row['params']}"


def pick_of(export):
    (row,) = (row for row in QUANTIZED if row["trial_id"] in (SWEEP / export / "README.md").read_text())
    return row


def skip_without_its_text(row):
    if row["dataset"] == "pydoc" and platform.python_version() != STORED.origin["python"]:
        pytest.skip(f"the row was calibrated on the documentation of Python {STORED.origin['python']}")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """The release's folder, on a machine whose cache is empty."""
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(STORED.relocated(tmp_path / "sweep"))
    return tmp_path / "sweep"


def test_every_stored_value_is_read_back():
    plain = pd.read_parquet(SWEEP / "results/trials").set_index("trial_key").sort_index()
    ours = load_results(SWEEP / "results", bulky=True, latest=False).set_index("trial_key").sort_index()
    assert len(ours) == len(STORED.rows) and len(QUANTIZED) == len(PREDICTIONS) - 1 >= 20
    assert json.loads(ours[plain.columns].to_json(date_format="iso", double_precision=15)) == json.loads(
        plain.to_json(date_format="iso", double_precision=15)
    )


def test_stored_settings_give_the_stored_id_and_key():
    for row in STORED.rows:
        trial = Trial.model_validate_json(row["settings"])
        assert (trial.trial_id, trial.trial_key(row["device_name"])) == (row["trial_id"], row["trial_key"])


def test_report_best_and_status_read_the_folder_as_it_was_written(tmp_path):
    results = shutil.copytree(SWEEP / "results", tmp_path / "results")
    assert quantsweep("report", "--results", results).code == 0
    shown = pd.concat(pd.read_csv(path, sep="\t") for path in results.glob("reports/**/*.tsv"))
    for row in QUANTIZED:
        assert pytest.approx(row["perplexity"], abs=1e-3) in list(shown.perplexity)

    best = quantsweep(
        "best",
        "--model",
        "tiny",
        "--for",
        "llama.cpp",
        "--max-size-mb",
        0.047,
        "--results",
        results,
        "--json",
    )
    (fitting,) = (row for row in QUANTIZED if row["params"] == "0.046MB")
    assert best.code == 0 and fitting["trial_id"] in best.out

    status = quantsweep("status", "--results", results)
    assert status.code == 0 and all(row["run_id"] in status.out for row in STORED.rows)


@pytest.mark.parametrize("row", QUANTIZED, ids=label)
def test_a_stored_row_exports_the_model_that_was_measured(sweep, row):
    skip_without_its_text(row)
    done = quantsweep("export", row["trial_id"], "out")
    assert done.code == 0, done.err
    assert not (STORED.same_arithmetic and "came out differently" in done.err)
    ids, then = PREDICTIONS["input_ids"], PREDICTIONS[row["trial_id"]]
    now = some_logits(exported_model(sweep / "out", sweep / "model"), ids)
    error = (then - some_logits(load_float32("model"), ids)).norm()
    # Another rounding is about as far from this one as either is from the original. Other hardware changes a few codes.
    assert (now - then).norm() <= error * (0.01 if STORED.same_arithmetic else 0.6)
    for file in sweep.glob("out/*.gguf"):
        assert file.stat().st_size == pytest.approx(row["file_size_mb"] * 1e6, abs=0.5)


@pytest.mark.parametrize("export", ["auto-gguf", "auto-vllm"])
def test_what_auto_wrote_has_the_scores_of_its_pick(sweep, export):
    pick = pick_of(export)
    skip_without_its_text(pick)
    saved = SweepSpec.from_file(f"{export}.yaml")
    path = next(sweep.glob(f"{export}/*.gguf"), sweep / export)
    spec = {
        "models": ["./model"],
        "datasets": [saved.datasets[0].changed() | {"hold_out": export == "auto-vllm"}],
        "eval": saved.eval.changed(),
        "methods": [{"method": "checkpoint", "path": str(path)}],
    }
    row = run_sweep(spec, "results", in_process=True).set_index("method").loc["checkpoint"]
    assert row.kl_divergence == pytest.approx(pick["kl_divergence"], rel=0.01)


def test_the_spec_that_auto_saved_runs_again_beside_its_rows(sweep):
    before = {path: path.read_bytes() for path in sweep.glob("results/trials/*")}
    rows = run_sweep("auto-vllm.yaml", "results", in_process=True)
    assert set(rows.status) == {"ok", "pruned"}
    assert rows.query("method != 'base'").file_size_mb.max() <= 0.06
    assert {path: path.read_bytes() for path in before} == before
    assert len(pd.read_parquet("results/trials")) == len(load_results("results", latest=False))


def test_a_night_on_its_baseline_asks_to_accept_the_calibrated_trials(sweep):
    night = quantsweep("nightly", "grid.yaml", "--in-process")
    assert night.code == 2 and "quantsweep accept" in night.out + night.err, night
    assert "calibrated in another way" in night.out
    rows = load_results("results", sweep="grid", latest=False)
    plain = rows.query("method == 'base' or params == 'fixed_g16'").groupby("trial_id").perplexity
    assert list(plain.count()) == [2, 2] and list(plain.max()) == pytest.approx(list(plain.min()), rel=1e-4)


def test_its_program_runs(sweep):
    runpy.run_path(str(STORED.folder / "program.py"))
    assert (sweep / "packed/packed.safetensors").exists()
