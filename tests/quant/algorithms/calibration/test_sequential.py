"""The targets of `sequential` and the weights of `guided`, against plain regressions and plain gradients."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, GraniteConfig

from quant.algorithms.calibration import guidance
from quant.algorithms.calibration.sequential import CORRECTION, quantize_in_sequence
from quant.models.layers import find_layers
from quant.models.sampling import drawn
from tests.tiny import tiny_config

IDS = torch.randint(3, 99, (24, 32), generator=torch.Generator().manual_seed(0))
SIZES = dict(vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
BATCHES = [{"input_ids": part} for part in IDS.split(8)]


def build(config=None):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config or tiny_config()).eval().requires_grad_(False)


def traced(model, layer):
    """The layer's inputs and its block's outputs."""
    found, block = {}, model.get_submodule(layer.path.rsplit(".", 2)[0])
    with (
        model.get_submodule(layer.path).register_forward_pre_hook(lambda _, x: found.update(x=x[0])),
        block.register_forward_hook(lambda _, x, y: found.update(y=y)),
    ):
        model(IDS)
    return found["x"].flatten(0, 1), found["y"].flatten(0, 1)


def last_target(model, weights=None):
    """Rounds all layers but the last coarsely. Returns the changed model, that layer, its target and its Hessian."""
    changed, layers, given = copy.deepcopy(model), find_layers(model), []

    def coarse(targets):
        ((layer, target, hessian, _),) = targets
        given[:] = layer, target, hessian
        return [target if layer == layers[-1] else layer.matrix(changed).copy_((target * 20).round() / 20)]

    weights = weights is not None and {layers[-1]: weights.split(8 * 32)}
    quantize_in_sequence(model, layers, BATCHES, coarse, (), 1e-4, 1e9, weights or None)
    return changed, *given


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("share", [1.0, 0.25])
def test_a_blocks_last_layer_makes_up_for_the_drift_of_the_blocks_output(share, guided):
    model = build(GraniteConfig(**SIZES, residual_multiplier=share))
    weights = torch.rand(IDS.numel(), generator=torch.Generator().manual_seed(1)) * 2 if guided else None
    changed, layer, target, hessian = last_target(model, weights)
    (_, wanted), (x, found) = traced(model, layer), traced(changed, layer)
    root = weights.sqrt()[:, None] if guided else 1.0
    torch.testing.assert_close(hessian, (x * root).T @ (x * root) / len(x), atol=1e-6, rtol=1e-3)
    best = torch.linalg.lstsq(x * root, (wanted - found) / share * root).solution.T
    moved = target - layer.matrix(model)
    assert (moved - CORRECTION * best).norm() < 0.02 * moved.norm()


def test_behind_a_norm_it_makes_up_only_for_its_own_inputs():
    changed, layer, target, _ = last_target(model := build(tiny_config("gemma2")))
    (before, _), (x, _), weight = traced(model, layer), traced(changed, layer), layer.matrix(model)
    best = torch.linalg.lstsq(x, before @ weight.T).solution.T
    assert (target - weight - CORRECTION * (best - weight)).norm() < 0.02 * (target - weight).norm()


def test_a_tokens_weight_follows_the_gradient_of_the_layers_that_share_its_input():
    model, ids, outputs = build(), IDS[:1], {}
    layers = find_layers(model)
    found = {
        tuple(group): each for group, each in guidance.token_weights(model, layers, [{"input_ids": ids}], 5)
    }
    assert [len(group) for group in found] == [3, 1, 2, 1] * model.config.num_hidden_layers
    for layer in layers:
        model.get_submodule(layer.path).register_forward_hook(lambda m, x, y, k=layer: outputs.update({k: y}))
    logits = model(inputs_embeds=model.get_input_embeddings()(ids).requires_grad_()).logits[0]
    labels = drawn(logits.detach(), torch.rand(len(logits), generator=torch.Generator().manual_seed(5)))
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    gradients = dict(zip(outputs, torch.autograd.grad(loss, list(outputs.values())), strict=True))
    for group, weights in found.items():
        squares = [gradients[layer][0].square().sum(dim=1) for layer in group]
        wanted = (sum(each / each.mean() for each in squares) / len(group) + 0.02).sqrt()
        torch.testing.assert_close(weights, wanted / wanted.mean(), atol=1e-4, rtol=1e-3)


def test_a_long_window_is_weighed_in_pieces_and_every_token_once(monkeypatch):
    monkeypatch.setattr(guidance, "MAX_TOKENS", 10)
    model = build()
    found = list(guidance.token_weights(model, find_layers(model), BATCHES[:1], 0))
    assert len(found) == 4 * model.config.num_hidden_layers
    assert {weights.shape for _, weights in found} == {(8 * 32,)}
