import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from quant import quantize
from quant.config import LayerSelection
from quant.errors import InputError, UnsupportedError
from quant.models.layers import find_layers
from quant.models.memory import held_bytes
from quant.models.swap import stored_weights
from tests.tiny import tiny_config

IDS = torch.arange(3, 43).view(2, 20)


def build(arch):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(arch)).eval()


@pytest.mark.parametrize(
    ("arch", "count"),
    [("llama", 14), ("gpt2", 8), ("phi", 12), ("mixtral", 24), ("gpt_oss", 24), ("llama4", 30)],
)
def test_every_projection_is_quantized_and_computes_with_its_restored_weight(arch, count):
    model = build(arch)
    layers = find_layers(model)
    assert len(layers) == count
    assert not [layer for layer in layers if layer.name.endswith(("head", "gate", "router", "tokens", "wte"))]

    quantized, expected = quantize(model, "woq", bits=3), copy.deepcopy(model)
    for layer in layers:
        module = quantized.get_submodule(layer.path)
        stored = module.stored if layer.expert is None else module.stored[layer.expert]
        layer.matrix(expected).copy_(stored.restore())
    with torch.no_grad():
        torch.testing.assert_close(quantized(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(quantized(IDS).logits, model(IDS).logits, atol=1e-2)


def test_a_tied_head_stays_tied_and_counts_once():
    model = build("gpt2")
    assert held_bytes(model) == 4 * sum(parameter.numel() for parameter in model.parameters())
    quantized = quantize(model, "woq", bits=4)
    assert quantized.lm_head.weight is quantized.transformer.wte.weight
    assert torch.equal(quantized.lm_head.weight, model.lm_head.weight)
    saved = sum(layer.rows * (3.5 * layer.columns - 2) for layer in find_layers(model))
    assert held_bytes(quantized) == held_bytes(model) - saved


def test_head_and_embedding_are_taken_only_by_name():
    model = build("llama")
    assert len(find_layers(model, LayerSelection(include=("*",)))) == 14
    head = quantize(model, "woq", bits=4, layers={"include": ["lm_head"]})
    assert torch.equal(head.model.embed_tokens.weight, model.model.embed_tokens.weight)
    assert not torch.equal(head.lm_head.weight, model.lm_head.weight)
    table = quantize(model, "woq", bits=4, layers={"include": ["*.embed_tokens"]}).model.embed_tokens
    assert torch.equal(table(IDS), head.lm_head.weight[IDS])


def test_patterns_select_and_matching_nothing_is_an_error():
    model = build("llama")
    chosen = find_layers(model, LayerSelection(include=("*.q_proj",), skip=("model.layers.0.*",)))
    assert [layer.name for layer in chosen] == ["model.layers.1.self_attn.q_proj"]
    with pytest.raises(InputError, match=r"'decoder\.\*' matches no layer; names are like"):
        find_layers(model, LayerSelection(include=("decoder.*",)))
    with pytest.raises(InputError, match="no layer is left"):
        find_layers(model, LayerSelection(skip=("*",)))


def test_a_layer_with_code_of_its_own_is_named_not_passed_over():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(UnsupportedError, match=r"weight: 1\."):
        find_layers(nn.Sequential(nn.Linear(8, 8), Doubling(8, 8)))


def test_layers_that_share_a_weight_share_its_stored_form():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    quantized = quantize(model, "woq", bits=4)
    assert len(list(stored_weights(quantized))) == 1
    assert quantized[1].stored is quantized[0].stored
    assert torch.equal(quantized[1].bias, model[1].bias)
