import pytest
import torch
from transformers import AutoModelForCausalLM

from quant.cache import Cache
from quant.config import MethodConfig
from quant.errors import InputError
from quant.runtime import quantizer
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.racing import race_windows
from quant.runtime.session import Session
from quant.runtime.skeleton import Skeleton
from quant.targets.compressed.container import Compressed
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.tiny import tiny_trial

GPTQ = {"rounding": "gptq", "group_size": 32}
MIXED = {"target_bits": 4.6, "allowed_bits": "2+3+4+8"}


@pytest.fixture(scope="module")
def trial_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    model = tiny_gguf_model(folder / "model", dtype="bfloat16")
    for seed, name in enumerate(["test.txt", "validation.txt"]):
        (folder / name).write_text(sample_text(seed, 1500))
    settings = {"window": 160, "max_tokens": 320}
    return lambda **method: tiny_trial(
        model, folder / "test.txt", folder / "validation.txt", eval=settings, **method
    )


@pytest.fixture(scope="module")
def session():
    return Session("cpu")


@pytest.mark.parametrize(
    "method",
    [
        {"method": "gguf", "type": "Q4_K_M"},
        {"method": "gguf", "target_mb": 0.13},
        {"method": "gptq", "bits": 4, "group_size": 32, "served_scales": True},
        {"method": "woq", "weighted": True, "symmetric": False, **GPTQ, **MIXED},
        {"method": "awq", **GPTQ, **MIXED},
        {"method": "nvfp4", "weighted": True, "rounding": "gptq"},
        {"method": "comb", "function": "asinh", "bits": 4, "rounding": "gptq"},
    ],
    ids=lambda method: MethodConfig(**method).params_label,
)
def test_a_forecast_has_the_rows_size_and_runtimes_and_roughly_its_kl(trial_of, session, method):
    trial, data, calibration = trial_of(**method)
    forecast, row = session.forecast(trial, calibration), session.run(trial, data, calibration)
    assert (forecast.file_size_mb, forecast.runs_on) == (row.file_size_mb, row.runs_on)
    assert row.kl_divergence / 4 < forecast.kl < 4 * row.kl_divergence


def test_forecasts_rank_types_as_their_scores_do(trial_of, session):
    trials = [trial_of(method="gguf", type=name, pure=True) for name in ("Q5_0", "Q8_0", "Q4_0", "Q5_1")]
    forecasts = [session.forecast(trial, calibration).kl for trial, _, calibration in trials]
    scores = [session.run(*each).kl_divergence for each in trials]
    assert torch.tensor(forecasts).argsort().tolist() == torch.tensor(scores).argsort().tolist()


@pytest.mark.parametrize("method", [{"method": "woq", "bits": 4}, {"method": "gguf", "target_mb": 0.001}])
def test_there_is_no_forecast_without_gptq_rounding_or_of_a_trial_that_is_skipped(trial_of, session, method):
    trial, _, calibration = trial_of(**method)
    assert session.forecast(trial, calibration) is None


def test_validation_gives_the_true_kl_of_whole_windows(trial_of, session):
    trial, _, validation = trial_of(method="gguf", type="Q4_0")
    found = session.validate(trial, validation, 3, validation, reserved=8)
    loaded = LoadedModel(trial, torch.device("cpu"), "cpu", Cache(2**30))
    windows = race_windows(loaded, trial, validation, 8, 160)[:3]
    base = AutoModelForCausalLM.from_pretrained(trial.model.path, dtype=torch.float32)
    small = quantizer.quantize_trial(loaded, trial, validation)[0].model(loaded.original)
    with torch.no_grad():
        log_p, log_q = (model(windows).logits[:, :-1].log_softmax(dim=-1) for model in (base, small))
    assert windows.shape == (3, 160)
    assert found.window_kl == pytest.approx(
        (log_p.exp() * (log_p - log_q)).sum(-1).mean(1).tolist(), rel=1e-3
    )
    with pytest.raises(InputError, match="fewer than two windows"):
        session.validate(trial, validation, 3, validation, reserved=1000)


@pytest.mark.parametrize("method", [{"method": "gguf", "type": "Q4_0"}, {"method": "awq", "bits": 3, **GPTQ}])
def test_tuning_the_kept_weights_gives_what_starting_afresh_does(trial_of, monkeypatch, method):
    (plain, data, calibration), (tuned, _, _) = trial_of(**method), trial_of(**method, tune=6)
    expected = [Session("cpu").run(trial, data, calibration) for trial in (tuned, plain)]
    session = Session("cpu")
    session.validate(plain, calibration, 3, calibration, reserved=8)
    monkeypatch.setattr(quantizer, "quantize_layers", lambda *_: pytest.fail("it was rounded again"))
    for trial, fresh in zip((tuned, plain), expected, strict=True):
        row = session.run(trial, data, calibration)
        assert (row.kl_divergence, row.layer_errors, row.notes) == (
            fresh.kl_divergence,
            fresh.layer_errors,
            fresh.notes,
        )


@pytest.mark.parametrize(
    "method",
    [
        {"method": "gptq", "bits": 3, "group_size": 32, "symmetric": False, "served_scales": True},
        {"method": "nvfp4", "weighted": True, "rounding": "gptq"},
    ],
)
def test_a_skeleton_tells_the_rows_size_without_weights(trial_of, session, method):
    trial, data, calibration = trial_of(**method)
    export = Compressed().plan(Skeleton(trial.model, "cpu").blank(method))
    row = session.run(trial, data, calibration)
    assert (export.file_bytes / 1e6, export.verdict.runs_on) == (row.file_size_mb, row.runs_on)


def test_awq_takes_its_forecast_from_the_tables_of_weighted_woq(trial_of, session, monkeypatch):
    woq, _, text = trial_of(method="woq", weighted=True, served_scales=True, **GPTQ, **MIXED)
    expected = session.forecast(woq, text)
    monkeypatch.setattr("quant.methods.woq.narrowed_range", None)
    assert session.forecast(trial_of(method="awq", **GPTQ, **MIXED)[0], text) == expected
