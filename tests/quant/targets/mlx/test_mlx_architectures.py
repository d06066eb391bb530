"""Real mlx-lm computes what was scored, for each architecture that is exported. The others are refused."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers as t

from quant import quantize, save_quantized
from quant.config import LayerSelection, MethodConfig
from quant.errors import InputError, UnsupportedError
from quant.targets.mlx.architectures import ARCHITECTURES, WITH_TOWERS, differences
from quant.targets.mlx.method import MlxConvert
from quant.targets.mlx.settings import check_exportable
from tests.exports import logits
from tests.mlx_lm import served_logits

IDS = torch.randint(200, (1, 24), generator=torch.Generator().manual_seed(0))
SIZES = dict(
    vocab_size=264, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
SIZES |= dict(
    num_key_value_heads=2, max_position_embeddings=128, pad_token_id=0, bos_token_id=1, eos_token_id=1
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SLIDING = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
VISION |= dict(image_size=28, patch_size=14)


def rope(kind="default", **more):
    """A base that is no architecture's default."""
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=300.0, **more))


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32)
GEMMA3 = dict(SLIDING, head_dim=32, query_pre_attn_scalar=20)
GEMMA3["rope_parameters"] = {
    "sliding_attention": dict(rope_type="default", rope_theta=50.0),
    "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=300.0),
}
CASES = {
    "llama": dict(rope(), head_dim=32, attention_bias=True, mlp_bias=True),
    "llama tied": dict(rope("linear", factor=2.0), tie_word_embeddings=True),
    "llama 3": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
    ),
    "llama uneven": dict(rope(), intermediate_size=80),
    "mistral": dict(rope(), head_dim=32, sliding_window=24),
    "smollm3": dict(rope(), no_rope_layers=[1, 0]),
    "smollm3 sliding": dict(rope(), **SLIDING, use_sliding_window=True, no_rope_layers=[0, 1]),
    "qwen2": YARN,
    "qwen3": dict(YARN, head_dim=32, tie_word_embeddings=True),
    "phi": rope(partial_rotary_factor=0.5),
    "phi3": rope(partial_rotary_factor=0.75),
    "gemma2": dict(rope(), head_dim=32, query_pre_attn_scalar=20, attn_logit_softcapping=3.0),
    "gemma3_text": GEMMA3,
    "granite": dict(
        rope(),
        logits_scaling=2.0,
        residual_multiplier=0.5,
        embedding_multiplier=3.0,
        attention_multiplier=0.2,
    ),
    "olmo2": rope(),
    "gpt2": {},
    "mixtral": dict(rope(), num_local_experts=4),
    "olmoe": dict(rope(), **EXPERTS, norm_topk_prob=True),
    "qwen2_moe": dict(rope(), **EXPERTS, shared_expert_intermediate_size=64),
    "qwen3_moe": dict(rope(), **EXPERTS, head_dim=32, mlp_only_layers=[0], norm_topk_prob=True),
    "qwen3_moe uneven": dict(rope(), **EXPERTS | {"moe_intermediate_size": 48}),
    "gemma3": dict(text_config=SIZES | GEMMA3, vision_config=VISION, mm_tokens_per_image=4),
    "llava": dict(
        text_config=dict(SIZES, **rope(), model_type="llama"),
        vision_config=dict(VISION, model_type="clip_vision_model"),
    ),
    "mistral3": dict(
        text_config=dict(SIZES, **rope(), model_type="mistral", head_dim=32),
        vision_config=dict(VISION, model_type="pixtral", head_dim=16),
    ),
}


