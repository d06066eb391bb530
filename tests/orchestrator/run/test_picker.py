import json

import pytest

from orchestrator.store import read_manifests


@pytest.fixture
def search(sweep):
    methods = [{"method": "gptq", "bits": [2, 3, 4, 6, 8], "tune": [0, 8]}]
    sweep.change(methods=methods, calibration="./other.txt", search={"max_size_mb": 5, "max_windows": 4})
    return sweep


def measured(sweep):
    return sorted((row["bits"], row["params"]) for row in sweep.rows() if row["status"] == "ok")


def picked(sweep, manifest):
    (pick,) = manifest.picks
    row = next(row for row in sweep.rows() if row["trial_id"] == pick.finalists[0].trial_id)
    return row["bits"], row["params"], pick.met


def test_only_the_pick_is_tuned_and_scored_on_the_test_text(search):
    manifest = search.execute()
    assert picked(search, manifest) == (4, "fixed_tune8", True)
    assert measured(search) == [(4, "fixed_tune8"), (32, "----")]
    assert [event["name"] for event in search.events("validate")] == ["validate 4"] * 2
    assert len(search.rows()) == 11
    assert read_manifests(search.results)[0].picks == manifest.picks


def test_a_second_run_asks_nothing_and_picks_the_same(search):
    first, events = search.execute(), (search.folder / "events.jsonl").read_text()
    assert search.execute().picks == first.picks
    assert (search.folder / "events.jsonl").read_text() == events
    assert len(search.rows()) == 11


def test_stored_test_scores_play_no_part(search):
    rules = search.spec["search"]
    search.change(search=None)
    search.execute()
    search.change(search=rules)
    assert picked(search, search.execute()) == (4, "fixed_tune8", True)
    assert len(search.events("validate")) == 2


@pytest.mark.parametrize("goal", [{"max_size_mb": 5}, {}])
def test_kept_trials_are_scored_once_whatever_their_fate(search, goal):
    search.change(search={**goal, "keep": {"bits": [4, 8], "tune": 0}})
    search.execute()
    assert {(4, "fixed"), (8, "fixed")} <= set(measured(search))
    ids = [event["trial_id"] for event in search.events("run")]
    assert len(ids) == len(set(ids))


def test_a_kept_trial_races_whatever_its_forecast_if_it_fits(search):
    search.change(search={"max_size_mb": 5, "keep": {"bits": [2, 8], "tune": 0}})
    search.execute()
    assert {event["name"] for event in search.events("validate")} == {"validate 2", "validate 4"}


def test_a_candidate_that_fails_gets_its_true_status_and_the_next_is_picked(search):
    search.script({"validate 4": "raise", "run 4": "raise"})
    assert picked(search, search.execute()) == (3, "fixed_tune8", True)
    assert [row["status"] for row in search.rows() if (row["bits"], row["params"]) == (4, "fixed")] == [
        "failed"
    ]


def test_without_forecasts_all_candidates_race(search):
    search.script({"forecast": "raise"})
    assert picked(search, search.execute()) == (4, "fixed_tune8", True)
    assert len(search.events("validate")) == 6


def test_a_spent_budget_still_gives_a_pick_and_the_next_run_tunes_it(search):
    search.change(search=search.spec["search"] | {"budget": 0.01})
    search.script({"validate": 0.05})
    assert picked(search, search.execute()) == (4, "fixed", True)
    assert [
        json.loads(row["evidence"])["stage"] for row in search.rows() if row["params"] == "fixed_tune8"
    ].count("cut") == 1
    assert picked(search, search.execute()) == (4, "fixed_tune8", True)
