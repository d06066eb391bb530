"""What `auto` claims of its pick beside the usual choice."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from orchestrator.auto.candidates import Candidates
from orchestrator.auto.evidence import Evidence
from orchestrator.choice.goal import Goal
from orchestrator.choice.paired import kl_ratio
from orchestrator.store.manifest import Finalist, Pick

THEIRS = [0.02, 0.05, 0.03, 0.04, 0.06, 0.04]


def row(method, window_kl, **kinds):
    return {
        "trial_id": method,
        "method": method,
        "dataset": "mixed",
        "window_kl": window_kl,
        "kl_divergence": np.mean(window_kl),
        "kl_by_kind": [{"kind": kind, "kl": kl, "stderr": 0.0012, "tokens": 9} for kind, kl in kinds.items()],
        "file_size_mb": 10.0,
        "eval_tokens": 99,
        "kl_noise": 0.0,
    }


def said(pick, usual, kl=0.1, **tuning):
    candidates = Candidates(Goal("llama.cpp", 10), [], None, "Q4_K_M")
    first = Finalist(trial_id="gguf", windows=6, kl=kl, upper_bound=0.2, **tuning)
    found = Pick(model="m", dataset="mixed", candidates=2, raced=2, finalists=[first], met=True)
    return " ".join(
        Evidence(SimpleNamespace(candidates=candidates), found, [pick], usual, [], None).sentences()
    )


def test_a_gain_is_claimed_only_beyond_the_error_bars():
    usual = row("imatrix", THEIRS)
    clear, unclear = [0.011, 0.024, 0.016, 0.019, 0.031, 0.019], [0.03, 0.02, 0.04, 0.02, 0.07, 0.03]
    assert "It has 0.50 times the KL of Q4_K_M (0.47 to 0.53 at 95%" in said(row("gguf", clear), usual)
    assert "cannot tell its KL from that of Q4_K_M" in (text := said(row("gguf", unclear), usual))
    assert "times the KL" not in text and "imitates llama-quantize" in text


def test_the_interval_of_the_ratio_covers_the_truth_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        theirs = stats.gamma.rvs(8, size=18, random_state=random)
        ours = 0.6 * theirs * stats.gamma.rvs(20, scale=1 / 20, size=18, random_state=random)
        low, high = kl_ratio(row("a", ours.tolist()), row("b", theirs.tolist())).interval
        covered += low <= 0.6 <= high
    assert covered / 400 == pytest.approx(0.95, abs=0.035)


def test_it_warns_of_each_kind_that_is_worse_though_the_mean_is_better():
    usual = row("llama_quantize", THEIRS, chat=0.05, code=0.02)
    text = said(row("gguf", [kl / 2 for kl in THEIRS], chat=0.01, code=0.03), usual)
    assert "Warning: its KL is higher than that of Q4_K_M on code (0.03 against 0.02)." in text
    assert "Warning" not in said(row("gguf", THEIRS, chat=0.01, code=0.01), usual)


@pytest.mark.parametrize(
    "kl, before, after, sentence",
    [
        (0.1, 0.125, 0.1, "Tuning lowered its KL on the validation windows by 20.0%, from 0.125 to 0.1."),
        (
            0.1,
            0.1,
            0.11,
            "Tuning did not lower its KL on the validation windows: 0.11 with it, and 0.1 without.",
        ),
        (0.1, None, None, None),
    ],
)
def test_it_says_what_tuning_gained(kl, before, after, sentence):
    text = said(row("gguf", THEIRS), None, kl=kl, untuned_kl=before, tuned_kl=after)
    assert sentence in text if sentence else "Tuning" not in text