def sharp_model(family, **settings):
    """No norm or bias is at its first value, and attention is sharp, so anything misplaced shows."""
    whole = "text_config" in settings
    sizes = {} if whole else SIZES
    if family == "gpt2":
        sizes = dict(vocab_size=264, n_embd=64, n_layer=2, n_head=4, n_positions=128)
    auto = t.AutoModelForImageTextToText if whole else t.AutoModelForCausalLM
    model = auto.from_config(t.AutoConfig.for_model(family, **copy.deepcopy(sizes | settings))).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 0.2 * noise + name.endswith("weight") if parameter.ndim == 1 else 0.15 * noise
    return model


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case: mlx-lm's logits, the scored ones, the original's, a row's size, and the folder."""
    root, found = tmp_path_factory.mktemp("architectures"), {}
    for case, settings in CASES.items():
        model, options = sharp_model(case.split()[0], **settings), dict(bits=5, group_size=32)
        quantized = quantize(model, "mlx_convert", **options)
        save_quantized(quantized, root / case, format="mlx")
        method = MlxConvert(MethodConfig(method="mlx_convert", **options), torch.device("cpu"), torch.float32)
        size = method.smallest_bytes(method.select(model, LayerSelection()))
        found[case] = logits(quantized, IDS).numpy(), logits(model, IDS).numpy(), size, root / case
    served = served_logits([root / case for case in CASES], IDS)
    return {case: (theirs, *found[case]) for case, theirs in zip(CASES, served, strict=True)}


@pytest.mark.parametrize("case", CASES)
def test_mlx_lm_computes_what_was_scored(exports, case):
    theirs, ours, original, size, folder = exports[case]
    assert np.abs(ours - original).mean() < 0.25 * original.std()
    assert not isinstance(theirs, str), theirs
    np.testing.assert_allclose(theirs, ours, atol=2e-3)
    assert (folder / "model.safetensors").stat().st_size == size
    assert t.AutoConfig.from_pretrained(folder).model_type in ARCHITECTURES  # as its tokenizer needs


def test_every_architecture_is_run():
    assert {case.split()[0] for case in CASES} == {*ARCHITECTURES, *WITH_TOWERS}


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("starcoder2", {}, "those of starcoder2 are not known here"),
        ("llama", dict(hidden_act="gelu"), "its hidden_act is gelu, and mlx-lm's llama has silu"),
        ("llama", rope("dynamic", factor=2.0), "its RoPE scaling is dynamic"),
        ("qwen2", dict(head_dim=32), "its head_dim is 32, and mlx-lm's qwen2 has 16"),
        ("qwen3", rope("yarn", factor=4.0, attention_factor=1.0), "does not follow its attention_factor"),
        ("qwen3_moe", YARN | EXPERTS, "its RoPE scaling is yarn"),
        ("phi3", rope("longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8), "the long factors"),
        ("gemma2", dict(tie_word_embeddings=False), "its tie_word_embeddings is False"),
        ("gemma2", dict(final_logit_softcapping=None), "needs both"),
        ("gemma3_text", dict(layer_types=["full_attention", "sliding_attention"]), "at even intervals"),
        ("gpt2", dict(n_inner=128), "its n_inner is 128"),
        ("olmoe", dict(EXPERTS, clip_qkv=1.0), "its clip_qkv is 1.0"),
    ],
)
def test_what_mlx_lm_would_run_as_another_model_is_refused(family, settings, cause):
    with pytest.raises(UnsupportedError, match=f"cannot be exported to MLX, because .*{cause}"):
        quantize(sharp_model(family, **settings), "mlx_convert", bits=4)


def test_a_plan_knows_an_unknown_architecture_by_its_config(tmp_path):
    def check(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        check_exportable(tmp_path)

    check(model_type="llama")
    check(model_type="gemma3", text_config={"model_type": "gemma3_text"})
    with pytest.raises(InputError, match="those of paligemma are not known"):
        check(model_type="paligemma", text_config={"model_type": "gemma2"})
    with pytest.raises(InputError, match="those of cohere are not known"):
        check(model_type="llava", text_config={"model_type": "cohere"})


def test_a_window_that_mlx_lm_ignores_is_remarked_on():
    (remark,) = differences(sharp_model("mistral", sliding_window=16))
    assert "differ past 16 tokens" in remark
    assert differences(sharp_model("gemma3_text", **GEMMA3)) == differences(sharp_model("qwen2")) == []
