import json

import numpy as np
import pytest
import yaml
from scipy import stats

from orchestrator.choice.goal import Goal
from orchestrator.choice.paired import difference
from orchestrator.query.best import find_rankings, pick, spec_entry
from orchestrator.query.tradeoffs import pareto_front, savings
from quant.config import MethodConfig
from quant.errors import InputError
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import WINDOWS, comb, large_sweep, row, store_run


def ranking_of(results, *nights):
    for night, rows in enumerate(nights):
        store_run(results, rows, night)
    (ranking,) = find_rankings(results, None, None, None)
    return ranking


@pytest.fixture
def ranking(tmp_path):
    broken = comb("cube", kl=1e-9, status="collapsed", perplexity=1.1)
    return ranking_of(tmp_path, [row("base"), *(row(bits=b) for b in (3, 4, 5, 6, 8)), comb(kl=0.16), broken])


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Goal(), ("woq", 8)),
        (Goal(max_bits=4.1), ("comb_15", 4)),
        (Goal(max_bits=4), ("woq", 3)),  # 4-bit codes take 4.02 with their scales
        (Goal(max_size_mb=190), ("woq", 6)),
        (Goal(max_kl=0.16), ("comb_15", 4)),
        (Goal(max_kl=0.7), ("comb_15", 4)),  # the better of two of one size
        (Goal(max_kl=0.1, max_bits=7), ("woq", 6)),
    ],
)
def test_the_pick(ranking, limits, expected):
    chosen = pick(ranking, limits).row
    assert (chosen["method"], chosen["bits"]) == expected


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Goal(max_bits=3), "fewest bits per weight are 3.02"),
        (Goal(max_kl=0.001), "lowest KL is 0.0025"),
        (Goal(max_wer=0.1), "use --max-kl"),
        (Goal(max_size_mb=float("nan")), "--max-size-mb is nan"),
    ],
)
def test_limits_that_nothing_meets_say_what_is_nearest(ranking, limits, message):
    with pytest.raises(InputError, match=message):
        pick(ranking, limits)


@pytest.mark.parametrize(
    "old", [{"checkpoint": "old"}, {"text": "old"}, {"window": 64}, {"device_name": "Other"}]
)
def test_rows_of_other_content_or_protocols_are_never_ranked_together(tmp_path, old):
    ranking = ranking_of(tmp_path, [row(bits=8, **old)], [row("base"), row(bits=4)])
    assert [r["bits"] for r in ranking.rows] == [4]


def test_tied_is_not_the_same_as_cannot_tell(tmp_path):
    wobble = np.array([1, -1] * 4)
    windows = {
        "asinh": WINDOWS * 0.1,
        "log": WINDOWS * 0.1 + 0.002 + 0.001 * wobble,  # surely worse, but by 2%
        "erf": WINDOWS * 0.1 + 0.002 + 0.03 * wobble,  # 2% worse, give or take 27%
        "tanh": WINDOWS * 0.1 + 0.02 + 0.001 * wobble,  # surely 20% worse
    }
    rows = [comb(name, kl=float(kl.mean()), window_kl=kl.tolist()) for name, kl in windows.items()]
    chosen = pick(ranking_of(tmp_path, rows), Goal())
    found = [[r["function"] for r in group] for group in ([chosen.row], chosen.tied, chosen.undecided)]
    assert found == [["asinh"], ["log"], ["erf"]]


def test_paired_intervals_agree_with_scipy():
    a, b = np.random.default_rng(0).random((2, 12))
    gap = difference("kl_divergence", {"window_kl": list(a)}, {"window_kl": list(b)})
    assert gap.interval == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))
    assert difference("kl_divergence", {"window_kl": [1.0]}, {"window_kl": [2.0]}) is None


def test_the_error_of_a_wer_difference_agrees_with_a_bootstrap():
    random = np.random.default_rng(0)
    words = random.integers(3, 60, 300)
    a, b = random.binomial(words, 0.2), random.binomial(words, 0.1)
    gap = difference("wer", *({"clip_errors": list(errors), "clip_words": list(words)} for errors in (a, b)))
    draws = random.integers(0, 300, (4000, 300))
    assert gap.mean == pytest.approx((a.sum() - b.sum()) / words.sum())
    assert gap.stderr == pytest.approx(((a - b)[draws].sum(1) / words[draws].sum(1)).std(), rel=0.05)


def test_speech_is_ranked_by_wer(tmp_path):
    ranking = ranking_of(
        tmp_path, [row(bits=b, wer=wer, kl_divergence=None) for b, wer in ((4, 0.3), (6, 0.15), (8, 0.16))]
    )
    assert [pick(ranking, limits).row["bits"] for limits in (Goal(), Goal(max_wer=0.3))] == [6, 4]


def test_the_front_is_exactly_the_rows_that_nothing_dominates(tmp_path):
    sizes = np.random.default_rng(0).normal(0, 3, 500).round()
    rows = [
        r | {"model_size_mb": r.get("model_size_mb", 0) + s}
        for r, s in zip(large_sweep(), sizes, strict=True)
    ]
    ranking = ranking_of(tmp_path, rows)
    points = {
        (r["model_size_mb"], r["kl_divergence"])
        for r in rows
        if r["status"] == "ok" and r["method"] != "base"
    }
    expected = sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points))
    assert [(r["model_size_mb"], r["kl_divergence"]) for r in pareto_front(ranking)] == expected


def test_bits_saved_follow_woqs_curve_and_stop_at_its_ends(tmp_path):
    # woq's KL falls fourfold with each bit, so half the KL is half a bit.
    others = [
        comb("asinh", kl=0.32),
        comb("log", kl=0.64 / 8),
        comb("cube", kl=1.28, bits=5),
        comb("erf", kl=1e-9),
    ]
    others.append(comb("tan", kl=0.1, quantized_fraction=0.1))
    found = savings(ranking_of(tmp_path, [row(bits=3), row(bits=4), row(bits=8), *others]))
    assert {s.function: s.bits for s in found} == pytest.approx({"log": 1.5, "asinh": 0.5, "cube": -1.5})


def test_the_spec_entry_gives_the_same_trial_back():
    settings = {"function": "log(sin)", "params": "nlr", "weighted": True, "clip": 1e-5, "group_size": 64}
    entry = yaml.safe_load(spec_entry(row("comb", options=settings, imported_from=None)))
    assert MethodConfig(**entry["methods"][0]) == MethodConfig(method="comb", bits=4, **settings)
    assert entry["calibration"] == {"path": "/data/other.txt", "windows": 16}


def test_the_command(tmp_path):
    store_run(tmp_path, [row(bits=3), row(bits=4), row(bits=8, dataset="b"), row(model="other")])
    assert "name a model with --model: m, other" in quantsweep("best", "--results", tmp_path).err
    assert "did you mean 'other'" in quantsweep("best", "--model", "othre", "--results", tmp_path).err
    done = quantsweep("best", "--model", "m", "--max-bits", 4, "--results", tmp_path)
    assert done.code == 0 and "no working trial of m on b meets --max-bits 4" in done.err
    for line in (
        "Ship woq, 3 bits",
        "- {method: woq, bits: 3}",
        "Just past the limit, woq, 4 bits",
        "Pareto front",
    ):
        assert line in done.out
    answers = json.loads(quantsweep("best", "--model", "m", "--results", tmp_path, "--json").out)
    assert [(answer["dataset"], answer["best"]["bits"]) for answer in answers] == [("b", 8), ("text", 4)]
