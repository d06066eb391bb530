"""A results folder that release 4ffb8d7 wrote opens, resumes and exports, and its trials keep their scores."""

import json
import math
import shutil

import pandas as pd
import pytest
import torch
import transformers

from quant.config.trial import Trial
from quantsweep import load_quantized, load_results, run_sweep
from tests.orchestrator.command import quantsweep
from tests.release.stored import Stored

STORED = Stored("fixtures")
FIXTURES, ROWS, SAME_ARITHMETIC = STORED.folder, STORED.rows, STORED.same_arithmetic
GRID = [row for row in ROWS if row["sweep"] == "grid"]


def label(row):
    return f"{row['model']}-{row['method']}-{row['params']}-{row['bits']}"


def in_16_bits(row):
    return row["model"] == "half" or (row["method"], row["bits"]) == ("ao_woq", 4)


def has_a_new_id(row):
    """Calibrated methods now hold windows out of their Hessians."""
    return in_16_bits(row) or row["calibration"] is not None


@pytest.fixture
def sweep(tmp_path):
    return STORED.relocated(tmp_path / "sweep")


@pytest.fixture(scope="module")
def measured_today(tmp_path_factory):
    """The outcome of one more night on the release's baseline, and that night's rows."""
    folder = STORED.relocated(tmp_path_factory.mktemp("sweep"))
    night = quantsweep("nightly", folder / "grid.yaml", "--results", folder / "results", "--in-process")
    rows = load_results(folder / "results", bulky=True, latest=False)
    rows = rows[~rows.run_id.isin({row["run_id"] for row in ROWS})]
    return night, {label(row): row for row in rows.to_dict("records")}


def test_every_stored_value_is_read_back():
    assert len(ROWS) == 22
    results = FIXTURES / "sweep/results"
    plain = pd.read_parquet(results / "trials").set_index("trial_key").sort_index()
    ours = load_results(results, bulky=True, latest=False).set_index("trial_key").sort_index()
    assert json.loads(ours[plain.columns].to_json(date_format="iso", double_precision=15)) == json.loads(
        plain.to_json(date_format="iso", double_precision=15)
    )
    assert set(ours.status) == {"ok", "skipped", "pruned"}


def test_stored_settings_give_the_stored_id_and_key():
    for row in ROWS:
        trial = Trial.model_validate_json(row["settings"])
        assert (trial.trial_id, trial.trial_key(row["device_name"])) == (row["trial_id"], row["trial_key"])


def test_report_best_and_status_read_the_folder_as_it_was_written(tmp_path):
    results = shutil.copytree(FIXTURES / "sweep/results", tmp_path / "results")
    assert quantsweep("report", "--results", results).code == 0
    tables = "".join(path.read_text() for path in results.glob("reports/**/*.tsv"))
    shown = [float(cell) for line in tables.splitlines() if (cell := line.split("\t")[9]) != "perplexity"]
    for row in ROWS:
        assert row["status"] != "ok" or pytest.approx(row["perplexity"], abs=1e-3) in shown

    best = quantsweep("best", "--model", "searched", "--max-bits", 8, "--results", results, "--json")
    (winner,) = (row for row in ROWS if (row["model"], row["bits"], row["status"]) == ("searched", 3, "ok"))
    assert best.code == 0 and winner["trial_id"] in best.out

    status = quantsweep("status", "--results", results)
    assert status.code == 0 and all(row["run_id"] in status.out for row in ROWS)


def test_a_grid_resumes_and_measures_only_the_calibrated_and_16_bit_trials_again(sweep):
    rows = run_sweep(sweep / "grid.yaml", sweep / "results", in_process=True)
    measured = rows[rows.run_id != GRID[0]["run_id"]]
    assert len(rows) == len(GRID)
    assert sorted(map(label, measured.to_dict("records"))) == sorted(map(label, filter(has_a_new_id, GRID)))
    both = pd.read_parquet(sweep / "results/trials")
    assert len(both) == len(ROWS) + len(measured)


def test_a_search_resumes_from_its_journal_and_measures_nothing(sweep):
    def stored():
        files = [*sweep.glob("results/trials/*"), *sweep.glob("results/searches/*")]
        return {path: path.read_bytes() for path in files}

    before = stored()
    rows = run_sweep(sweep / "search.yaml", sweep / "results", in_process=True)
    assert sorted(rows.status) == ["ok", "ok", "pruned", "pruned"]
    assert stored() == before


@pytest.mark.parametrize("then", GRID, ids=label)
def test_a_trial_measured_today_has_the_releases_id_and_scores(measured_today, then):
    now = measured_today[1][label(then)]
    assert (now["status"], now["trial_id"] == then["trial_id"]) == (then["status"], not has_a_new_id(then))
    if then["status"] != "ok" or then["calibration"]:
        return
    # On other hardware a few codes may round the other way. In 16 bits, the logits are no longer rounded.
    exact = SAME_ARITHMETIC and not in_16_bits(then)
    for column in ("perplexity", "window_nll", "bits_per_weight", "model_size_mb", "quantized_fraction"):
        assert now[column] == pytest.approx(then[column], rel=0 if exact else 0.01, abs=0), column
    for column in ("kl_divergence", "window_kl"):
        assert now[column] == pytest.approx(then[column], rel=0 if exact else 0.25, abs=0), column
    for column in ("accuracy", "top1_agreement"):
        assert now[column] == pytest.approx(then[column], abs=0 if exact else 0.05), column


def test_a_night_finds_no_regression_and_asks_to_accept_the_16_bit_trials(measured_today):
    night, _ = measured_today
    assert night.code == 2 and "quantsweep accept" in night.out + night.err


@pytest.mark.parametrize(
    "row", [row for row in GRID if row["status"] == "ok" and row["method"] != "base"], ids=label
)
def test_a_stored_row_exports_a_model_with_its_perplexity(sweep, row, tmp_path):
    done = quantsweep("export", row["trial_id"], tmp_path / "out", "--results", sweep / "results")
    assert done.code == 0
    assert ("rounded to 16 bits" in done.err) == in_16_bits(row)
    assert not (SAME_ARITHMETIC and "came out differently" in done.err)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        (sweep / "test.txt").read_text()
    ).input_ids
    windows = torch.tensor(ids[:128]).view(4, 32)
    with torch.no_grad():
        loss = load_quantized(tmp_path / "out", kernel="plain")(windows, labels=windows).loss
    close = SAME_ARITHMETIC and not in_16_bits(row)
    assert math.exp(loss) == pytest.approx(row["perplexity"], rel=1e-5 if close else 0.01)
