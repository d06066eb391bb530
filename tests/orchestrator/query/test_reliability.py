"""Differences below the KL noise, notes, eager times among graphed ones, and costs that are missing."""

import json
import re

import pandas as pd
import pytest

from orchestrator.store import load_results
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run

TOO_LARGE = {"streamed": True, "time_ms": None, "peak_mem_alloc_mb": None, "peak_mem_reserv_mb": None}


def reports(results):
    assert quantsweep("report", "--results", results).code == 0
    return [(results / "reports" / f"m.{suffix}").read_text() for suffix in ("md", "html")]


@pytest.mark.parametrize(
    "noise, below, within", [(0.0, False, []), (0.0015, True, [7]), (0.01, True, [7, 6])]
)
def test_best_and_reports_say_what_lies_below_the_noise(tmp_path, noise, below, within):
    kls = {8: 0.001, 7: 0.002, 6: 0.008, 4: 0.5}
    store_run(
        tmp_path,
        [row("base", kl_noise=noise), *(row(bits=b, kl=kl, kl_noise=noise) for b, kl in kls.items())],
    )
    (answer,) = json.loads(quantsweep("best", "--json", "--results", tmp_path).out)
    assert (answer["best"]["bits"], answer["best"]["kl_noise"], answer["best"]["below_noise"]) == (
        8,
        noise,
        below,
    )
    assert [other["bits"] for other in answer["within_noise"]] == within
    text = quantsweep("best", "--results", tmp_path).out
    assert ("differs by less than the noise" in text) == bool(within) == ("No other trial" not in text)
    for shown in (text, *reports(tmp_path)):
        assert ("Its KL is below the noise" in shown) == below


def test_a_note_is_shown_as_text_under_the_table(tmp_path):
    store_run(tmp_path, [row("base"), row(bits=8), row(bits=4, notes="It fell <b>back</b>.")])
    markdown, page = reports(tmp_path)
    assert r"- Row 0, woq, 4 bits: It fell \<b\>back\</b\>." in markdown
    assert "It fell &lt;b&gt;back&lt;/b&gt;." in page


def test_an_eager_time_is_never_set_against_a_graphed_one(tmp_path):
    store_run(tmp_path, [row("base", graphs=True), row(graphs=True, time_ms=10.0)])
    assert "decoding step 10.0 ms (19% of base)" in quantsweep("best", "--results", tmp_path).out
    store_run(
        tmp_path, [row("base", graphs=True), row(graphs=True, cuda_graphs=False, time_ms=77.0)], night=1
    )
    assert "decoding step 77.0 ms (without CUDA graphs)" in quantsweep("best", "--results", tmp_path).out
    compared = quantsweep("compare", "--all", "--results", tmp_path)
    assert compared.code == 0 and "77.0" not in compared.out
    assert "time of 1 trial: only one run used CUDA graphs" in compared.out
    page = reports(tmp_path)[1]
    assert "UTC: 77.0000" in page and "UTC: 10.0000" not in page and 'data-v="77"' not in page


def test_a_model_that_never_fit_has_empty_costs_and_comes_last(tmp_path):
    store_run(tmp_path, [row("base", **TOO_LARGE), row(bits=8, **TOO_LARGE), row(bits=4, streamed=True)])
    markdown, page = reports(tmp_path)
    table = pd.read_csv(tmp_path / "reports" / "m.tsv", sep="\t")
    assert table["bits"].tolist() == [4, 32, 8]
    assert (
        table["time_ms"].isna().tolist() == table["peak_mem_alloc_mb"].isna().tolist() == [False, True, True]
    )
    for shown in (markdown, page, quantsweep("best", "--results", tmp_path).out):
        assert "its time and memory were not measured" in shown and not re.search(r"\b(None|nan)\b", shown)
    for suffix in ("tsv", "md"):
        copy = tmp_path / suffix
        assert quantsweep("import", tmp_path / "reports" / f"m.{suffix}", "--results", copy).code == 0
        assert load_results(copy).set_index("bits")["time_ms"].isna().to_dict() == {
            4: False,
            8: True,
            32: True,
        }
        (answer,) = json.loads(quantsweep("best", "--max-size-mb", "999", "--json", "--results", copy).out)
        assert answer["best"]["bits"] == 4


def test_a_model_that_stops_fitting_is_a_regression_and_one_that_never_did_is_none(tmp_path):
    store_run(tmp_path, [row("base", **TOO_LARGE), row(streamed=True)])
    store_run(tmp_path, [row("base", **TOO_LARGE), row(**TOO_LARGE)], night=1)
    compared = quantsweep("compare", "--json", "--results", tmp_path)
    assert compared.code == 3
    assert json.loads(compared.out)["regressions"] == [
        "m on text: woq, 4 bits: peak memory fits the device → does not fit"
    ]
    assert "Decoding step" in reports(tmp_path)[1]
