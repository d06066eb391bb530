"""Rotary position embeddings: their settings, and the factors that llama.cpp reads as tensors."""

import math
from typing import Any

import gguf
import numpy as np

from quant.targets.gguf.architectures import Architecture, Config, not_covered

# The settings of YaRN that llama.cpp does not read from a file, and the values that it uses.
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1}


def rope_parameters(architecture: Architecture) -> dict[str, Any]:
    """The settings in the form of transformers 5, provided that llama.cpp can follow them."""
    if not architecture.rope_types:
        return {}
    rope, config = architecture.rope, architecture.config
    if any(isinstance(value, dict) for value in rope.values()):
        raise not_covered("its RoPE settings differ between layers")
    kind = rope.get("rope_type", rope.get("type", architecture.rope_types[0]))
    if kind not in architecture.rope_types:
        raise not_covered(
            f"its RoPE type is {kind!r}, and the export of {architecture.title} covers "
            f"{', '.join(architecture.rope_types)}"
        )
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0
    if share != 1 and not architecture.partial_rotary and kind != "proportional":
        raise not_covered(
            f"its `partial_rotary_factor` is {share}, and llama.cpp's {architecture.title} rotates whole heads"
        )
    if kind == "yarn":
        for key, only in _FIXED_YARN.items():
            if (rope.get(key) or only) != only:
                raise not_covered(f"its YaRN scaling sets `{key}` to {rope[key]}, and llama.cpp uses {only}")
        if not rope.get("truncate", True) and not architecture.rounds_yarn:
            raise not_covered("its YaRN scaling turns `truncate` off, which llama.cpp cannot do")
    return {**rope, "rope_type": kind, "partial_rotary_factor": share}


def add_rope(writer: gguf.GGUFWriter, architecture: Architecture) -> tuple[dict[str, np.ndarray], list[str]]:
    """Adds the settings. Returns the tensors of factors, and how llama.cpp will differ from transformers."""
    rope, config = rope_parameters(architecture), architecture.config
    if not rope:
        return {}, []
    kind, share = rope["rope_type"], rope["partial_rotary_factor"]
    rotated = int(architecture.head_dim * (1 if kind == "proportional" else share))
    if rotated % 2:
        raise not_covered(
            f"RoPE rotates {rotated} dimensions of each head, and llama.cpp needs an even number"
        )
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind == "default":
        return {}, []
    if kind == "proportional":  # the slower frequencies stand still
        turning = np.arange(rotated // 2) < share * rotated // 2
        return {"rope_freqs.weight": np.where(turning, rope.get("factor", 1.0), 1e30).astype(np.float32)}, []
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
        return {}, _add_yarn(writer, architecture, rope, factor)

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


def _add_yarn(writer: gguf.GGUFWriter, architecture: Architecture, rope: Config, factor: float) -> list[str]:
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    applied = _yarn_scale(factor)  # llama.cpp multiplies the file's attention factor by this
    if architecture.arch == gguf.MODEL_ARCH.MISTRAL3 and (weight := rope.get("mscale_all_dim")):
        writer.add_rope_scaling_yarn_log_mul(weight)
        applied /= _yarn_scale(factor, weight)
    writer.add_rope_scaling_attn_factors(_yarn_attention(rope, factor) / applied)
    if rope.get("truncate", True):
        return []
    writer.add_bool(f"{architecture.name}.rope.scaling.yarn_truncate", False)
    return [
        "llama.cpp rounds the range of frequencies that YaRN blends, and this model does not, so their "
        "predictions drift apart a little in long texts. That is so in every GGUF file of it."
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
