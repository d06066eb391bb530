"""The architectures whose exports were run under mlx-lm, and what its code for each of them can do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quant.errors import InputError

_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_SCALED = ("default", "linear", "llama3", "yarn")
_OFF = (False, None)
_UNBIASED = _SILU | {"attention_bias": _OFF}
_GEMMA = {"hidden_activation": _TANH_GELU, "attention_bias": _OFF, "use_bidirectional_attention": _OFF}


@dataclass(frozen=True)
class Architecture:
    """mlx-lm passes over a setting that it does not know, so any that would change the model must be refused here."""

    allowed: Mapping[str, tuple[Any, ...]] = field(default_factory=lambda: _SILU)
    """The settings for which its code has only these values."""
    rope_types: tuple[str, ...] = _SCALED
    partial_rotary: bool = False
    free_head_dim: bool = True
    """Whether the heads together may be wider or narrower than the model."""
    slides: bool = False
    """Whether it keeps to a sliding window in the blocks that `layer_types` names."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Parts of the parameters' names, each with what mlx-lm calls it."""
    kept_wide: tuple[str, ...] = ()
    """The ends of the paths to which `mlx_lm.convert` gives 8 bits in groups of 64, whatever it is asked for."""


ARCHITECTURES = {
    "llama": Architecture(_SILU | {"layer_types": (None,)}),
    "mistral": Architecture(_SILU | {"layer_types": (None,)}),
    "smollm3": Architecture(slides=True),
    "qwen2": Architecture(free_head_dim=False),
    "qwen3": Architecture(_UNBIASED),
    "phi": Architecture(
        {"hidden_act": _TANH_GELU, "qk_layernorm": _OFF, "tie_word_embeddings": _OFF},
        ("default",),
        partial_rotary=True,
        free_head_dim=False,
    ),
    "phi3": Architecture(rope_types=("default",), partial_rotary=True, free_head_dim=False),
    "gemma2": Architecture(_GEMMA | {"tie_word_embeddings": (True,)}, ("default",)),
    "gemma3_text": Architecture(_GEMMA | {"final_logit_softcapping": (None,)}, slides=True),
    "granite": Architecture(free_head_dim=False, kept_wide=("o_proj", "down_proj", "lm_head")),
    "olmo2": Architecture(),
    "gpt2": Architecture(
        {
            "activation_function": _TANH_GELU,
            "tie_word_embeddings": (True,),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": _OFF,
            "add_cross_attention": _OFF,
        },
        renamed={"transformer.": "model."},
    ),
    "mixtral": Architecture(
        rope_types=("default",), free_head_dim=False, renamed={".mlp.": ".block_sparse_moe."}
    ),
    "olmoe": Architecture(_SILU | {"clip_qkv": (None,)}),
    "qwen2_moe": Architecture(
        _SILU
        | {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None), "qkv_bias": (True,)}
        | {"norm_topk_prob": _OFF, "tie_word_embeddings": _OFF},
        ("default",),
        free_head_dim=False,
    ),
    "qwen3_moe": Architecture(_UNBIASED, ("default",)),
}
WITH_TOWERS = ("gemma3", "llava", "mistral3")
"""The image-and-text models whose language model reads text as it would alone. Only that is exported."""


def refusal(cause: str) -> InputError:
    return InputError(f"this model cannot be exported to MLX, because {cause}")


def find_architecture(model_type: object, text_type: object) -> Architecture:
    """From the type of a model, and that of its language model, which is the same unless it has towers."""
    unknown = text_type if model_type in (text_type, *WITH_TOWERS) else model_type
    if str(unknown) not in ARCHITECTURES or unknown != text_type:
        raise refusal(
            f"mlx-lm has its own names and layouts for each architecture, and those of {unknown!s:.80} are not "
            f"known here. The known ones are {', '.join([*ARCHITECTURES, *WITH_TOWERS])}"
        )
    return ARCHITECTURES[str(text_type)]


def ignored_window(model: Any) -> int | None:
    """The sliding window of a model whose attention in mlx-lm reaches further back than that."""
    config = model.config.get_text_config()
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if not window or ARCHITECTURES[config.model_type].slides or (kinds and "sliding_attention" not in kinds):
        return None
    return window if window < config.max_position_embeddings else None


def differences(model: Any) -> list[str]:
    """Sentences on where mlx-lm serves something other than the model that was scored."""
    found = []
    if window := ignored_window(model):
        found.append(f"mlx-lm ignores its sliding window, so its predictions differ past {window:,} tokens.")
    if model.config.get_text_config() is not model.config:
        found.append("Its MLX export holds the language model alone, and reads no images.")
    return found
