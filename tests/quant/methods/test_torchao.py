"""The methods that torchao implements, against torchao used directly and against their formulas."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_, to_nf4

from quant import quantize
from quant.config import DatasetConfig, EvalConfig, MethodConfig, ModelConfig
from quant.data import load_data
from quant.errors import UnsupportedError
from quant.metrics.memory import held_bytes
from quant.session import Session
from quant.sources import resolve_model
from quant.trial import make_trial
from tests.tiny import tiny_trial


def layers(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:])).requires_grad_(False)


@pytest.mark.parametrize(
    "method, bits, config, dtype",
    [
        ("ao_woq", 8, Int8WeightOnlyConfig(set_inductor_config=False), torch.float32),
        ("ao_woq", 4, PrototypeInt4WeightOnlyConfig(64, "tinygemm", False), torch.bfloat16),
        ("hqq", 4, PrototypeInt4WeightOnlyConfig(64, "hqq", False), torch.bfloat16),
        ("fp8", 8, Float8WeightOnlyConfig(set_inductor_config=False), torch.float32),
    ],
)
def test_outputs_are_those_of_torchao_itself(method, bits, config, dtype):
    model = layers(128, 192, 32)
    theirs = copy.deepcopy(model).to(dtype)
    quantize_(theirs, config)
    x = torch.randn(3, 128).to(dtype)
    assert torch.equal(quantize(model, method, bits=bits)(x), theirs(x))


def test_nf4_takes_a_shape_that_torchaos_default_refuses():
    model = layers(576, 192)
    with pytest.raises(AssertionError):
        to_nf4(model[0].weight)
    assert torch.equal(
        quantize(model, "nf4")[0].weight, to_nf4(model[0].weight, 64, 64).get_original_weight()
    )


def test_int4_restores_to_the_nearest_of_16_levels_between_each_groups_ends():
    model = layers(64, 21)
    stored = quantize(model, "ao_woq", bits=4, group_size=32)[0].stored
    groups = model[0].weight.view(21, 2, 32)
    step = (groups.amax(-1) - groups.amin(-1))[..., None] / 15
    assert (
        (stored.restore().view_as(groups) - groups).abs() <= 0.7 * step
    ).all()  # half, and bfloat16's rounding


@pytest.mark.parametrize("widths, size", [((256, 128, 16), 128), ((256, 192, 16), 64), ((96, 256, 16), 32)])
def test_int4_takes_the_largest_group_that_divides_every_width(widths, size):
    for layer in quantize(layers(*widths), "ao_woq", bits=4):
        assert 8 * held_bytes(layer.stored) / (layer.in_features * layer.out_features) == 4 + 32 / size


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"bits": 4, "group_size": 128}, "groups of 128 divide.*unquantized: 1$"),
        ({"bits": 8, "group_size": 128}, "groups of 128 divide.*unquantized: 1$"),
        ({"bits": 4, "group_size": 16}, "takes groups of 32, 64, 128, not 16"),
    ],
)
def test_what_torchao_would_pass_over_is_named(settings, message):
    with pytest.raises(UnsupportedError, match=message):
        quantize(layers(128, 192, 16), "ao_woq", **settings)


@pytest.mark.parametrize("method, bits", [("ao_woq", 4), ("ao_woq", 8), ("nf4", 4), ("fp8", 8)])
def test_casting_the_model_spares_the_stored_weights(method, bits):
    model = quantize(layers(64, 16), method, bits=bits)
    before = model[0].stored.restore()
    assert model.half()(torch.ones(1, 64).half()).dtype == torch.float16
    assert torch.equal(model[0].stored.restore(), before)


def test_the_row_says_what_torchao_did(gpt2_dir, text_file):
    row = Session("cpu").run(*tiny_trial(gpt2_dir, text_file, method="ao_woq", bits=4))
    assert (row.status, row.group_size, row.bits_per_weight) == ("ok", 64, 4.5)
    assert (row.compute_dtype, row.kernel) == ("bfloat16", "torchao-int4")
    total = transformers.AutoModelForCausalLM.from_pretrained(gpt2_dir).num_parameters()
    quantized = 2 * 12 * 64 * 64
    assert row.model_size_mb == pytest.approx((quantized * 4.5 / 8 + (total - quantized) * 2) / 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("method, kl, perplexity", [("ao_woq", 0.334, 30.25), ("hqq", 0.250, 27.48)])
def test_smollm2_scores_as_under_torchao_itself(shared, method, kl, perplexity):
    dataset = DatasetConfig(name="wikitext", path=str(shared / "data/wikitext-2/test.parquet"))
    data = load_data(dataset)
    trial = make_trial(
        resolve_model(ModelConfig(name="smol", path="HuggingFaceTB/SmolLM2-135M")),
        dataset,
        data.fingerprint,
        MethodConfig(method=method, bits=4),
        device="cpu",
        eval=EvalConfig(window=512, max_tokens=4096),
    )
    row = Session("cpu").run(trial, data)
    assert (row.group_size, row.bits_per_weight) == (64, 4.5)
    assert row.kl_divergence == pytest.approx(kl, rel=0.03)
    assert row.perplexity == pytest.approx(perplexity, rel=0.015)
