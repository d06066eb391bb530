"""The tiny model of each family, at widths that servers take."""

import torch
import transformers as t

from tests.architectures import IMAGE_AND_TEXT, TEXT, byte_tokenizer, random_model

_WIDE = dict(
    hidden_size=128, intermediate_size=128, head_dim=32, num_attention_heads=4, num_key_value_heads=2
)
_WIDE |= dict(moe_intermediate_size=128, global_head_dim=64, laurel_rank=32, initializer_range=0.05)
_WIDE |= dict(linear_num_key_heads=4, linear_num_value_heads=8, mamba_n_heads=8)
_LONG_ROPE = dict(TEXT["phi4_mini"]["rope_parameters"], short_factor=[1.0] * 12, long_factor=[2.0] * 12)
# vLLM tunes Llama 4's temperature only for long contexts, and within a short one the real model does not either.
_UNTUNED = dict(attn_temperature_tuning=False)
_OWN = {
    "deepseek_v3": dict(head_dim=8, num_key_value_heads=4, topk_method="noaux_tc", scoring_func="sigmoid"),
    "phi4_mini": dict(rope_parameters=_LONG_ROPE),
    "gpt_oss": dict(rope_parameters=TEXT["gpt_oss"]["rope_parameters"] | dict(beta_fast=32.0, beta_slow=1.0)),
    "lfm2": dict(conv_dim=128, block_dim=128, block_ff_dim=128),
    # vLLM does not read this scaling of the queries, which sets in only past the original context.
    "ministral3": dict(
        rope_parameters=TEXT["ministral3"]["rope_parameters"] | dict(llama_4_scaling_beta=0.0)
    ),
    "llama4_text": _UNTUNED,
    "llama4": _UNTUNED,
    **{name: dict(hidden_size_per_layer_input=32) for name in ("gemma3n_text", "gemma4_text", "gemma4")},
}
_OTHERS = {
    "opt": dict(vocab_size=264, hidden_size=128, ffn_dim=128, num_hidden_layers=2, num_attention_heads=4),
    "granitemoe": TEXT["granite"] | dict(hidden_size=128, head_dim=64, num_local_experts=4),
}
# GPT-2 has no compressed-tensors export, and PaliGemma is not scored.
FAMILIES = [name for name in (*IMAGE_AND_TEXT, *TEXT, *_OTHERS) if name not in ("gpt2", "paligemma")]


def save_family(folder, family):
    t.logging.disable_progress_bar()
    if family in _OTHERS:
        torch.manual_seed(0)
        model = t.AutoModelForCausalLM.from_config(t.AutoConfig.for_model(family, **_OTHERS[family]))
    else:
        text = TEXT.get(family) or IMAGE_AND_TEXT[family]["text_config"]
        text = {key: _WIDE.get(key, value) for key, value in text.items()} | _OWN.get(family, {})
        model = random_model(family, **(text if family in TEXT else {"text_config": text}))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
