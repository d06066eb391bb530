"""`best` and the reports show what a search picked, and say so when the newest night stopped with an error."""

import json
import re
import shutil
from datetime import UTC, datetime

import pytest

from orchestrator.report import write_reports
from orchestrator.store import read_manifests, write_manifest
from orchestrator.store.manifest import Finalist, Pick
from orchestrator.store.nightly_state import NightError, editing
from tests.orchestrator.query.test_shipping import VLLM, best, filed
from tests.orchestrator.rows import row, store_run
from tests.release.stored import Stored

ROWS = {bits: filed(row(bits=bits), 20.0 * bits, VLLM) for bits in (4, 5, 6, 8)}  # 6 is the first within 0.05


def search(results, bits, night, sweep="auto", met=True, **goal):
    """A search that reused every row."""
    grid = (read_manifests(results) or [store_run(results, list(ROWS.values()))])[0]
    run = store_run(results, [], night, sweep, spec={"search": {"confidence": 0.9, **goal}})
    run.rows = grid.rows
    first = Finalist(trial_id=ROWS[bits]["trial_id"], windows=4, kl=0.1, upper_bound=0.1)
    run.picks = [Pick(model="m", dataset="text", candidates=4, raced=2, finalists=[first], met=met)]
    write_manifest(results, run)


def reports(results):
    write_reports(results)
    return [(results / "reports" / name).read_text() for name in ("m.html", "m.md", "index.html")]


def recommended(page):
    """The heading of the recommendation for any runtime, and for each that has one."""
    return dict(re.findall(r'data-runtime="([^"]*)">\s*<div[^>]*"recommended".*?<h2>(.*?)</h2>', page, re.S))


def test_the_reports_recommend_what_the_release_wrote(tmp_path):
    sweep = Stored("fixtures-2d144a4").folder / "sweep"
    results = shutil.copytree(sweep / "results", tmp_path / "results")
    write_reports(results)
    recommendations = (results / "reports/model.md").read_text().partition("## Results")[0]
    exported = re.findall(r"quantsweep export (\w+)", recommendations)
    cards = [(sweep / export / "README.md").read_text() for export in ("auto-gguf", "auto-vllm")]
    assert [trial_id in card for trial_id, card in zip(exported, cards, strict=True)] == [True, True]


def test_best_keeps_its_answer_and_names_the_searchs_pick_with_its_goal(tmp_path):
    search(tmp_path, 5, 1, runtime="vllm", max_size_mb=110.0)
    aim = "as the lowest KL within 110 MB under vllm, on the validation text"
    out = best(tmp_path).out
    assert "Ship woq, 8 bits" in out
    assert f"The search auto picked woq, 5 bits (KL 0.160, 100.0 MB, id {ROWS[5]['trial_id']}) {aim}." in out
    assert f"The search auto picked this trial {aim}." in best(tmp_path, "--max-size-mb", 110).out
    (found,) = json.loads(best(tmp_path, "--json").out)[0]["searches"]
    assert (found["goal"], found["met"]) == ({"runtime": "vllm", "max_size_mb": 110}, True)
    assert found["pick"]["trial_id"] == ROWS[5]["trial_id"]
    assert all("woq, 5 bits" in text and f"auto picked it {aim}" in text for text in reports(tmp_path))


def test_each_runtime_gets_the_newest_search_that_was_made_for_it(tmp_path):
    search(tmp_path, 4, 1, runtime="vllm", max_size_mb=90.0)
    search(tmp_path, 5, 2, runtime="vllm", max_kl=0.15)
    page = reports(tmp_path)[0]
    assert list(recommended(page).items()) == [
        ("", "Ship woq, 5 bits"),
        ("vllm", "Ship woq, 5 bits"),
        ("transformers", "Ship woq, 6 bits"),
    ]
    assert "on the test text is over the limit of 0.15" in page and "within 90 MB" not in page
    assert "on the test text, that goal would pick woq, 6 bits." in page
    search(tmp_path, 8, 3, sweep="other", runtime="transformers", max_size_mb=200.0)
    assert list(recommended(reports(tmp_path)[0]).values()) == [f"Ship woq, {n} bits" for n in (8, 5, 8)]


def test_a_missed_goal_is_told_and_not_recommended(tmp_path):
    search(tmp_path, 4, 1, met=False, max_size_mb=1.0)
    page = reports(tmp_path)[0]
    assert recommended(page)[""] == "Ship woq, 6 bits"
    assert all("auto missed its goal, and woq, 4 bits" in text for text in (page, best(tmp_path).out))


@pytest.mark.parametrize("change", [{"checkpoint": "b" * 16}, {"device_name": "Other"}])
def test_a_pick_holds_only_for_its_checkpoint_and_hardware(tmp_path, change):
    search(tmp_path, 5, 1, max_size_mb=110.0)
    store_run(tmp_path, [filed(row(bits=bits, **change), 20.0 * bits, VLLM) for bits in (5, 6)], night=2)
    assert recommended(reports(tmp_path)[0])[""] == "Ship woq, 6 bits"
    assert "The search" not in best(tmp_path).out


def test_a_night_that_stopped_with_an_error_is_told_with_the_trials_of_its_sweep(tmp_path):
    store_run(tmp_path, [ROWS[6]])
    store_run(tmp_path, [ROWS[4]], night=1, sweep="by-day")
    with editing(tmp_path, "s") as state:
        state.night_error = NightError(at=datetime(2025, 1, 3, tzinfo=UTC), text="no\nworker")
    told = "The newest nightly run of s stopped with an error on 2025-01-03, so it did not check this trial: no worker."
    assert all(told in text for text in (best(tmp_path).out, *reports(tmp_path)[:2]))
    assert json.loads(best(tmp_path, "--json").out)[0]["warnings"] == [told]
    assert "nightly" not in best(tmp_path, "--max-bits", 5).out
