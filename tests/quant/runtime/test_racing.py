import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant import quantize
from quant.cache import Cache
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.quantizer import calibration_of
from quant.runtime.racing import race_windows
from quant.runtime.session import Session
from tests.tiny import tiny_trial


@pytest.fixture
def trial_of(llama_dir, text_file, calibration_file):
    return lambda **method: tiny_trial(llama_dir, text_file, calibration_file, **method)


def test_race_windows_are_all_those_that_calibration_leaves_shuffled(trial_of, llama_dir):
    trial, _, validation = trial_of(method="gptq", bits=4)
    loaded = LoadedModel(trial, torch.device("cpu"), "cpu", Cache(2**30))
    raced = race_windows(loaded, trial, validation, 8).tolist()
    calibrated = torch.cat(
        [batch["input_ids"] for batch in calibration_of(loaded, trial, validation).batches]
    ).tolist()
    ids = AutoTokenizer.from_pretrained(llama_dir)(validation.text)["input_ids"]
    everything = [ids[start : start + 64] for start in range(0, len(ids) - 63, 64)]
    assert sorted(raced + calibrated) == sorted(everything)
    assert raced != [window for window in everything if window in raced]


def test_a_race_gives_the_true_kl_and_leaves_the_final_score_unchanged(trial_of, llama_dir):
    trial, data, validation = trial_of(method="comb", function="asinh", bits=4)
    session = Session("cpu")
    raced = session.race(trial, validation, 2, 5)
    windows = race_windows(
        LoadedModel(trial, torch.device("cpu"), "cpu", Cache(2**30)), trial, validation, 16
    )[2:5]
    base = AutoModelForCausalLM.from_pretrained(llama_dir)
    with torch.no_grad():
        small = quantize(base, "comb", function="asinh", bits=4)
        log_p, log_q = (model(windows).logits[:, :-1].log_softmax(dim=-1) for model in (base, small))
    assert raced == pytest.approx((log_p.exp() * (log_p - log_q)).sum(dim=-1).mean(dim=1).tolist(), rel=1e-3)
    assert session.race(trial, validation, 1000, 1002) == []
    assert session.run(trial, data).kl_divergence == Session("cpu").run(trial, data).kl_divergence


def test_the_screen_ranks_what_it_can_judge(trial_of):
    methods = [
        {"method": "comb", "function": "asinh"},
        {"method": "woq"},
        {"method": "comb", "function": "cube"},
    ]
    trials = [trial_of(bits=4, **method)[0] for method in [*methods, {"method": "gptq"}]]
    asinh, woq, cube, gptq = Session("cpu").screen(trials, trial_of()[2])
    assert 0 < asinh < woq < cube < 1
    assert gptq is None
