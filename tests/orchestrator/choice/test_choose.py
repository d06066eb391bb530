"""`choose` against an answer by brute force, and the page's table of answers against `best`."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from orchestrator.choice.goal import Goal, Scored
from orchestrator.choice.pick import choose
from orchestrator.query.best import find_rankings, pick
from orchestrator.report.choices import choices_of
from orchestrator.run.search.contest import Candidate, Contest
from orchestrator.spec import Search
from quant.errors import InputError
from tests.orchestrator.query.test_shipping import VLLM, filed
from tests.orchestrator.rows import WINDOWS, row, store_run


def noisy(rng, kl):
    return [kl * share * rng.lognormvariate(0, 0.15) for share in WINDOWS]


def some_trial(rng):
    windows = noisy(rng, rng.choice([0.02, 0.021, 0.023, 0.04, 0.1]))
    return Scored(
        size_mb=rng.randint(1, 6),
        has_file_size=rng.random() < 0.9,
        bits=rng.randint(2, 8),
        window_kl=windows,
        score=np.mean(windows) if rng.random() < 0.9 else math.inf,
        runs_on=rng.sample(["a", "b", "c"], 2),
    )


def some_goal(rng):
    return Goal(
        rng.choice(["", "a"]),
        max_size_mb=rng.choice([None, rng.randint(0, 6)]),
        max_bits=rng.choice([None, None, rng.randint(2, 8)]),
        max_kl=rng.choice([None, rng.uniform(0.015, 0.05)]),
        confidence=rng.choice([None, 0.9]),
        prefer_smaller=rng.random() < 0.5,
    )


def brute_force(trials, goal):
    """Returns the trial that the manual asks for, and which of its rules decided."""

    def bound(trial):
        if goal.confidence is None:
            return trial.loss
        return stats.t.ppf(goal.confidence, 7, trial.loss, np.std(trial.window_kl, ddof=1) / math.sqrt(8))

    def alike(trial, best):
        comparable = trial.has_file_size == best.has_file_size and trial.loss <= 1.25 * best.loss
        return comparable and stats.ttest_rel(np.log(trial.window_kl), np.log(best.window_kl)).pvalue >= 0.05

    usable = [t for t in trials if t.loss < math.inf and goal.runtime in ("", *t.runs_on)]
    fitting = [t for t in usable if goal.max_size_mb is None or t.size_mb <= goal.max_size_mb]
    fitting = [t for t in fitting if goal.max_bits is None or t.bits <= goal.max_bits]
    if not fitting:
        return min(usable, key=lambda t: (t.size_mb, t.loss), default=None), "too large"
    if goal.max_kl is not None:
        if good := [t for t in fitting if bound(t) <= goal.max_kl]:
            return min(good, key=lambda t: (t.size_mb, t.loss)), "smallest"
        return min(fitting, key=bound), "too poor"
    best = min(fitting, key=lambda t: t.loss)
    if goal.prefer_smaller and (
        smaller := [t for t in fitting if t.size_mb < best.size_mb and alike(t, best)]
    ):
        return min(smaller, key=lambda t: (t.size_mb, t.loss)), "alike"
    return best, "lowest"


def test_the_pick_is_that_of_brute_force():
    rng, rules = random.Random(0), Counter()
    for _ in range(600):
        trials, goal = [some_trial(rng) for _ in range(rng.randint(0, 9))], some_goal(rng)
        found, (expected, rule) = choose(trials, goal), brute_force(trials, goal)
        rules[rule] += 1
        assert sorted(map(id, found.ranked)) == sorted(map(id, trials))
        assert bool(found.within) == (not rule.startswith("too"))
        assert (found.instead_of is not None) == (rule == "alike")
        assert expected is None or found.ranked[0] is expected
    assert len(rules) == 5 and min(rules.values()) >= 10


@pytest.mark.parametrize(
    ("limits", "small", "large"),
    [
        ({"max_size_mb": 130}, 0.0102 * WINDOWS * ([1.1, 0.9] * 4), 0.01 * WINDOWS),
        ({"max_size_mb": 130, "max_kl": 0.1}, 0.099 * WINDOWS, 0.05 * WINDOWS),
    ],
)
def test_a_search_and_best_differ_only_as_their_goals_say(tmp_path, limits, small, large):
    """A search wants the lowest KL itself, and a bound within the limit. `best` takes a near tie, and a mean."""
    rows = [
        filed(row(bits=bits, kl=float(kl.mean()), window_kl=kl.tolist()), size)
        for bits, kl, size in ((4, small, 100.0), (5, large, 120.0))
    ]
    store_run(tmp_path, rows)
    entrants = [Candidate("", size_mb=r["file_size_mb"], window_kl=r["window_kl"]) for r in rows]
    contest = Contest(Search(**limits), entrants)
    list(contest.waves())
    assert contest.finalists[0].size_mb == 120
    assert choose(entrants, Goal(**limits, confidence=0.9)).within[0].size_mb == 120
    assert pick(find_rankings(tmp_path, None, None, None)[0], Goal(**limits)).row["file_size_mb"] == 100
    assert choose(entrants, Goal(**limits, prefer_smaller=True)).within[0].size_mb == 100


@pytest.mark.parametrize("seed", range(4))
def test_the_answer_that_the_page_looks_up_is_that_of_best_at_every_budget(tmp_path, seed):
    rng, rows = random.Random(seed), []
    for number in range(14):
        windows = noisy(rng, rng.choice([0.02, 0.021, 0.023, 0.04]))
        made = row(kl=float(np.mean(windows)), window_kl=windows, options={"group_size": 8 * (number + 1)})
        rows.append(filed(made, float(rng.randint(1, 9)), rng.choice([VLLM, VLLM[1:], ["llama.cpp"]])))
    store_run(tmp_path, rows)
    (ranking,) = find_rankings(tmp_path, None, None, None)
    for choices in choices_of(ranking):
        for budget in range(11):
            steps = [
                step for step in choices.steps if step.limit.name == "max_size_mb" and step.least <= budget
            ]
            goal = Goal(choices.runtime or "", budget)
            if not steps:
                with pytest.raises(InputError):
                    pick(ranking, goal)
                continue
            shown, answer = steps[-1].pick, pick(ranking, goal)
            assert (shown.row, shown.tied, shown.undecided) == (answer.row, answer.tied, answer.undecided)
