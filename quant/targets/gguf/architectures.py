"""The architectures that can be exported, the variants that cannot, and their hyperparameters.

A `config` here is a transformers configuration as a dictionary. The checks also accept a config.json as it
was written, in which defaults may be left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf

from quant.errors import InputError

Config = Mapping[str, Any]

_SILU = ("silu", "swish")
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "n_inner",
    "hidden_act": "activation_function",
    "layer_norm_eps": "layer_norm_epsilon",
}


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's implementation of an architecture can do."""

    title: str
    arch: gguf.MODEL_ARCH
    activations: tuple[str, ...] = _SILU
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    rms_norm: bool = True
    partial_rotary: bool = False
    free_head_dim: bool = False  # whether the heads together may be wider or narrower than the model
    interleaved_rope: bool = False  # whether RoPE pairs neighbouring rows, and not the halves of a head
    fixed: Config = field(default_factory=dict)  # settings for which llama.cpp has only this value

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.arch]


_ARCH = gguf.MODEL_ARCH
_LLAMA_ROPE = ("default", "linear", "yarn", "llama3")
_LLAMA: dict[str, Any] = dict(rope_types=_LLAMA_ROPE, free_head_dim=True, interleaved_rope=True)
ARCHITECTURES = {
    "llama": Architecture("Llama", _ARCH.LLAMA, **_LLAMA),
    "mistral": Architecture("Mistral", _ARCH.LLAMA, **_LLAMA, fixed={"layer_types": None}),
    "qwen2": Architecture("Qwen2", _ARCH.QWEN2),
    "qwen3": Architecture("Qwen3", _ARCH.QWEN3, free_head_dim=True, fixed={"attention_bias": False}),
    "phi": Architecture(
        "Phi-2",
        _ARCH.PHI2,
        _TANH_GELU,
        rms_norm=False,
        partial_rotary=True,
        fixed={"qk_layernorm": False, "tie_word_embeddings": False},
    ),
    "phi3": Architecture("Phi-3", _ARCH.PHI3, rope_types=("default", "longrope"), partial_rotary=True),
    "gpt2": Architecture(
        "GPT-2",
        _ARCH.GPT2,
        _TANH_GELU,
        rope_types=(),
        rms_norm=False,
        fixed={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
    ),
}


def refusal(cause: str) -> InputError:
    """The error for a model that llama.cpp would not run as transformers does."""
    return InputError(f"the model cannot be exported to GGUF: {cause}")


def with_common_keys(config: Config) -> Config:
    """The configuration, with GPT-2's settings also under the names that the other architectures use."""
    if config.get("model_type") != "gpt2":
        return config
    return {**{common: config[own] for common, own in _GPT2_KEYS.items() if own in config}, **config}


def find_architecture(config: Config) -> Architecture:
    """The model's architecture, provided that llama.cpp computes this variant of it."""
    model_type = config.get("model_type")
    found = ARCHITECTURES.get(str(model_type))
    if found is None:
        titles = ", ".join(architecture.title for architecture in ARCHITECTURES.values())
        raise refusal(f"its architecture is {model_type!r}, and the export covers {titles}")
    activation = config.get("hidden_act", found.activations[0])
    if activation not in found.activations:
        raise refusal(
            f"its activation is {activation!r}, and llama.cpp's {found.title} uses {found.activations[0]!r}"
        )
    for key, only in {"is_causal": True, "per_layer_config": None, **found.fixed}.items():
        if bool(config.get(key, only)) != bool(only):
            raise refusal(
                f"it sets `{key}` to {config[key]!r:.60}, which llama.cpp's {found.title} cannot do"
            )
    width, heads, size = (config.get(key) for key in ("hidden_size", "num_attention_heads", "head_dim"))
    if not found.free_head_dim and width and heads and size and heads * size != width:
        raise refusal(
            f"its {heads} heads have a `head_dim` of {size}, "
            f"and llama.cpp's {found.title} needs them to add up to the hidden size of {width}"
        )
    return found


def head_dim(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def key_value_heads(config: Config) -> int:
    grouped = config["model_type"] != "gpt2"
    return config["num_key_value_heads" if grouped else "num_attention_heads"]


def context_length(config: Config) -> int:
    """The longest text that both runtimes attend to alike.

    llama.cpp has no sliding window in any of these architectures, so the context ends where one would start
    to hide tokens.
    """
    model_type = config["model_type"]
    slides = model_type in ("mistral", "phi3") or (
        model_type in ("qwen2", "qwen3") and "sliding_attention" in config["layer_types"]
    )
    longest = config["max_position_embeddings"]
    return min(longest, config["sliding_window"] or longest) if slides else longest


def add_hyperparameters(writer: gguf.GGUFWriter, architecture: Architecture, config: Config) -> list[str]:
    """Adds the model's sizes. Returns the ways in which llama.cpp will differ from transformers."""
    context = context_length(config)
    writer.add_context_length(context)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"] or 4 * config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(key_value_heads(config))
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_vocab_size(config["vocab_size"])
    if architecture.rms_norm:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(config["layer_norm_eps"])
    if context == config["max_position_embeddings"]:
        return []
    return [
        f"llama.cpp does not apply this model's sliding window, so the file declares a context of {context} "
        f"tokens, the length of the window, and not {config['max_position_embeddings']}."
    ]
