import pytest
import torch
import transformers

from quant import quantize
from quant.algorithms.folding import Folds, find_sites
from quant.algorithms.gptq import HessianFactor
from quant.formats.uniform import UniformFormat
from quant.models.layers import Layer, find_layers
from quant.models.original import Original
from quant.stored import DenseWeight
from tests.served import checkpoint

IDS = torch.randint(99, (4, 32), generator=torch.Generator().manual_seed(0))
GROUPS = {"bits": 4, "group_size": 32}
ATTENTION = "input_layernorm v_proj"
SOURCES = {
    "llama": (f"{ATTENTION} post_attention_layernorm up_proj", {"attention_bias": True, "mlp_bias": True}),
    "gemma2": (f"{ATTENTION} pre_feedforward_layernorm up_proj", {}),
    "phi": (ATTENTION, {}),  # one norm feeds the attention and the MLP, and GELU takes no scale
    "phi3": ("input_layernorm post_attention_layernorm gate_up_proj", {"pad_token_id": 0}),
    "olmo2": ("v_proj up_proj", {}),  # its norms come after the layers
    "mixtral": (ATTENTION, {"num_local_experts": 2}),
    "gpt2": ("ln_1 ln_2", {}),
    "opt": ("v_proj fc1", {"do_layer_norm_before": False, "ffn_dim": 64}),  # its norms feed the residual too
}


@pytest.mark.parametrize("arch", SOURCES)
@torch.no_grad()
def test_scales_are_folded_wherever_that_leaves_the_model_the_same(arch):
    sources, own = SOURCES[arch]
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, vocab_size=99, eos_token_id=2)
    sizes |= {} if arch in ("gpt2", "opt") else dict(intermediate_size=64, num_key_value_heads=2, head_dim=8)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(arch, **sizes, **own)
    )
    for parameter in model.eval().parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    original, layers = Original(model, torch.float32, torch.float32, torch.device("cpu")), find_layers(model)
    sites = find_sites(original, layers, [{"input_ids": IDS}])
    assert sorted(site.source.rpartition(".")[2] for site in sites) == sorted(2 * sources.split())

    folds = Folds.of(original, {site: torch.randn(site.channels).exp() for site in sites}, torch.float32)
    weights = {layer: DenseWeight(folds.applied(layer, original.weight(layer))) for layer in layers}
    folded = original.adjusted(folds.parameters).copy(weights)
    torch.testing.assert_close(folded(IDS).logits, model(IDS).logits, atol=2e-4, rtol=0)


def test_a_folded_factor_rounds_as_column_scales_do():
    torch.manual_seed(0)
    inputs, weight, scale = (
        torch.randn(99, 32) @ torch.randn(32, 32),
        torch.randn(8, 32),
        2.0 ** torch.randint(3, (32,)),
    )
    layer, hessian, format = Layer("a", "a", "linear", 8, 32), inputs.T @ inputs, UniformFormat(3)
    levels = format.levels(format.covering(*(weight * scale).aminmax(dim=1, keepdim=True)))
    factor = HessianFactor.of(hessian)
    scaled, folded = Folds({layer: scale}).statistics(layer, hessian, factor)
    torch.testing.assert_close(scaled, (inputs / scale).T @ (inputs / scale))
    assert torch.equal(
        folded.round(weight * scale, levels, 32), factor.round(weight, levels, 32, 1 / scale[None])
    )


@pytest.mark.parametrize(
    "plain, folded",
    [
        ({**GROUPS, "method": "gptq"}, {**GROUPS, "method": "awq", "rounding": "gptq", "sequential": True}),
        ({"bits": 8, "activations": "int8"}, {"bits": 8, "activations": "int8", "smoothquant": True}),
    ],
)
@torch.no_grad()
def test_folded_scales_lower_the_error_of_a_model_with_outliers(plain, folded, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path), dtype="float32")
    for layer in model.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight.copy_(torch.randn(128).exp() / 3)
    windows = torch.randint(256, (16, 64))
    errors = [
        (quantize(model, calibration=windows, **each)(IDS).logits - model(IDS).logits).norm()
        for each in (plain, folded)
    ]
    assert errors[1] < 0.9 * errors[0]
