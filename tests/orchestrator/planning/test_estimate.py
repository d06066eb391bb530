"""The guessed times, against those of warm trials of SmolLM2-135M on one core of an AMD EPYC."""

import pytest

from orchestrator.auto.effort import EFFORTS
from orchestrator.planning.estimate import Estimator
from quant.config import DatasetConfig, EvalConfig, MethodConfig
from quant.config.model import ResolvedModel
from quant.config.trial import make_trial

MODEL = ResolvedModel(name="m", path="/m", fingerprint="m", kind="text", parameters=134_515_008)
TIMED = [
    ({"method": "woq", "bits": 4, "group_size": 64}, 14.1),
    ({"method": "comb", "bits": 4, "function": "asinh"}, 24.6),
    ({"method": "gptq", "bits": 4, "group_size": 64}, 26.2),
    ({"method": "gguf", "type": "Q4_K_M"}, 64.9),
    ({"method": "gptq", "bits": 3, "group_size": 64, "tune": 4}, 92.4),
]


@pytest.mark.parametrize("settings, seconds", TIMED)
def test_a_guess_is_within_half_of_the_measured_time(tmp_path, settings, seconds):
    trial = make_trial(
        MODEL,
        DatasetConfig(name="d", path="pydoc"),
        "d",
        MethodConfig(**settings),
        device="cpu",
        eval=EvalConfig(window=256, max_tokens=1024),
        calibration_fingerprint="c",
    )
    estimator = Estimator(tmp_path, [trial], ["cpu"])
    assert estimator.seconds(trial) is None
    assert estimator.cost(trial) == pytest.approx(seconds, rel=0.5)


def test_auto_expects_of_one_more_candidate_what_the_queue_does(tmp_path):
    effort = EFFORTS["low"]
    trial = make_trial(
        MODEL,
        DatasetConfig(name="d", path="pydoc"),
        "d",
        MethodConfig(method="gptq", bits=4),
        device="cpu",
        eval=EvalConfig(window=effort.window, max_tokens=effort.test_tokens, answers=12, answer_tokens=32),
        calibration_fingerprint="c",
    )
    without, beside = (
        effort.workload(MODEL.parameters, 1, 0, 2, compared, 0, 0, 0, 12 * 32).seconds(1)
        for compared in (0, 1)
    )
    assert beside - without == pytest.approx(Estimator(tmp_path, [trial], ["cpu"]).cost(trial))
