import re
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from orchestrator.store import StoreError, load_results
from orchestrator.store.schema import BULKY_COLUMNS
from quant.errors import InputError
from tests.orchestrator.rows import comb, row, store_run
from tests.release.stored import Stored


@pytest.fixture
def results(tmp_path):
    store_run(tmp_path, [row(bits=4, kl=0.5), row(bits=8), row(model="other")])
    store_run(tmp_path, [row(bits=4, kl=0.6), row(bits=8, status="failed")], night=1)
    return tmp_path


def test_the_default_is_the_newest_row_of_each_trial_without_bulk(results):
    frame = load_results(str(results))
    assert frame[["model", "bits", "status"]].values.tolist() == [
        ["other", 4, "ok"],
        ["m", 4, "ok"],
        ["m", 8, "failed"],
    ]
    assert frame["kl_divergence"][1] == 0.6
    assert not set(BULKY_COLUMNS) & set(frame)
    assert set(BULKY_COLUMNS) <= set(load_results(results, bulky=True))
    assert len(load_results(results, latest=False)) == 5


def test_types_do_not_depend_on_which_rows_were_found(results):
    frame = load_results(results)
    types = frame.dtypes.astype(str)
    assert types[["bits", "group_size", "wer", "model", "shared_timing"]].tolist() == [
        "Int64",
        "Int64",
        "float64",
        "str",
        "boolean",
    ]
    assert types["created_at"] == "datetime64[us, UTC]"
    pd.testing.assert_series_equal(load_results(results, model="none").dtypes, frame.dtypes)


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ({"model": "m", "bits": [4, 5]}, 2),
        ({"bits": np.int64(8)}, 2),
        ({"bits": range(5, 9), "status": "ok"}, 1),
        ({"function": None}, 5),
        ({"model": []}, 0),
        ({"since": "2025-01-02"}, 2),
        ({"since": "2025-01-02T04:00+02:00"}, 2),
        ({"since": date(2025, 1, 3)}, 0),
    ],
)
def test_filters(results, query, rows):
    assert load_results(results, latest=False, columns=["wer"], **query).shape == (rows, 1)


def test_asking_for_ok_rows_does_not_bring_back_a_trial_that_has_broken(results):
    assert load_results(results, model="m", status="ok")["bits"].tolist() == [4]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"modle": "m"}, "did you mean 'model'"),
        ({"bits": 4.5}, "bits holds"),
        ({"since": "01/02/25"}, "2025-01-31"),
    ],
)
def test_a_bad_query_is_explained(results, query, message):
    with pytest.raises(InputError, match=message):
        load_results(results, **query)


def test_a_mistyped_folder_is_an_error(tmp_path):
    with pytest.raises(StoreError, match="no results in"):
        load_results(tmp_path / "reslts")


def cookbook():
    """Runs the examples of docs/queries.md in order, and returns what they leave behind."""
    page = (Path(__file__).parents[3] / "docs" / "queries.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    return names


@pytest.mark.parametrize("sweep", ["auto-model-llama.cpp", "auto-model-vllm-0.06MB"])
def test_the_cookbook_on_the_results_of_auto(tmp_path, monkeypatch, sweep):
    stored = Stored("fixtures-2d144a4")
    rows = [row for row in stored.rows if row["sweep"] == sweep]
    (tmp_path / "results/trials").mkdir(parents=True)
    for part in stored.folder.glob(f"sweep/results/trials/*{rows[0]['run_id']}*"):
        shutil.copy(part, tmp_path / "results/trials")
    monkeypatch.chdir(tmp_path)
    names = cookbook()
    scored = [row for row in rows if row["status"] == "ok" and row["method"] != "base"]
    best, second, *_ = sorted(scored, key=lambda row: row["kl_divergence"])
    assert len(names["ranking"]) == len(scored) < len(rows) / 2
    assert names["grid"].loc[best["method"], int(best["bits_per_weight"])] == best["kl_divergence"]
    assert names["speedup"].notna().all() and names["drift"].max() == 0
    assert names["worst_layers"]["error"].iloc[0] == max(layer["error"] for layer in best["layer_errors"])
    assert names["gap"] == pytest.approx(second["kl_divergence"] - best["kl_divergence"], rel=1e-4)


def test_the_cookbook(tmp_path, monkeypatch):
    for night, kl in enumerate((0.3, 0.32)):
        layers = [{"name": f"layer{i}", "bits": 4, "function": "asinh", "error": i / 8} for i in range(7)]
        rows = [
            row("base"),
            row(),
            row(bits=8, layer_errors=layers),
            comb("asinh", kl=kl),
            comb("log", kl=0.4),
        ]
        rows.append(comb("cube", status="failed", error="out of memory"))
        store_run(tmp_path / "results", [{**r, "model": "phi", "trial_s": 1800.0} for r in rows], night)
    monkeypatch.chdir(tmp_path)
    names = cookbook()
    assert names["ranking"]["method"].tolist() == ["woq", "comb_15", "comb_6", "woq"]
    assert names["grid"][4].to_dict() == {"comb_15": 0.32, "comb_6": 0.4, "woq": 0.64}
    assert names["speedup"].loc[("woq", "fixed", 4)] == pytest.approx(52 / 24.02)
    assert names["drift"].max() == pytest.approx(np.exp(0.02) - 1)
    assert names["causes"].to_dict() == {("failed", "out of memory"): 1}
    assert names["worst_layers"]["name"].tolist()[:2] == ["layer6", "layer5"]
    assert names["gap"] == pytest.approx(0.32 - 0.0025)
    assert names["hours"].tolist() == [3.0, 3.0]
