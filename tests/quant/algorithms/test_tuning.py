import pytest

from quant.methods.steps import tuning
from quant.runtime.quantizer import quantize_trial
from quant.runtime.session import Session
from tests.tiny import tiny_model, tiny_trial


@pytest.fixture
def run(llama_dir, text_file, calibration_file):
    def run(folder=llama_dir, device_bytes=None, **settings):
        row = Session("cpu", device_bytes=device_bytes).run(
            *tiny_trial(folder, text_file, calibration_file, **settings)
        )
        assert row.status == "ok", row.error
        return row

    return run


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"method": "woq", "bits": 2}, marks=pytest.mark.slow),
        {"method": "gptq", "bits": 2},
        pytest.param(
            {"method": "comb", "bits": 2, "function": "asinh", "params": "ones_naive", "column_scales": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_tuning_lowers_the_kl_of_unseen_text_at_the_same_size(run, settings):
    plain, tuned = run(**settings), run(tune=24, **settings)
    assert tuned.kl_divergence < 0.97 * plain.kl_divergence
    assert tuned.bits_per_weight == plain.bits_per_weight
    assert tuned.layer_errors != plain.layer_errors
    assert 0 < tuned.tune_s < tuned.quantize_s and "discarded" not in tuned.notes


def test_a_result_that_is_worse_on_held_out_windows_is_discarded(run, monkeypatch):
    monkeypatch.setattr(tuning, "LEARNING_RATE", 2.0)
    plain, tuned = (run(method="gptq", bits=4, tune=steps) for steps in (0, 3))
    assert (tuned.kl_divergence, tuned.layer_errors) == (plain.kl_divergence, plain.layer_errors)
    assert "so its result was discarded" in tuned.notes


def test_it_streams_and_takes_experts(run, tmp_path):
    folder = tiny_model(tmp_path, "mixtral")
    resident, streamed = (run(folder, size, method="woq", bits=2, tune=3) for size in (None, 1e6))
    assert (streamed.streamed, streamed.kl_divergence) == (True, resident.kl_divergence)
    assert "discarded" not in streamed.notes


def test_the_norms_that_hold_folded_scales_are_tuned_and_scored_as_they_are_stored(
    llama_dir, text_file, calibration_file, monkeypatch
):
    monkeypatch.setattr(tuning, "LEARNING_RATE", 0.0)
    session, found = Session("cpu"), []
    for steps in (0, 16):
        trial, _, calibration = tiny_trial(
            llama_dir, text_file, calibration_file, method="awq", bits=2, tune=steps
        )
        found.append(quantize_trial(session.load(trial), trial, calibration)[0])
    plain, tuned = found
    assert "discarded" not in tuned.method.notes[-1] and tuned.errors == plain.errors
    assert plain.adjustments and tuned.adjustments.keys() == plain.adjustments.keys()
    assert all(
        0 < (tuned.adjustments[name] / old - 1).abs().max() < 0.2 for name, old in plain.adjustments.items()
    )


def test_a_grid_of_steps_with_a_batch_has_the_plain_untuned_trial(llama_dir, text_file, calibration_file):
    def trial(**settings):
        return tiny_trial(llama_dir, text_file, calibration_file, method="gptq", bits=4, **settings)[0]

    batched = trial(tune=8, tune_batch=4)
    assert trial() == trial(tune=0, tune_batch=4) == batched.untuned
    assert (batched.params_label, trial(tune=8).params_label) == ("fixed_tune8x4", "fixed_tune8")
    with pytest.raises(ValueError, match="tune_batch goes with `tune`"):
        trial(tune_batch=4)
