import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from orchestrator.run.search.contest import Candidate, Contest, contests
from orchestrator.spec import Search

WINDOWS = [0.8, 1.3, 0.9, 1.1, 0.7, 1.2]


def play(truth, **rules):
    """`truth` maps a name to its size, its KL, its forecast, and its KL once it is tuned."""
    entrants = [
        Candidate(name, [Candidate(f"{name} tuned")], forecast, size_mb=size, runs_on=["vllm (SM80+)"])
        for name, (size, _, forecast, _) in truth.items()
    ]
    contest, waves = Contest(Search(**{"finalists": 2, **rules}), entrants), []
    for wave in contest.waves():
        waves.append([each.name for each in wave])
        for each in wave:
            size, kl, _, tuned = truth[each.name.removesuffix(" tuned")]
            each.size_mb, each.runs_on = size, ["vllm (SM80+)"]
            each.window_kl = [share * (tuned if "tuned" in each.name else kl) for share in WINDOWS]
    return contest, waves


def ladder(seed, scale):
    """KL falls by a fifth with each size. Forecasts are off by `scale`, and by up to a tenth besides."""
    rng = random.Random(seed)
    kls = {size: 0.8**size * rng.uniform(0.95, 1.05) for size in range(1, 31)}
    return {f"at {size}": (size, kl, kl * scale * rng.uniform(0.9, 1.1), kl) for size, kl in kls.items()}


def bound(kl):
    return (
        stats.ttest_1samp([kl * share for share in WINDOWS], 0, alternative="less")
        .confidence_interval(0.9)
        .high
    )


@given(st.integers(0, 1000), st.floats(0.2, 5), st.integers(1, 35))
def test_the_pick_is_the_lowest_kl_that_fits(seed, scale, limit):
    truth = ladder(seed, scale)
    contest, waves = play(truth, max_size_mb=limit)
    assert (
        contest.finalists[0].name
        == min((kl, name) for name, (size, kl, *_) in truth.items() if size <= limit)[1]
    )
    assert len(waves[0]) <= 3


@given(st.integers(0, 1000), st.floats(0.2, 5), st.floats(0.002, 0.7))
def test_the_pick_is_the_smallest_within_the_kl_however_the_forecasts_are_scaled(seed, scale, limit):
    truth = ladder(seed, scale)
    contest, _ = play(truth, max_kl=limit)
    assert contest.finalists[0].size_mb == min(size for size, kl, *_ in truth.values() if bound(kl) <= limit)
    assert contest.goal.meets(contest.finalists[0])
    assert sum(each.asked for each in contest.entrants) <= 7


def test_only_finalists_are_tuned_and_tuning_can_change_the_pick():
    truth = {
        "a": (9, 0.10, 1, 0.10),
        "b": (9, 0.11, 1.1, 0.08),
        "c": (9, 0.12, 1.2, 0.01),
        "d": (9, 0.5, 5, 0.01),
    }
    contest, waves = play(truth, max_size_mb=10)
    assert waves == [["a", "b", "c"], ["a tuned", "b tuned"]]
    assert [each.name for each in contest.finalists] == ["b tuned", "a"]
    stages = {drop.candidate: drop.evidence["stage"] for drop in contest.drops()}
    assert stages == {
        "a tuned": "race",
        "b": "race",
        "c": "race",
        "c tuned": "tune",
        "d": "screen",
        "d tuned": "tune",
    }


def test_a_forecast_never_decides_alone():
    contest, waves = play(
        {"a": (9, 0.4, 1, 0.4), "b": (9, 0.3, 3, 0.3), "c": (9, 0.9, 4, 0.9)}, max_size_mb=10
    )
    assert (waves[0], contest.finalists[0].name) == (["a", "b"], "b")


def test_tuning_can_bring_a_smaller_file_within_the_kl():
    truth = {"small": (5, 0.11, 0.11, 0.07), "large": (6, 0.06, 0.06, 0.05)}
    assert play(truth, max_kl=0.1)[0].finalists[0].name == "small tuned"


def test_a_mean_within_the_kl_is_not_enough():
    contest, _ = play({"small": (5, 0.099, 0.099, 0.099), "large": (6, 0.05, 0.05, 0.05)}, max_kl=0.1)
    assert contest.finalists[0].size_mb == 6
    assert contest.goal.upper_bound(contest.finalists[0]) == pytest.approx(bound(0.05))


