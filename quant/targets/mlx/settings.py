"""The config.json of an export. mlx-lm reads the keys of transformers 4, and has its own defaults for the rest."""

import json
from pathlib import Path
from typing import Any

from quant.models.files import CONFIG, read_json
from quant.targets.mlx.architectures import WITH_TOWERS, Architecture, find_architecture, refusal

Settings = dict[str, Any]

_DROPPED = ("_name_or_path", "auto_map", "model_file", "quantization", "quantization_config")
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow"),
}


def check_exportable(folder: Path) -> None:
    """Raises `InputError` for an architecture that cannot be exported. `settings_for` also checks its variant."""
    config = read_json(folder / CONFIG)
    text = config.get("text_config") if config.get("model_type") in WITH_TOWERS else config
    if isinstance(text, dict) and "model_type" in text:
        find_architecture(config["model_type"], text["model_type"])


def settings_for(config: Any, architecture: Architecture, tied: bool) -> Settings:
    """From a language model's configuration. Raises `InputError` for one that mlx-lm would run as another model."""
    given = json.loads(config.to_json_string(use_diff=False))
    given |= {alias: given[key] for alias, key in config.attribute_map.items() if key in given}
    settings = {key: value for key, value in given.items() if key not in _DROPPED}
    settings["tie_word_embeddings"] = tied
    for key, values in architecture.allowed.items():
        if settings.get(key) not in values:
            raise refusal(
                f"its {key} is {settings.get(key)!s:.80}, and mlx-lm's {config.model_type} has {values[0]}"
            )
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    if config.model_type == "gpt2":
        if settings["n_inner"] not in (None, 4 * width):
            raise refusal(f"its n_inner is {settings['n_inner']}, and mlx-lm's gpt2 has {4 * width}")
        return settings | {"n_ctx": settings["n_positions"]}
    settings["head_dim"] = settings.get("head_dim") or width // heads
    if not architecture.free_head_dim and settings["head_dim"] != width // heads:
        raise refusal(
            f"its head_dim is {settings['head_dim']}, and mlx-lm's {config.model_type} has {width // heads}"
        )
    rope = settings.pop("rope_parameters")
    if config.model_type == "gemma3_text":
        settings |= _sliding_blocks(settings["layer_types"], rope["sliding_attention"])
        rope = rope["full_attention"]
    elif architecture.slides and "full_attention" not in settings["layer_types"]:
        raise refusal("mlx-lm needs a block without a sliding window")
    if config.model_type == "gemma2" and not all(map(settings.get, _CAPS)):
        raise refusal(f"mlx-lm's gemma2 needs both {' and '.join(_CAPS)}")
    return settings | _rope(dict(rope), architecture, config.model_type)


def _rope(rope: Settings, architecture: Architecture, model_type: str) -> Settings:
    kind, share = rope.pop("rope_type", "default"), rope.pop("partial_rotary_factor", None) or 1.0
    if kind == "longrope":
        raise refusal("mlx-lm uses the long factors of its RoPE at every length, which is not what is scored")
    if kind not in architecture.rope_types:
        raise refusal(f"its RoPE scaling is {kind}, which mlx-lm's {model_type} does not compute alike")
    if share != 1 and not architecture.partial_rotary:
        raise refusal(f"its RoPE turns only a part of each head, and that of mlx-lm's {model_type} all of it")
    scaling = {key: rope[key] for key in _ROPE_KEYS[kind] if rope.get(key) is not None}
    if kind == "yarn":
        odd = [key for key in ("attention_factor", "mscale", "mscale_all_dim") if rope.get(key) is not None]
        if (
            odd := odd
            + ["truncate"] * (not rope.get("truncate", True))
            + ["factor"] * ("factor" not in scaling)
        ):
            raise refusal(f"mlx-lm's YaRN does not follow its {odd[0]}")
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
        **({"partial_rotary_factor": share} if architecture.partial_rotary else {}),
    }


def _sliding_blocks(kinds: list[str], rope: Settings) -> Settings:
    """mlx-lm's Gemma 3 has full attention in every nth block, and plain RoPE in the others."""
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
    if not period or any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
        raise refusal("mlx-lm needs its blocks with full attention to come at even intervals")
    if rope.get("rope_type", "default") != "default":
        raise refusal("mlx-lm does not scale the RoPE of its blocks with a sliding window")
    return {"sliding_window_pattern": period, "rope_local_base_freq": rope["rope_theta"]}
