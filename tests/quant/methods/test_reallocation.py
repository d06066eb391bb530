import pytest
import torch
from transformers import AutoModelForCausalLM

from quant import quantize
from quant.errors import InputError
from quant.methods.steps import reallocation
from quant.models.layers import Layer
from quant.models.modules import quantized_modules
from tests.tiny import tiny_config

IDS = torch.randint(3, 99, (16, 32), generator=torch.Generator().manual_seed(0))
BUDGET = {"target_bits": 3.5, "rounding": "gptq", "calibration": IDS}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config()).eval().requires_grad_(False)


def widths(model):
    return {path: module.stored.bits for path, module in quantized_modules(model).items()}


def test_a_layers_measured_harm_is_the_slope_of_the_kl_along_its_error(model, monkeypatch):
    seen = {}
    monkeypatch.setattr(reallocation, "pooled", lambda measured, expected: seen.update(measured) or {})
    quantized = quantize(model, reallocate=True, **BUDGET)
    held_out, changed = IDS[[7, 15]], AutoModelForCausalLM.from_config(model.config).eval()
    changed.load_state_dict(model.state_dict())
    for path, module in quantized_modules(quantized).items():
        changed.get_submodule(path).weight.data = module.weight
    log_p, log_q = (each(held_out).logits[:, :-1].log_softmax(-1) for each in (model, changed))
    (log_p.exp() * (log_p - log_q)).sum().backward()
    assert len(seen) == len(widths(quantized))
    for layer, measured in seen.items():
        weight = changed.get_submodule(layer.path).weight
        slope = (weight.grad * (weight.detach() - layer.matrix(model))).sum()
        assert measured == pytest.approx(float(slope), rel=1e-2, abs=1e-5)


def test_the_budget_follows_the_corrections(model, monkeypatch):
    def dear_queries(measured, expected):
        return {layer: 1e4 for layer in expected if layer.path.endswith("q_proj")}

    monkeypatch.setattr(reallocation, "pooled", dear_queries)
    before, after = (widths(quantize(model, reallocate=again, **BUDGET)) for again in (False, True))
    assert all(after[path] > bits for path, bits in before.items() if path.endswith("q_proj"))
    assert any(after[path] < bits for path, bits in before.items())


def test_ratios_are_pooled_by_kind_and_by_depth():
    paths = ["h.0.q", "h.0.v", "h.1.q", "h.1.v", "head"]
    layers = [Layer(path, path, "linear", 1, 1) for path in paths]
    measured = dict(zip(layers, [2.0, 6.0, 2.0, 2.0, 3.0], strict=True))
    found = reallocation.pooled(measured, dict.fromkeys(layers, 1.0))
    assert list(found.values()) == pytest.approx([8 / 9, 16 / 9, 4 / 9, 8 / 9, 1.0])
    assert reallocation.pooled(dict.fromkeys(layers, float("nan")), measured) == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"reallocate": True}, "goes with a budget"), ({"guided": True}, "goes with `sequential: true`")],
)
def test_a_step_without_what_it_builds_on_is_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        quantize(model, bits=4, calibration=IDS, **settings)
