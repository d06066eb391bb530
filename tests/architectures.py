"""Tiny random models of the architectures that users bring, with a byte-level tokenizer that suits them all.

Each has what sets its family's published models apart, at values that make a difference within 64 tokens.
A key is a `model_type`, unless its settings name one.
"""

import copy

import pytest
import torch
import transformers as t
from tokenizers.pre_tokenizers import ByteLevel

SIZES = dict(vocab_size=264, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=16)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=128)
SIZES |= dict(initializer_range=0.1, pad_token_id=256, bos_token_id=256, eos_token_id=256)
_TIED = dict(SIZES, tie_word_embeddings=True)
_SLIDING = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"])
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)


def _rope(kind, theta, **settings):
    if kind in ("llama3", "yarn"):
        settings |= dict(factor=4.0, original_max_position_embeddings=32)
    return dict(rope_type=kind, rope_theta=theta, **settings)


_LLAMA3_ROPE = _rope("llama3", 5e5, low_freq_factor=1.0, high_freq_factor=4.0)
_NEMO = dict(
    SIZES, model_type="mistral", hidden_size=64, sliding_window=None
)  # its heads are narrower than it
_MINISTRAL3_ROPE = _rope("yarn", 1e6, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
_PHI4_ROPE = _rope("longrope", 1e4, partial_rotary_factor=0.75, short_factor=[1.0] * 6)
_PHI4_ROPE |= dict(long_factor=[1.0, 1.5, 2.0, 4.0, 8.0, 16.0])

_GEMMA = dict(SIZES, **_SLIDING, head_dim=32, query_pre_attn_scalar=24)
_GEMMA3 = dict(_GEMMA, rope_parameters={"sliding_attention": _rope("default", 1e4)})
_GEMMA3["rope_parameters"]["full_attention"] = _rope("linear", 1e6, factor=8.0)
_SHARING = dict(SIZES, num_hidden_layers=4, layer_types=_SLIDING["layer_types"] * 2, sliding_window=16)
_SHARING |= dict(num_kv_shared_layers=2, vocab_size_per_layer_input=264, hidden_size_per_layer_input=16)
_SHARING |= dict(final_logit_softcapping=3.0)
_GEMMA4 = dict(_SHARING, global_head_dim=32, use_double_wide_mlp=True)
_GEMMA4_MOE = dict(SIZES, **_SLIDING, model_type="gemma4_text", num_attention_heads=4, num_key_value_heads=2)
_GEMMA4_MOE |= dict(global_head_dim=32, attention_k_eq_v=True, num_global_key_value_heads=1)
_GEMMA4_MOE |= dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32)
_GEMMA4_MOE |= dict(hidden_size_per_layer_input=0, final_logit_softcapping=3.0)

_HYBRID = dict(SIZES, layer_types=["linear_attention", "full_attention"], head_dim=32)
_HYBRID |= dict(
    linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4
)
_SHARED_EXPERT = dict(_EXPERTS, num_experts=4, shared_expert_intermediate_size=64)
_QWEN3_5 = dict(_HYBRID, rope_parameters=_rope("default", 1e7, partial_rotary_factor=0.25))
_QWEN3_5["rope_parameters"] |= dict(mrope_section=[2, 1, 1], mrope_interleaved=True)

_DENSE_FIRST = dict(SIZES, **_EXPERTS, first_k_dense_replace=1, n_routed_experts=4, n_shared_experts=1)
_DENSE_FIRST |= dict(routed_scaling_factor=2.5, num_nextn_predict_layers=1)
_LATENT = dict(
    q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16, head_dim=8
)
_LATENT |= dict(num_key_value_heads=2, rope_parameters=_rope("yarn", 1e4, mscale=1.0, mscale_all_dim=1.0))
_LLAMA4 = dict(SIZES, num_local_experts=4, intermediate_size=32, intermediate_size_mlp=64)
_LLAMA4 |= dict(interleave_moe_layer_step=2, no_rope_layers=[1, 0], attention_chunk_size=16, floor_scale=16)

_GRANITE = dict(_TIED, embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.1)
_GRANITE |= dict(logits_scaling=4.0)
_MAMBA = dict(layer_types=["mamba", "attention"], position_embedding_type="nope", mamba_n_heads=4)
_MAMBA |= dict(mamba_d_state=16, mamba_chunk_size=16)
_MAMBA |= dict(initializer_range=0.3)  # or else the KL of 8 bits is below what float32 can tell
_OLMO3 = dict(SIZES, **_SLIDING, rope_parameters={"sliding_attention": _rope("default", 5e5)})
_OLMO3["rope_parameters"]["full_attention"] = _rope("yarn", 5e5)

_VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_VISION |= dict(image_size=28, patch_size=14)
_QWEN_VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=32)

