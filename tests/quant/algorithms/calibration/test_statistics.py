import pytest
import torch
from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration

from quant import quantize
from quant.algorithms.calibration.sensitivity import sensitivities
from quant.algorithms.calibration.sequential import UNCHECKED_CORRECTION, quantize_in_sequence
from quant.algorithms.calibration.statistics import hessians, input_powers
from quant.config import LayerSelection
from quant.models.layers import find_layers
from quant.models.swap import shallow_copy
from tests.tiny import tiny_config

IDS = torch.randint(3, 256, (8, 64), generator=torch.Generator().manual_seed(0))
BATCHES = [{"input_ids": IDS[:5]}, {"input_ids": IDS[5:]}]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def build(arch="llama", **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(arch, **config)).eval()


def inputs_of(model, layers, batches):
    """Each layer's inputs, from whole forward passes."""
    model, seen = shallow_copy(model), {layer: [] for layer in layers}
    for layer in layers:
        hook = lambda _, args, layer=layer: seen[layer].append(args[0].flatten(0, -2))  # noqa: E731
        model.get_submodule(layer.path).register_forward_pre_hook(hook)
    for batch in batches:
        model(**batch)
    return {layer: torch.cat(parts) for layer, parts in seen.items()}


@pytest.mark.parametrize("arch", ["llama", "gpt2", "phi", "gemma2", "whisper", "gaps"])
def test_block_by_block_hessians_equal_those_of_whole_passes(arch, whisper_dir):
    batches, selection = BATCHES, None
    if arch == "whisper":
        model = WhisperForConditionalGeneration.from_pretrained(whisper_dir)
        batches = [
            {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": IDS[i : i + 1, :9]}
            for i in (0, 1)
        ]
    elif arch == "gaps":
        model = build(num_hidden_layers=4)
        selection = LayerSelection(include=("*", "lm_head"), skip=("*.1.*", "*.3.*"))
    else:
        model = build(arch)
    layers = find_layers(model, selection)
    found = {layer: hessian for group, hessian, _ in hessians(model, layers, batches) for layer in group}
    for layer, x in inputs_of(model, layers, batches).items():
        torch.testing.assert_close(found[layer], x.T @ x / len(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sequential", [False, True])
def test_held_out_windows_are_in_no_hessian_and_are_kept_beside_it(sequential, monkeypatch):
    monkeypatch.setattr("quant.algorithms.calibration.moments._BAND", 48)
    model, found = build(), {}
    layers, fitted, held_out = find_layers(model), [{"input_ids": IDS[:-1]}], [{"input_ids": IDS[-1:]}]

    def unchanged(targets):
        ((layer, _, hessian, factor),) = targets
        found[layer] = hessian, factor.held_out
        return [layer.matrix(model)]

    if sequential:
        quantize_in_sequence(model, layers, fitted, unchanged, held_out)
    else:
        found = {layer: both for group, *both in hessians(model, layers, fitted, held_out) for layer in group}
    seen, unseen = (inputs_of(model, layers, batches) for batches in (fitted, held_out))
    for layer in layers:
        (hessian, rows), x, y = found[layer], seen[layer], unseen[layer]
        torch.testing.assert_close(hessian, x.T @ x / len(x), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(rows.T @ rows, y.T @ y / len(y), atol=1e-4, rtol=1e-4)


def test_an_expert_sees_only_the_tokens_routed_to_it():
    model = build("mixtral")
    routed = []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: routed.append(args)):
        model(IDS)
    x = routed[0][0][(routed[0][1] == 2).any(dim=1)]
    found = {group[0].name: hessian for group, hessian, _ in hessians(model, find_layers(model), BATCHES)}
    torch.testing.assert_close(found["model.layers.0.mlp.experts.gate_up_proj.2"], x.T @ x / len(x))


def test_in_sequence_a_layer_sees_the_quantized_layers_and_aims_at_the_original_output():
    model, changed = build(), build()
    layers, given = find_layers(model), {}

    def coarse(targets):
        ((layer, target, hessian, _),) = targets
        given[layer] = target, hessian
        return [layer.matrix(changed).copy_((target * 20).round() / 20)]

    quantize_in_sequence(model, layers, BATCHES, coarse, damping=0.01)
    before, after = inputs_of(model, layers, BATCHES), inputs_of(changed, layers, BATCHES)
    for layer in layers:
        x = after[layer]
        torch.testing.assert_close(given[layer][1], x.T @ x / len(x), atol=1e-4, rtol=1e-4)
    last, weight = layers[-1], layers[-1].matrix(model)
    wanted = before[last] @ weight.T
    best = torch.linalg.lstsq(after[last], wanted).solution.T
    moved = given[last][0] - weight
    assert (moved - UNCHECKED_CORRECTION * (best - weight)).norm() < 0.1 * moved.norm()


def kl(model, other):
    log_p, log_q = (m(IDS).logits.log_softmax(dim=-1) for m in (model, other))
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean().item()


def test_sensitivity_predicts_the_kl_of_noise_in_a_layers_output():
    model = build()
    fisher = {
        group[0].name: value for group, value in sensitivities(model, find_layers(model), BATCHES, seed=0)
    }
    for name in ("model.layers.0.self_attn.o_proj", "model.layers.1.mlp.up_proj"):
        noisy = shallow_copy(model)
        noisy.get_submodule(name).register_forward_hook(lambda _, __, y: y + 0.005 * torch.randn_like(y))
        first, later = fisher[name].sum(dim=1).tolist()
        expected = 0.5 * (first / IDS.shape[1] + later) * 0.005**2 / IDS.numel()
        assert expected == pytest.approx(kl(model, noisy), rel=0.25)


@pytest.mark.parametrize("plain", [{"method": "woq"}, {"method": "comb", "function": "asinh"}])
def test_each_use_of_calibration_lowers_kl_where_some_inputs_are_large(plain):
    model = build()
    for block in model.model.layers:
        block.input_layernorm.weight[:4] = block.post_attention_layernorm.weight[:4] = 6
    uncalibrated = kl(model, quantize(model, bits=4, **plain))
    for option in ({"weighted": True}, {"rounding": "gptq"}, {"column_scales": True}, {"sequential": True}):
        assert kl(model, quantize(model, bits=4, calibration=IDS, **plain, **option)) < uncalibrated, option


def test_a_token_with_huge_inputs_counts_no_more_than_another_in_the_input_powers(llama_dir):
    model = AutoModelForCausalLM.from_pretrained(llama_dir)
    layers = find_layers(model)
    ids = torch.arange(24).view(2, 12)
    seen = []
    model.get_submodule(layers[-1].path).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        model(ids)
        squares = seen[0].flatten(0, 1).square()
        powers = input_powers(model, layers, [{"input_ids": ids}])
    torch.testing.assert_close(powers[layers[-1]], (squares / squares.sum(dim=1, keepdim=True)).sum(dim=0))
