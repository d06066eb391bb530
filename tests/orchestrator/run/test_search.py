import json
import random
from collections import Counter

import pytest
from scipy import stats

from orchestrator import SweepSpec, run_sweep
from orchestrator.planning.dry_run import dry_run
from orchestrator.run.search import loop
from orchestrator.run.search.race import Race
from orchestrator.spec import Search
from quant.config.catalog import MethodInfo
from quant.config.trial import digest

ALL = [{"method": "comb", "function": "all", "bits": 4}]


@pytest.fixture
def search(sweep):
    sweep.change(methods=ALL, calibration="./other.txt", search={})
    return sweep


def outcome(sweep):
    return {row["function"] or "base": row["status"] for row in sweep.rows()}


def test_the_bound_is_that_of_a_one_sided_paired_t_test():
    leader, other = [0.10, 0.31, 0.22, 0.45, 0.18], [0.13, 0.33, 0.27, 0.46, 0.22]
    race = Race(Search(), ["other", "leader"], scores={"other": other, "leader": leader})
    (drop,) = race.judge()
    expected = stats.ttest_rel(other, leader, alternative="greater").confidence_interval(0.9).low
    assert (drop.candidate, race.alive) == ("other", ["leader"])
    assert drop.evidence["lower_bound"] == pytest.approx(expected)


def test_one_that_may_still_be_better_stays_in():
    race = Race(Search(), ["a", "b"], scores={"a": [0.1, 0.3, 0.1, 0.3], "b": [0.3, 0.1, 0.3, 0.11]})
    assert race.judge() == []
    assert [drop.evidence["stage"] for drop in race.close("time was up")] == ["cut"]
    assert race.alive == ["a"]


def test_noisy_races_nearly_always_end_within_five_percent_of_the_best():
    good = 0
    for seed in range(200):
        rng = random.Random(seed)
        truth = {str(n): rng.uniform(1, 1.5) for n in range(19)}
        race = Race(Search(), list(truth))
        for start, stop in race.rounds():
            for hardness in (rng.uniform(0.5, 1.5) for _ in range(start, stop)):
                for name in race.alive:
                    race.scores.setdefault(name, []).append(truth[name] * hardness * rng.gauss(1, 0.08))
            race.judge()
        race.close("the end")
        good += truth[race.alive[0]] <= 1.05 * min(truth.values())
    assert good >= 190


def test_only_the_finalist_is_scored_and_the_rest_carry_their_evidence(search):
    search.execute()
    assert Counter(outcome(search).values()) == {"ok": 2, "pruned": 18}
    assert {event["name"] for event in search.events()} in (
        {"run base", "run asinh"},
        {"run base", "run atan"},
    )
    pruned = {row["function"]: row for row in search.rows() if row["status"] == "pruned"}
    screened, raced = (json.loads(pruned[name]["evidence"]) for name in ("erf", "identity"))
    assert (screened["stage"], screened["fit_error"]) == ("screen", pytest.approx(0.295))
    assert (raced["stage"], len(raced["window_kl"]), raced["lower_bound"] > 0) == ("race", 4, True)
    assert not search.events("race erf")
    assert all(row["error"] and row["kl_divergence"] is None for row in pruned.values())


def test_each_width_has_its_own_race_and_finalists(search):
    search.change(
        methods=[{"method": "comb", "function": "all", "bits": [3, 4]}],
        search={"finalists": 2, "screen": None},
    )
    search.execute()
    kept = {(row["function"], row["bits"]) for row in search.rows() if row["status"] == "ok"}
    assert kept == {(None, 32), ("asinh", 3), ("atan", 3), ("asinh", 4), ("atan", 4)}


def test_a_search_again_does_nothing_and_a_plain_run_measures_the_pruned(search):
    search.execute()
    calls = len(search.events("race")), len(search.events("check"))
    assert len(search.execute().rows) == len(search.rows()) == 20
    assert (len(search.events("race")), len(search.events("check"))) == calls
    assert all(each.reused for each in dry_run(SweepSpec.from_file(search.path), search.results).trials)
    search.change(search=None)
    search.execute()
    assert len(search.events()) == 20


def test_a_budget_ends_the_race_and_the_same_command_goes_on(search):
    search.change(search={"budget": 0.3, "screen": None})
    search.script({"race": 0.2})
    search.execute()
    assert len(search.events("race")) < 4
    assert Counter(outcome(search).values()) == {"ok": 2, "pruned": 18}
    assert any("time budget" in row["error"] for row in search.rows() if row["error"])
    search.change(search={"screen": None})
    search.script({})
    search.execute()
    asked = [(event["name"], *event["windows"]) for event in search.events("race")]
    assert len(asked) == len(set(asked))
    assert "ok" in (outcome(search)["asinh"], outcome(search)["atan"])


def test_a_candidate_that_breaks_gets_its_true_row_and_spoils_no_race(search):
    search.change(search={"screen": None})
    search.script({"race asinh": "nan", "race sin": "raise", "run sin": "raise"})
    search.execute()
    assert [outcome(search)[name] for name in ("asinh", "sin", "atan")] == ["pruned", "failed", "ok"]


def test_a_real_search_keeps_the_grids_winner_and_its_score(tmp_path, llama_dir, text_file, calibration_file):
    spec = {
        "models": [llama_dir],
        "datasets": [text_file],
        "calibration": {"path": calibration_file, "windows": 4},
        "eval": {"window": 64, "max_tokens": 1024},
        "methods": [
            {"method": "comb", "function": ["cube", "identity", "sqrt"], "bits": 3},
            {"method": "woq", "bits": 3, "weighted": [False, True]},
        ],
    }
    grid = run_sweep(spec, tmp_path / "grid", in_process=True).query("method != 'base'")
    found = run_sweep(spec | {"search": {}}, tmp_path / "search", in_process=True)
    (winner,) = found.query("method != 'base' and status == 'ok'").itertuples()
    assert winner.kl_divergence <= 1.05 * grid.kl_divergence.min()
    assert winner.kl_divergence == grid.set_index("trial_id").kl_divergence[winner.trial_id]


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "plug-in"])
def test_a_journal_of_format_1_answers_only_trials_known_to_compute_in_float32(search, monkeypatch, kind):
    search.change(models=[{"path": "./model", "dtype": "bfloat16" if kind == "bfloat16" else "float32"}])

    def as_released(self, trial, *windows):
        corpus = self.coordinator.plan.corpora[trial.dataset.name]
        old_id = trial.model_copy(update={"logits_dtype": None}).trial_id
        return digest([2, old_id, corpus.calibration.fingerprint, corpus.reserved, windows])

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "question", as_released)
        search.execute()
    raced = len(search.events("race"))
    if kind == "plug-in":
        monkeypatch.setattr(loop, "method_info", lambda _: MethodInfo("some:Plugin", plugin=True))
    search.execute()
    assert raced and len(search.events("race")) == (raced if kind == "float32" else 2 * raced)
