"""Rows of format 1 that computed in 16 bits. `format-1-trials.json` was written by release 4ffb8d7."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from orchestrator.cli.export import _base_row
from orchestrator.nightly import night
from orchestrator.store import read_manifests, read_rows
from orchestrator.store.logits import ROUNDED_LOGITS, has_rounded_logits
from quant.config.trial import Trial, make_trial
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run
from tests.orchestrator.sweeps import Sweep

RELEASED = json.loads(Path(__file__).with_name("format-1-trials.json").read_text())
IN_16_BITS = {"ao_woq 4 float32", "hqq 4 float32", "base None bfloat16", "woq 4 float16"}
OLD = {"logits_dtype": None, "kl_noise": None}


def torchao(**columns):
    return row("ao_woq", 4, compute_dtype="bfloat16", **columns)


@pytest.mark.parametrize("name", RELEASED)
def test_stored_settings_keep_their_id_and_only_16_bit_and_calibrated_trials_get_a_new_one(name):
    released = RELEASED[name]
    old = Trial.model_validate_json(released["settings"])
    assert old.trial_id == released["trial_id"]
    new = make_trial(
        old.model, old.dataset, "t" * 16, old.method, device=old.device, calibration_fingerprint="c" * 16
    )
    assert (new.trial_id != released["trial_id"]) == (name in IN_16_BITS or new.method.needs_hessians)
    assert new.trial_key("X") == released["trial_key"]
    assert Trial.model_validate_json(new.model_dump_json()).trial_id == new.trial_id


def test_the_filter_and_the_test_agree_on_which_rows_are_old(tmp_path):
    old = [row(bits=2, dtype="float16", **OLD), torchao(status="collapsed", **OLD)]
    others = [
        row(bits=3, **OLD),
        row(bits=5, dtype="bfloat16"),
        row(bits=6, dtype="bfloat16", status="failed"),
    ]
    store_run(tmp_path, [*old, *others, row(bits=7, **OLD) | {"dtype": None, "imported_from": "x.tsv"}])
    assert [each["bits"] for each in read_rows(tmp_path).to_pylist() if has_rounded_logits(each)] == [2, 4]
    assert read_rows(tmp_path, filter=ROUNDED_LOGITS)["bits"].to_pylist() == [2, 4]
    assert read_rows(tmp_path, filter=~ROUNDED_LOGITS)["bits"].to_pylist() == [3, 5, 6, 7]


def test_a_row_that_computed_in_16_bits_unforeseen_is_measured_again_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    sweep = Sweep(tmp_path)
    sweep.execute()
    (path,) = (sweep.results / "trials").iterdir()
    table = pq.read_table(path)
    computed = [["bfloat16" if bits == 4 else "float32" for bits in table["bits"].to_pylist()]]
    table = table.drop_columns(["logits_dtype", "compute_dtype"]).append_column("compute_dtype", computed)
    pq.write_table(table, path)
    sweep.execute()
    sweep.execute()
    assert [event["name"] for event in sweep.events()[3:]] == ["run 4"]


def test_old_rows_are_ranked_apart_until_they_are_replaced(tmp_path):
    def best(*options):
        (answer,) = json.loads(quantsweep("best", "--json", "--results", tmp_path, *options).out)
        warnings = [warning for warning in answer["warnings"] if "logits" in warning]
        return answer["best"]["method"], answer["best"]["kl_divergence"], " ".join(warnings)

    store_run(tmp_path, [row("base", **OLD), row(**OLD), torchao(kl=0.1, **OLD)])
    apart = "window512_float32_Test-CPU_16-bit-logits"
    method, _, warning = best()
    assert method == "woq" and "leaves out 1 row" in warning and apart in warning
    method, _, warning = best("--setting", apart)
    assert method == "ao_woq" and "rounded to 16 bits" in warning
    quantsweep("report", "--results", tmp_path)
    assert "ao_woq" not in (tmp_path / "reports" / "m.tsv").read_text()
    assert "ao_woq" in (tmp_path / "reports" / "m" / f"{apart}.tsv").read_text()
    assert _base_row(tmp_path, torchao(**OLD)) is None and _base_row(tmp_path, torchao())["method"] == "base"

    store_run(tmp_path, [torchao(kl=0.05, perplexity=21.0)], night=1)
    store_run(tmp_path, [torchao(kl=0.05, perplexity=21.5)], night=2)
    assert best() == ("ao_woq", 0.05, "")
    quantsweep("report", "--results", tmp_path)
    page = (tmp_path / "reports" / "m.html").read_text()
    assert "2025-01-02 02:00 UTC: 21.0000" in page and "2025-01-01 02:00 UTC: 22.1" not in page
    assert not list((tmp_path / "reports").rglob("*16-bit*"))


def test_a_wholly_old_table_keeps_its_file_and_its_name_and_warns(tmp_path):
    store_run(tmp_path, [row("base", dtype="bfloat16", **OLD), row(dtype="bfloat16", **OLD)])
    quantsweep("report", "--results", tmp_path)
    shown = [(tmp_path / "reports" / name).read_text() for name in ("m.md", "m.html", "index.html")]
    shown.append(quantsweep("best", "--setting", "window512_bfloat16_Test-CPU", "--results", tmp_path).out)
    assert all("rounded to 16 bits" in text for text in shown)


@pytest.fixture
def nights(tmp_path, monkeypatch):
    """Runs `nightly` on the rows that it is given, as if it had measured them."""
    monkeypatch.delenv("QUANTSWEEP_WEBHOOK_URL", raising=False)
    sweep = Sweep(tmp_path, name="s")

    def run(*rows):
        later = len(read_manifests(sweep.results))
        monkeypatch.setattr(
            night, "execute", lambda *_: store_run(sweep.results, rows, later, kind="nightly")
        )
        return quantsweep("nightly", sweep.path, "--results", sweep.results)

    run.results = sweep.results
    return run


@pytest.mark.parametrize(
    "before, after, uncompared",
    [
        ([row(dtype="bfloat16", **OLD)], [row(dtype="bfloat16", kl=0.9)], 1),
        ([row(**OLD), torchao(**OLD)], [row(), torchao(kl=0.9)], 1),
        (
            [row(**OLD), row(model="phi", dtype="bfloat16", **OLD)],
            [row(), row(model="phi", dtype="float16")],
            1,
        ),
        ([row(**OLD), torchao(**OLD)], [row()], 0),
    ],
    ids=["all old", "some old", "another default dtype", "left the spec"],
)
def test_a_night_with_an_old_baseline_asks_for_accept(nights, before, after, uncompared):
    assert nights(*before).code == 0
    for _ in range(2):
        done = nights(*after)
        assert done.code == 2 and "Regressions" not in done.out
        assert ("not measured, although" in done.out) == (not uncompared)
        assert ("For 1 trial the baseline" in done.out) == bool(uncompared)
    index = nights.results / "reports" / "index.html"
    assert ("needs a new baseline" in index.read_text()) == bool(uncompared)
    assert quantsweep("accept", "latest", "--results", nights.results).code == 0
    assert "needs a new baseline" not in index.read_text()
    assert nights(*after).code == 0


@pytest.mark.parametrize("after", [[row(kl=0.9), torchao()], [row(), torchao(status="failed", error="no")]])
def test_an_old_baseline_hides_no_regression_that_can_be_told(nights, after):
    nights(row(**OLD), torchao(**OLD))
    done = nights(*after)
    assert done.code == 3 and "Regressions:" in done.out


def test_a_first_night_does_not_pin_an_old_run(nights):
    store_run(nights.results, [torchao(**OLD)])
    done = nights(torchao())
    assert done.code == 0 and "this run is the baseline" in done.out


def test_two_old_runs_compare_with_each_other_but_not_with_a_new_one(tmp_path):
    store_run(tmp_path, [torchao(**OLD)])
    store_run(tmp_path, [torchao(kl=0.9, **OLD)], night=1)
    assert quantsweep("compare", "--results", tmp_path).code == 3
    store_run(tmp_path, [torchao(kl=2.0)], night=2)
    done = quantsweep("compare", "--results", tmp_path)
    assert done.code == 2 and "16-bit logits, so nothing was compared" in done.err
