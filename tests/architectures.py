"""Tiny random models of the architectures that users bring, with a byte-level tokenizer that suits them all."""

import torch
import transformers as t
from tokenizers.pre_tokenizers import ByteLevel

SIZES = dict(vocab_size=264, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=16)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=128)
SIZES |= dict(initializer_range=0.1, pad_token_id=256, bos_token_id=256, eos_token_id=256)
_SHARING = dict(SIZES, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
_SHARING |= dict(sliding_window=16, num_kv_shared_layers=2)
_SHARING |= dict(vocab_size_per_layer_input=264, hidden_size_per_layer_input=16)
_HYBRID = dict(SIZES, layer_types=["linear_attention", "full_attention"], linear_key_head_dim=16)
_HYBRID |= dict(linear_value_head_dim=16, linear_num_key_heads=1, linear_num_value_heads=2)
_VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_VISION |= dict(image_size=28, patch_size=14)

TEXT = {
    "llama": SIZES,
    "mistral": dict(SIZES, sliding_window=16),
    "qwen2": SIZES,
    "qwen3": dict(SIZES, tie_word_embeddings=True),
    "qwen3_moe": dict(SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "qwen3_5_text": _HYBRID,
    "gemma3_text": dict(SIZES, sliding_window=16, layer_types=["sliding_attention", "full_attention"]),
    "gemma3n_text": dict(_SHARING, activation_sparsity_pattern=[0.0] * 4, laurel_rank=8),
    "gemma4_text": dict(_SHARING, global_head_dim=32),
    "phi3": SIZES,
    "gpt_oss": dict(SIZES, num_local_experts=4, num_experts_per_tok=2, sliding_window=16),
    "gpt2": dict(vocab_size=264, n_embd=32, n_layer=2, n_head=2, n_positions=128, initializer_range=0.1),
}
IMAGE_AND_TEXT = {
    "qwen3_5": dict(
        text_config=_HYBRID,
        vision_config=dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=32),
    ),
    "gemma3": dict(
        text_config=SIZES, vision_config=dict(_VISION, vision_use_head=False), mm_tokens_per_image=4
    ),
    "llava": dict(
        text_config=dict(SIZES, model_type="llama"),
        vision_config=dict(_VISION, model_type="clip_vision_model"),
        image_token_index=263,
    ),
    "llama4": dict(
        text_config=dict(SIZES, num_local_experts=2, intermediate_size_mlp=64, moe_layers=[]),
        vision_config=dict(_VISION, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32),
    ),
    "paligemma": dict(
        text_config=dict(SIZES, model_type="gemma"),
        vision_config=dict(_VISION, model_type="siglip_vision_model"),
        image_token_index=263,
        projection_dim=32,
    ),
}


def random_model(family, **changes):
    torch.manual_seed(0)
    auto = t.AutoModelForCausalLM if family in TEXT else t.AutoModelForImageTextToText
    return auto.from_config(
        t.AutoConfig.for_model(family, **(TEXT | IMAGE_AND_TEXT)[family] | changes)
    ).eval()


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