@pytest.mark.parametrize(
    ("limits", "closest"),
    [({"max_kl": 1e-9}, 30), ({"max_size_mb": 0.5}, 1), ({"max_kl": 1e-9, "max_size_mb": 7}, 7)],
)
def test_if_nothing_meets_the_goal_the_closest_is_named(limits, closest):
    contest, _ = play(ladder(0, 1), **limits)
    assert contest.finalists[0].size_mb == closest
    assert not contest.goal.meets(contest.finalists[0])


def test_a_collapsed_favourite_gives_way_to_the_next():
    contest, waves = play({"a": (9, math.nan, 1, 0.1), "b": (9, 0.5, 5, 0.5)}, max_size_mb=10, finalists=1)
    assert waves == [["a"], ["b"], ["b tuned"]]
    assert [each.name for each in contest.finalists] == ["b"]
    assert "not finite" in contest.drops()[0].reason


def test_what_the_runtime_does_not_load_is_never_scored():
    contest, waves = play({"a": (9, 0.1, 1, 0.1)}, runtime="llama.cpp")
    assert (waves, contest.finalists) == ([], [])
    assert {drop.reason for drop in contest.drops()} == {"llama.cpp does not load it"}


@pytest.mark.parametrize(("second", "raced"), [(0.2, ["a"]), (0.11, ["a", "b"])])
def test_a_trusted_forecast_races_only_the_best_that_are_close(second, raced):
    truth = {name: (9, kl, kl, kl) for name, kl in (("a", 0.1), ("b", second), ("c", second + 0.01))}
    assert play(truth, max_size_mb=9, screen=1.25, trust_forecast=True)[1][0] == raced
    assert len(play(truth, max_size_mb=9, screen=1.25)[1][0]) > len(raced)


def finish(contest, kls):
    """Plays a contest, and returns the names of those that were scored."""
    for wave in contest.waves():
        for each in wave:
            each.window_kl = [share * kls[each.name] for share in WINDOWS]
    return [each.name for each in contest.entrants if each.asked]


def entrant(name, size, forecast=None, **known):
    return Candidate(name, forecast=forecast, size_mb=size, **known)


def test_each_size_has_a_pick_and_a_lone_candidate_is_not_raced():
    entrants = [entrant("a", 9, 0.4), entrant("b", 19, 0.2), entrant("c", 20, 0.21), entrant("over", 50, 0.1)]
    none, first, second, last = contests(Search(sizes_mb=[30, 10, 20, 1, 25]), entrants)
    scored = [finish(each, {"b": 0.3, "c": 0.2, "over": 0.1}) for each in (none, first, second, last)]
    assert scored == [[], [], ["b", "c"], ["over"]]
    assert [each.finalists[0].name for each in (first, second)] == ["a", "c"]
    assert [each.met for each in (none, first, second, last)] == [False, True, True, False]


def test_a_cache_counts_towards_the_size_and_its_harm_is_measured_whatever_the_forecast():
    entrants = [
        entrant("16", 2, 0.9, cache_mb=8),
        entrant("8", 6, 0.1, cache_mb=4),
        entrant("4", 8, 0.01, cache_mb=2),
        entrant("over", 8, 0.01, cache_mb=4),
    ]
    contest = Contest(Search(max_size_mb=10, trust_forecast=True), entrants)
    assert finish(contest, {"16": 0.9, "8": 0.1, "4": 0.3}) == ["16", "8", "4"]
    assert contest.finalists[0].name == "8"


@pytest.mark.parametrize(
    ("limits", "pick"),
    [({}, "8, cache"), ({"max_kl": 0.5}, "4"), ({"max_kl": 0.02}, "8"), ({"max_size_mb": 4.5}, "4")],
)
def test_the_fastest_within_the_kl_or_within_that_of_the_usual_choice_wins(limits, pick):
    entrants = [
        entrant("usual", 5, 0.1, kept=True),
        entrant("8", 8, work=(8, 16)),
        entrant("8, cache", 8, work=(8, 8)),
        entrant("4", 4, work=(4, 16)),
    ]
    contest = Contest(Search(prefer="throughput", **limits), entrants)
    finish(contest, {"usual": 0.1, "8": 0.01, "8, cache": 0.05, "4": 0.2})
    assert (contest.finalists[0].name, contest.met) == (pick, True)
