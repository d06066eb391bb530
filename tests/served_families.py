"""A tiny checkpoint of each family, with widths that servers take."""

import copy

import torch
import transformers as t

from tests.architectures import IMAGE_AND_TEXT, SIZES, TEXT, byte_tokenizer

_WIDE = dict(
    hidden_size=128, intermediate_size=128, head_dim=32, num_attention_heads=4, num_key_value_heads=2
)
_WIDE |= dict(initializer_range=0.05)
_PLAIN = SIZES | _WIDE
_ROUTED = dict(num_experts_per_tok=2, moe_intermediate_size=128)
_LINEAR = _WIDE | dict(linear_num_key_heads=4, linear_num_value_heads=8)
_LOCAL = dict(_PLAIN, num_local_experts=4, num_experts_per_tok=2)
_SHARED = TEXT["qwen3_5_text"] | _LINEAR | _ROUTED | dict(num_experts=4, shared_expert_intermediate_size=128)
_GEMMA4 = TEXT["gemma4_text"] | _WIDE | dict(global_head_dim=64, hidden_size_per_layer_input=32)
_LLAMA4 = dict(_LOCAL, intermediate_size_mlp=128, num_experts_per_tok=1, attention_chunk_size=16)
_LLAMA4 |= dict(num_hidden_layers=4, interleave_moe_layer_step=2, attn_temperature_tuning=False)
_GRANITE4 = dict(_LOCAL, layer_types=["mamba", "attention"], shared_intermediate_size=128, mamba_n_heads=8)
_GRANITE4 |= dict(mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=16, position_embedding_type="nope")
_LATENT = dict(
    _PLAIN, q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=32, qk_nope_head_dim=32, v_head_dim=32
)
_LATENT |= dict(num_key_value_heads=4, n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=1)
_TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, head_dim=16)

_TEXT = {
    **{name: TEXT[name] | _WIDE for name in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3")},
    **dict.fromkeys(("smollm3", "granite", "olmo2"), _PLAIN),
    "ministral3": _PLAIN,
    "opt": dict(vocab_size=264, hidden_size=128, ffn_dim=128, num_hidden_layers=2, num_attention_heads=4),
    "lfm2": dict(_PLAIN, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "mixtral": _LOCAL,
    "qwen3_moe": TEXT["qwen3_moe"] | _WIDE | _ROUTED,
    "qwen3_next": _SHARED,
    "qwen3_5_text": TEXT["qwen3_5_text"] | _LINEAR,
    "deepseek_v3": _LATENT | _ROUTED,
    "gpt_oss": TEXT["gpt_oss"] | _WIDE,
    "granitemoe": _LOCAL,
    "granitemoehybrid": _GRANITE4,
    "llama4_text": _LLAMA4,
    "gemma3n_text": TEXT["gemma3n_text"] | _WIDE | dict(hidden_size_per_layer_input=32, laurel_rank=32),
    "gemma4_text": _GEMMA4,
}
_WITH_TOWERS = {
    "qwen3_5": (_TEXT["qwen3_5_text"], IMAGE_AND_TEXT["qwen3_5"]),
    "qwen3_5_moe": (_SHARED, IMAGE_AND_TEXT["qwen3_5"]),
    "gemma3": (_TEXT["gemma3_text"], IMAGE_AND_TEXT["gemma3"]),
    "llava": (dict(_PLAIN, model_type="llama"), IMAGE_AND_TEXT["llava"]),
    "mistral3": (
        dict(_PLAIN, model_type="mistral"),
        dict(
            vision_config=dict(_TOWER, model_type="pixtral", image_size=28, patch_size=14),
            image_token_index=263,
        ),
    ),
    "llama4": (_LLAMA4, IMAGE_AND_TEXT["llama4"]),
    "gemma4": (
        dict(_GEMMA4, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=128)
        | dict(attention_k_eq_v=True, num_global_key_value_heads=1, num_kv_shared_layers=0),
        dict(
            vision_config=dict(_TOWER, num_key_value_heads=2, position_embedding_size=16), audio_config=None
        ),
    ),
}
FAMILIES = [*_TEXT, *_WITH_TOWERS]


def save_family(folder, family):
    """Its norms and biases are uneven, so that one in the wrong place shows."""
    if family in _TEXT:
        auto, settings = t.AutoModelForCausalLM, _TEXT[family]
    else:
        text, others = _WITH_TOWERS[family]
        auto, settings = t.AutoModelForImageTextToText, others | {"text_config": text}
    t.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = auto.from_config(t.AutoConfig.for_model(family, **copy.deepcopy(settings)))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "bias" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
