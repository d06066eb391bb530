"""Rotary position embeddings: their settings, and the factors that llama.cpp reads as tensors."""

import math
from typing import Any

import gguf
import numpy as np

from quant.targets.gguf.architectures import Architecture, Config, head_dim, refusal

# The settings of YaRN that llama.cpp does not read from a file, and the values that it uses.
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1}


def rope_parameters(architecture: Architecture, config: Config) -> dict[str, Any]:
    """The settings in the form of transformers 5, provided that llama.cpp can follow them."""
    if not architecture.rope_types:
        return {}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise refusal("its RoPE settings differ between layers")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if architecture.arch == gguf.MODEL_ARCH.PHI3 and kind in ("su", "yarn"):  # Phi-3's early names for it
        kind = "longrope"
    if kind not in architecture.rope_types:
        raise refusal(
            f"its RoPE type is {kind!r}, and the export of {architecture.title} covers "
            f"{', '.join(architecture.rope_types)}"
        )
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0
    if share != 1 and not architecture.partial_rotary:
        raise refusal(
            f"its `partial_rotary_factor` is {share}, and llama.cpp's {architecture.title} rotates whole heads"
        )
    if kind == "yarn":
        for key, only in _FIXED_YARN.items():
            if (rope.get(key) or only) != only:
                raise refusal(f"its YaRN scaling sets `{key}` to {rope[key]}, and llama.cpp uses {only}")
        if not rope.get("truncate", True):
            raise refusal("its YaRN scaling turns `truncate` off, which llama.cpp cannot do")
    return {**rope, "rope_type": kind, "partial_rotary_factor": share}


def add_rope(
    writer: gguf.GGUFWriter, architecture: Architecture, config: Config
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Adds the settings. Returns the tensors of factors, and how llama.cpp will differ from transformers."""
    rope = rope_parameters(architecture, config)
    if not rope:
        return {}, []
    rotated = int(head_dim(config) * rope["partial_rotary_factor"])
    if rotated % 2:
        raise refusal(f"RoPE rotates {rotated} dimensions of each head, and llama.cpp needs an even number")
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind = rope["rope_type"]
    if kind == "default":
        return {}, []
    if kind == "llama3":
        return {"rope_freqs.weight": _llama3_factors(rope, rotated)}, []
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
        return {}, []

    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or config["max_position_embeddings"] / original
    writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        # llama.cpp multiplies this by YaRN's usual attention factor.
        writer.add_rope_scaling_attn_factors(_yarn_attention(rope, factor) / _yarn_scale(factor))
        return {}, []

    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)
    factors = {
        f"rope_factors_{length}.weight": np.array(rope[f"{length}_factor"], dtype=np.float32)
        for length in ("long", "short")
    }
    return factors, [
        f"llama.cpp uses LongRoPE's long factors whenever its context size is over {original} tokens, while "
        f"transformers uses them only for texts that long. For shorter texts, run it with `-c {original}`."
    ]


def _llama3_factors(rope: Config, rotated: int) -> np.ndarray:
    """What each frequency is divided by: 1 for the fast ones, `factor` for the slow, and a blend between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, rotated, 2) / rotated)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_attention(rope: Config, factor: float) -> float:
    """What transformers multiplies the rotated queries and keys by."""
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _yarn_scale(factor, rope["mscale"]) / _yarn_scale(factor, rope["mscale_all_dim"])
    return _yarn_scale(factor)
