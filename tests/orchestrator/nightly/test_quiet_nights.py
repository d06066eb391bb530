"""Five nights of a real tiny model that must not pass in silence. Each fails, and tells its cause."""

import math

import pytest

from orchestrator.store.nightly_state import read_state
from tests.orchestrator.nightly.faults import lock_held, noisier, one_word_changed, scaled_checkpoint


def failed_with(done, webhook, code, cause):
    return done.code == code and cause in done.out + done.err and cause in webhook.texts[-1]


def test_kl_rises_hundreds_of_times_while_perplexity_stays(sweep, webhook):
    sweep.night()
    with noisier(8, 0.15):
        done = sweep.night()
    before, after = sweep.rows().query("bits == 8").sort_values("created_at").itertuples()
    assert after.kl_divergence > 100 * before.kl_divergence
    assert after.perplexity == pytest.approx(before.perplexity, rel=0.005)
    assert failed_with(done, webhook, 3, "woq, 8 bits: KL ") and "1 regression " in done.out


def test_a_changed_word_does_not_hide_a_broken_model(sweep, webhook):
    sweep.night()
    with one_word_changed(sweep.text):
        assert sweep.night().code == 0
        with scaled_checkpoint(sweep.model, 10):
            done = sweep.night()
    broken = sweep.rows().query("method == 'base'").perplexity.max()
    assert broken > 50_000
    assert failed_with(done, webhook, 3, f"→ {broken:,.0f}") and "changed: model content, data" in done.out


def test_the_only_quantized_trial_is_replaced(sweep, webhook):
    sweep.write(bits=8)
    sweep.night()
    sweep.write(bits=3)
    assert failed_with(sweep.night(), webhook, 2, "woq, 3 bits: not compared, since it is not in")
    assert "quality was not checked" in (sweep.results / "reports" / "index.html").read_text()
    assert sweep("compare").code == 2
    assert sweep("accept", "latest").code == sweep.night().code == 0


def test_a_model_of_nans_never_becomes_the_baseline(sweep, webhook):
    with scaled_checkpoint(sweep.model, math.nan):
        done = sweep.night()
    assert failed_with(done, webhook, 2, "base is not healthy: collapsed (the output is not finite)")
    assert read_state(sweep.results, "s").baseline is None and "not healthy" in sweep("accept", "latest").err
    assert "this run is the baseline" in sweep.night().out


def test_a_hung_run_holds_the_lock(sweep, webhook):
    with lock_held(sweep.results, "s", hours=24):
        assert failed_with(sweep.night(), webhook, 2, "has held the lock for 24 h")