TEXT = {
    "llama": dict(SIZES, rope_parameters=_LLAMA3_ROPE),
    "llama4_text": _LLAMA4,
    "mistral": dict(SIZES, sliding_window=16),
    "mistral_nemo": _NEMO,
    "ministral": dict(SIZES, **_SLIDING),
    "ministral3": dict(_TIED, rope_parameters=_MINISTRAL3_ROPE),
    "mixtral": dict(SIZES, num_local_experts=4),
    "qwen2": SIZES,
    "qwen3": dict(_TIED, head_dim=32),
    "qwen3_moe": dict(SIZES, **_EXPERTS, num_experts=4, norm_topk_prob=True, head_dim=32),
    "qwen3_next": dict(_HYBRID, **_SHARED_EXPERT),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dict(_QWEN3_5, **_SHARED_EXPERT),
    "gemma2": dict(_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": _GEMMA3,
    "gemma3n_text": dict(_SHARING, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0], laurel_rank=8),
    "gemma4_text": _GEMMA4,
    "gemma4_moe": _GEMMA4_MOE,
    "phi3": SIZES,
    "phi4_mini": dict(
        _TIED, model_type="phi3", original_max_position_embeddings=64, rope_parameters=_PHI4_ROPE
    ),
    "gpt_oss": dict(
        SIZES,
        **_SLIDING,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters=_rope("yarn", 1.5e5, truncate=False),
    ),
    "deepseek_v3": dict(_DENSE_FIRST, **_LATENT, n_group=2, topk_group=1),
    "glm4_moe": dict(_DENSE_FIRST, attention_bias=True, use_qk_norm=True, head_dim=32),
    "granite": _GRANITE,
    "granitemoehybrid": dict(_GRANITE, **_MAMBA, num_local_experts=4, shared_intermediate_size=32),
    "smollm3": dict(_TIED, no_rope_layers=[1, 1, 1, 0], num_hidden_layers=4),
    "olmo2": SIZES,
    "olmo3": _OLMO3,
    "lfm2": dict(_TIED, layer_types=["conv", "full_attention"], intermediate_size=96, block_multiple_of=32),
    "gpt2": dict(vocab_size=264, n_embd=32, n_layer=2, n_head=2, n_positions=128, initializer_range=0.1),
}
IMAGE_AND_TEXT = {
    "qwen3_5": dict(text_config=_QWEN3_5, vision_config=_QWEN_VISION),
    "qwen3_5_moe": dict(text_config=TEXT["qwen3_5_moe_text"], vision_config=_QWEN_VISION),
    "gemma3": dict(
        text_config=_GEMMA3, vision_config=dict(_VISION, vision_use_head=False), mm_tokens_per_image=4
    ),
    "gemma4": dict(
        text_config=_GEMMA4,
        vision_config=dict(_VISION, num_key_value_heads=2, head_dim=16, position_embedding_size=16),
    ),
    "mistral3": dict(
        text_config=_NEMO,
        vision_config=dict(_VISION, model_type="pixtral", head_dim=16),
        image_token_index=263,
        tie_word_embeddings=False,
    ),
    "llava": dict(
        text_config=dict(SIZES, model_type="llama"),
        vision_config=dict(_VISION, model_type="clip_vision_model"),
        image_token_index=263,
    ),
    "llama4": dict(
        text_config=_LLAMA4,
        vision_config=dict(_VISION, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32),
    ),
    "paligemma": dict(
        text_config=dict(SIZES, model_type="gemma"),
        vision_config=dict(_VISION, model_type="siglip_vision_model"),
        image_token_index=263,
        projection_dim=32,
    ),
}
QUICK = ("llama", "qwen3_moe", "gemma4_text", "gpt2", "qwen3_5", "gemma3")


def marked(families, quick=QUICK):
    """A test's parameters, of which only the quick ones run by default."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in families]


@torch.no_grad()
def random_model(family, **changes):
    """Norms, biases and other tensors that start as constants are random too, as they are after training."""
    torch.manual_seed(0)
    auto = t.AutoModelForCausalLM if family in TEXT else t.AutoModelForImageTextToText
    settings = {"model_type": family} | copy.deepcopy((TEXT | IMAGE_AND_TEXT)[family] | changes)
    model = auto.from_config(t.AutoConfig.for_model(**settings))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def byte_tokenizer():
    """The bytes, the end of a text, and one merged token."""
    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", "ba"])}
    return t.Qwen2Tokenizer(vocab=vocabulary, merges=[("b", "a")])


def save_model(folder, family, dtype=None, **changes):
    t.logging.disable_progress_bar()
    model = random_model(family, **changes)
    (model.to(dtype) if dtype else model).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
