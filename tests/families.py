"""Tiny models of the much used families, each with the settings that set its published models apart."""

import copy
import math
from pathlib import Path
from typing import NamedTuple

from tests.llama_cpp import tiny_tokenizer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
ORIGINAL = "original_max_position_embeddings"


class Family(NamedTuple):
    model_type: str
    settings: dict
    wrapper: str | None = None
    """The image-and-text model that it is published in."""


_SIZES = dict(vocab_size=736, hidden_size=64, intermediate_size=128, num_hidden_layers=2)
_SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=1024)
_TIED = dict(tie_word_embeddings=True)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_SHARED = dict(_EXPERTS, shared_expert_intermediate_size=64)
_HYBRID = dict(num_hidden_layers=4, head_dim=64, linear_num_key_heads=2, linear_num_value_heads=4)
_HYBRID |= dict(linear_key_head_dim=32, linear_value_head_dim=32)
_MROPE = dict(rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
_QWEN35 = dict(_HYBRID, rope_parameters=_MROPE)
_GEMMA = dict(head_dim=32, sliding_window=16, query_pre_attn_scalar=32)
_GEMMA3_ROPE = {FULL: dict(rope_type="linear", factor=8.0, rope_theta=1e6), SLIDING: dict(rope_theta=1e4)}
_GEMMA4 = dict(head_dim=32, global_head_dim=64, sliding_window=16, final_logit_softcapping=30.0)
_SHARING = dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2)
_SHARING |= dict(vocab_size_per_layer_input=736, hidden_size_per_layer_input=32)
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL: 64,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0, ORIGINAL: 64}
_SCALED_YARN = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
_LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 6, long_factor=[1.0, 2.0, 4.0, 8.0, 16.0, 32.0])
_ROUTED = dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, n_shared_experts=1)
_ROUTED |= dict(n_group=2, topk_group=1, first_k_dense_replace=1, routed_scaling_factor=2.5)
_LATENT = dict(q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=32)
_MAMBA = dict(mamba_n_heads=4, mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=32)

FAMILIES = {
    "Llama 3": Family("llama", dict(rope_parameters=_LLAMA3 | {"rope_theta": 5e5})),
    "Llama 4": Family(
        "llama4_text",
        dict(head_dim=32, num_local_experts=4, intermediate_size_mlp=128, num_hidden_layers=4),
        "llama4",
    ),
    "Qwen2.5": Family("qwen2", _TIED),
    "Qwen3": Family("qwen3", dict(head_dim=32)),
    "Qwen3-MoE": Family("qwen3_moe", dict(_EXPERTS, head_dim=32, norm_topk_prob=True)),
    "Qwen3-Next": Family("qwen3_next", _HYBRID | _SHARED),
    "Qwen3.5": Family("qwen3_5_text", _QWEN35 | _TIED, "qwen3_5"),
    "Qwen3.5 with experts": Family("qwen3_5_moe_text", _QWEN35 | _SHARED, "qwen3_5_moe"),
    "Gemma 2": Family("gemma2", _GEMMA),
    "Gemma 3": Family(
        "gemma3_text", dict(_GEMMA, num_hidden_layers=6, rope_parameters=_GEMMA3_ROPE), "gemma3"
    ),
    "Gemma 3n": Family(
        "gemma3n_text",
        dict(num_hidden_layers=25, num_kv_shared_layers=5, head_dim=32, sliding_window=16)
        | dict(activation_sparsity_pattern=[0.95] * 10 + [0.0] * 15, vocab_size_per_layer_input=736),
    ),
    "Gemma 4": Family("gemma4_text", dict(_GEMMA4 | _SHARING, use_double_wide_mlp=True), "gemma4"),
    "Gemma 4 with experts": Family(
        "gemma4_text",
        dict(_GEMMA4, layer_types=[SLIDING, FULL], hidden_size_per_layer_input=0, enable_moe_block=True)
        | dict(num_experts=4, top_k_experts=2, moe_intermediate_size=32)
        | dict(attention_k_eq_v=True, num_global_key_value_heads=1),
        "gemma4",
    ),
    "Mistral Nemo": Family("mistral", dict(head_dim=32, sliding_window=None)),
    "Mistral Small 3.1": Family("mistral", dict(head_dim=32, sliding_window=None), "mistral3"),
    "Ministral 8B": Family("ministral", dict(head_dim=32, sliding_window=256, layer_types=[FULL, SLIDING])),
    "Ministral 3": Family(
        "ministral3",
        dict(head_dim=32, rope_parameters=_SCALED_YARN | {"llama_4_scaling_beta": 0.3, "rope_theta": 1e6}),
        "mistral3",
    ),
    "Mixtral": Family("mixtral", dict(num_local_experts=8, intermediate_size=32)),
    "Phi-4-mini": Family(
        "phi3", dict(_TIED, rope_parameters=_LONGROPE | {"partial_rotary_factor": 0.75}, **{ORIGINAL: 256})
    ),
    "GPT-OSS": Family(
        "gpt_oss",
        dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=32, sliding_window=16)
        | dict(max_position_embeddings=131072),
    ),
    "SmolLM3": Family("smollm3", dict(num_hidden_layers=4)),
    "Granite 3": Family(
        "granite",
        dict(_TIED, embedding_multiplier=3.0, attention_multiplier=0.125)
        | dict(residual_multiplier=0.6, logits_scaling=4.0),
    ),
    "Granite 4": Family(
        "granitemoehybrid",
        dict(_MAMBA, layer_types=["mamba", "attention"], num_local_experts=4, num_experts_per_tok=2)
        | dict(intermediate_size=32, shared_intermediate_size=64, position_embedding_type="nope"),
    ),
    "OLMo 2": Family("olmo2", {}),
    "OLMo 3": Family("olmo3", dict(num_hidden_layers=4, sliding_window=16)),
    "LFM2": Family("lfm2", dict(layer_types=["conv", FULL], block_auto_adjust_ff_dim=False)),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        dict(_ROUTED | _LATENT, num_key_value_heads=4, scoring_func="sigmoid", rope_parameters=_SCALED_YARN),
    ),
    "GLM-4.5": Family(
        "glm4_moe",
        dict(_ROUTED, head_dim=32, attention_bias=True, use_qk_norm=True, num_nextn_predict_layers=0),
    ),
}
BUILT_IN = [
    *(
        "Qwen3-MoE",
        "Qwen3-Next",
        "Qwen3.5",
        "Qwen3.5 with experts",
        "Gemma 3",
        "Gemma 4",
        "Gemma 4 with experts",
    ),
    *("Mistral Nemo", "Mistral Small 3.1", "Ministral 8B", "Ministral 3", "Mixtral", "Phi-4-mini", "GPT-OSS"),
    *("SmolLM3", "Granite 3", "Llama 3", "Qwen2.5", "Qwen3"),
]
TEMPLATED = ["OLMo 2", "LFM2", "DeepSeek-V3"]

_VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_PATCHES = dict(_VISION, image_size=28, patch_size=14)
_QWEN_VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
_TOWERS = {
    "gemma3": dict(vision_config=dict(_PATCHES, vision_use_head=False), mm_tokens_per_image=4),
    "gemma4": dict(
        vision_config=dict(_VISION, num_key_value_heads=2, head_dim=16, position_embedding_size=16)
    ),
    "mistral3": dict(vision_config=dict(_PATCHES, model_type="pixtral", head_dim=16), image_token_index=735),
    "llama4": dict(
        vision_config=dict(_PATCHES, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32)
    ),
    "qwen3_5": dict(vision_config=_QWEN_VISION),
    "qwen3_5_moe": dict(vision_config=_QWEN_VISION),
}
# The words of config.json that transformers saves otherwise than they are published.
_PUBLISHED = {"ministral": {"inistral": "istral"}, "granitemoehybrid": {LINEAR: "mamba", FULL: "attention"}}


def tiny_family(folder, name, seed=0, dtype="float32", **changes):
    """Writes a random model whose predictions are sharp, so that any misplaced tensor changes them."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model_type, settings, wrapper = FAMILIES[name]
    tokenizer = tiny_tokenizer("gpt-2")
    ends = dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, pad_token_id=735)
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(_SIZES | ends | settings | changes)
    )
    auto = transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
    if wrapper:
        towers = dict(copy.deepcopy(_TOWERS[wrapper]), tie_word_embeddings=config.tie_word_embeddings)
        config = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), **towers)
    model, generator = auto.from_config(config), torch.Generator().manual_seed(seed)
    trained = [
        each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "correction_bias"))
    ]
    for key, value in [*model.named_parameters(), *trained]:
        noise = torch.randn(value.shape, generator=generator)
        if value.ndim < 2 or key.endswith("bias"):
            # Gemma 4 does not scale its attention's scores, so its norms of queries and keys are small.
            small = model_type == "gemma4_text" and key.endswith(("q_norm.weight", "k_norm.weight"))
            value.data = (0.2 * noise + bool((value == 1).all())) * (0.45 if small else 1)
        else:
            gain = 2.0 if "embed" in key or "lm_head" in key else 1.4
            value.data = noise * gain / math.sqrt(value.shape[-1])
    (model if dtype == "float32" else model.to(getattr(torch, dtype))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    saved = Path(folder, "config.json")
    for written, published in _PUBLISHED.get(model_type, {}).items():
        saved.write_text(saved.read_text().replace(written, published))
    return Path(folder)


def loaded(folder):
    """The model in float32, in the class that a trial has it in."""
    import torch

    from quant.config import ModelConfig
    from quant.models.loading import load_weights
    from quant.models.sources import resolve_model

    source = resolve_model(ModelConfig(name="tiny", path=str(folder)))
    return load_weights(source, folder, torch.float32)[0].float()


def add_draft_head(folder):
    """Gives a Qwen3.5 checkpoint a multi-token prediction head, named as the published ones are."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(1)
    shapes = {
        f"layers.0.{k.partition('layers.3.')[2]}": v.shape for k, v in tensors.items() if "layers.3." in k
    }
    shapes |= {f"{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in (shapes | {"fc.weight": (64, 128)}).items():
        tensors[f"mtp.{name}"] = torch.randn(shape, generator=generator) / 8
    save_file({name: value.clone() for name, value in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder
