import math

import pytest
import torch

from quant import quantize
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.rotation import Rotation, Turn
from quant.config import LayerSelection, MethodConfig
from quant.errors import InputError, UnsupportedError
from quant.methods.steps.rotation import rotate
from quant.methods.woq import Woq
from quant.methods.work import Work
from quant.models.layers import Layer, find_layers
from quant.models.original import Original
from quant.stored import DenseWeight
from tests.architectures import marked, random_model

CPU, FLOAT = torch.device("cpu"), torch.float32
IDS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(1))
LAYER = Layer("a", "a", "linear", 5, 12)
STREAM, VALUES = "residual stream", "attention's values"
# What cannot be rotated in each family.
LEFT = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "phi4_mini", "gpt_oss"], ()),
    **dict.fromkeys(["llama4_text", "glm4_moe", "granite", "granitemoehybrid", "smollm3"], ()),
    **dict.fromkeys(["gpt2", "gemma2", "olmo2", "lfm2", "mistral3", "llava"], (STREAM,)),
    **dict.fromkeys(["qwen3_next", "deepseek_v3"], (VALUES,)),
}
CHANGES = {"deepseek_v3": {"hidden_size": 48}, "llama": {"attention_bias": True, "mlp_bias": True}}
QUICK = ("llama", "phi4_mini", "gpt_oss", "gpt2", "gemma2", "qwen3_next", "llava")


def rotated(model, seed=0, **layers):
    """The model with its rotated weights as they are, and the notes."""
    original = Original(model, FLOAT, FLOAT, CPU)
    method = Woq(MethodConfig(method="woq", bits=8, rotate=True), CPU, FLOAT, seed)
    work = Work(original=original, layers=find_layers(model, LayerSelection(**layers)), calibration=None)
    rotate(method, work)
    weights = {layer: DenseWeight(work.transformed(layer)) for layer in work.layers}
    return original.adjusted(work.adjustments).copy(weights), " ".join(method.notes)


@pytest.mark.parametrize("family", marked(LEFT, QUICK))
@torch.no_grad()
def test_a_model_is_rotated_as_far_as_that_leaves_it_the_same(family):
    model = random_model(family, **CHANGES.get(family, {}))
    expected = model(IDS).logits
    copy, notes = rotated(model)
    assert tuple(part for part in (STREAM, VALUES) if f"{part} cannot" in notes) == LEFT[family]
    torch.testing.assert_close(copy(IDS).logits, expected, atol=2e-4, rtol=0)
    same_table = torch.equal(copy.get_input_embeddings().weight, model.get_input_embeddings().weight)
    assert same_table == (STREAM in LEFT[family])
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    "layers", [{"skip": ["*.0.*", "*.o_proj"]}, {"include": ["*", "lm_head", "*embed_tokens"]}], ids=str
)
@torch.no_grad()
def test_unselected_layers_follow_and_selected_ends_do(layers):
    model = random_model("qwen3")
    copy, notes = rotated(model, **layers)
    assert "cannot" not in notes and "adds 8,448 weights" in notes
    torch.testing.assert_close(copy(IDS).logits, model(IDS).logits, atol=2e-4, rtol=0)


@torch.no_grad()
def test_the_seed_decides_and_the_head_stays_untied():
    model = random_model("qwen3")
    first, again, other = (rotated(model, seed)[0] for seed in (0, 0, 1))
    assert torch.equal(first.lm_head.weight, again.lm_head.weight)
    assert not torch.allclose(first.lm_head.weight, other.lm_head.weight)
    first.tie_weights()
    assert torch.equal(first.lm_head.weight, again.lm_head.weight)
    assert model.config.tie_word_embeddings and not first.config.tie_word_embeddings


def test_what_cannot_be_rotated_is_refused():
    with pytest.raises(UnsupportedError, match=r"stream cannot be rotated, .* values cannot be rotated"):
        quantize(random_model("gemma4_text"), bits=8, rotate=True)
    with pytest.raises(UnsupportedError, match="causal language model"):
        quantize(torch.nn.Sequential(torch.nn.Linear(8, 8)), bits=8, rotate=True)
    with pytest.raises(InputError, match="does not take rotate"):
        quantize(random_model("llama"), "nvfp4", rotate=True)


def turn_and_matrix(gain):
    signs = torch.randint(2, (1, 12), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    angles = 2 * math.pi / 12 * torch.outer(torch.arange(12.0), torch.arange(12.0))
    return Turn(signs, gain), signs.T * (angles.cos() + angles.sin()) / 12**0.5


def test_weights_and_statistics_are_those_of_the_rotated_inputs():
    torch.manual_seed(0)
    gain, weight, normed = torch.randn(12).exp(), torch.randn(5, 12), torch.randn(99, 12)
    turn, matrix = turn_and_matrix(gain)
    rotation, x, wanted = Rotation(columns={"a.weight": turn}, damping=0.1), normed * gain, normed @ matrix
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(rotation.applied(LAYER, weight), weight * gain @ matrix, **close)
    torch.testing.assert_close(rotation.undone(LAYER, weight * gain @ matrix), weight, **close)
    hessian = x.T @ x
    found, factor = rotation.statistics(LAYER, hessian, HessianFactor.of(hessian).checked_on(x[:20]))
    torch.testing.assert_close(found, wanted.T @ wanted, **close)
    torch.testing.assert_close(factor.held_out, wanted[:20], **close)
    torch.testing.assert_close(factor.cost, HessianFactor.of(wanted.T @ wanted, 0.1).cost, **close)
    assert rotation.statistics(LAYER, hessian, factor)[1] is factor
    assert torch.equal(rotation.statistics(LAYER, torch.eye(12), factor)[0], torch.eye(12))


def test_a_channel_that_its_norm_hides_keeps_its_cost():
    torch.manual_seed(0)
    gain, normed = torch.arange(12.0), torch.nn.functional.rms_norm(torch.randn(99, 12), (12,))
    turn, matrix = turn_and_matrix(gain)
    found = matrix @ turn.hessian((normed * gain).T @ (normed * gain) / 99) @ matrix.T
    torch.testing.assert_close(found.diagonal(), normed.square().mean(dim=0), atol=1e-4, rtol=0)
    assert turn.undone(torch.ones(1, 12)).isfinite().all()
