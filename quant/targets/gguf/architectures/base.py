"""What every architecture has: the checks of its settings, its keys in a file, and the places of its parameters."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gguf
import numpy as np

from quant.errors import InputError
from quant.targets.gguf.tensors import PLUS_ONE, GgufTensor

Config = Mapping[str, Any]
"""A transformers configuration as a dictionary, or for the checks a config.json that may leave defaults out."""

ARCHITECTURES: dict[str, type["Architecture"]] = {}
"""By transformers' `model_type`."""
SILU = ("silu", "swish")
TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
SLIDING, FULL = "sliding_attention", "full_attention"
TEMPLATE_ADVICE = (
    ". If llama.cpp's converter takes the model, make a template in a clone of llama.cpp with "
    "`python convert_hf_to_gguf.py MODEL_FOLDER --outtype auto --outfile model.gguf`, and run "
    "`quantsweep auto MODEL_FOLDER --gguf-template model.gguf`, or give the model a `gguf_template` in the spec"
)


def refusal(cause: str) -> InputError:
    """The error for a model that llama.cpp would not run as transformers does."""
    return InputError(f"the model cannot be exported to GGUF: {cause}")


def not_covered(cause: str) -> InputError:
    """The refusal of an architecture, or of a variant of one."""
    return refusal(cause + TEMPLATE_ADVICE)


class Architecture:
    """What llama.cpp's implementation of an architecture can do. A subclass is registered by its `model_types`."""

    title: ClassVar[str]
    arch: ClassVar[gguf.MODEL_ARCH]
    model_types: ClassVar[tuple[str, ...]]
    wrappers: ClassVar[tuple[str, ...]] = ()  # the image-and-text models that run it as it runs alone
    lost_in_wrappers: ClassVar[tuple[str, ...]] = ()  # the settings that transformers then ignores
    activations: ClassVar[tuple[str, ...]] = SILU
    activation_key = "hidden_act"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    rms_norm = True
    shifted_norms = False  # whether its norms multiply by one more than their weights
    partial_rotary = False
    free_head_dim = False  # whether the heads together may be wider or narrower than the model
    interleaved_rope = False  # whether RoPE pairs neighbouring rows, and not the halves of a head
    rounds_yarn = False  # whether its published models turn YaRN's `truncate` off, so that it is let pass
    drafts = False  # whether llama.cpp drafts tokens with its multi-token prediction head
    fixed: ClassVar[Config] = {}  # settings for which llama.cpp has only this value
    renamed: ClassVar[Mapping[str, str]] = {}  # within a block, the names that gguf's own map lacks
    buffers: ClassVar[tuple[str, ...]] = ()  # the buffers that are trained, or set by a checkpoint

    def __init_subclass__(cls) -> None:
        ARCHITECTURES.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(self, config: Config) -> None:
        self.config = config
        """That of the language model."""

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.arch]

    @property
    def blocks(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def key_value_heads(self) -> int:
        return self.config["num_key_value_heads"]

    @property
    def head_dim(self) -> int:
        return self.config.get("head_dim") or self.config["hidden_size"] // self.heads

    @property
    def experts(self) -> int:
        return self.config.get("num_local_experts") or self.config.get("num_experts") or 0

    @property
    def rope(self) -> Config:
        """The settings of RoPE, in the blocks that attend to the whole text."""
        return self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}

    @property
    def lost_window(self) -> int | None:
        """The sliding window that transformers applies and llama.cpp does not."""
        slides = SLIDING in (self.config.get("layer_types") or [SLIDING])
        return self.config.get("sliding_window") if slides else None

    @property
    def context_length(self) -> int:
        """The longest text that both runtimes attend to alike."""
        longest = self.config["max_position_embeddings"]
        return min(longest, self.lost_window or longest)

    def check(self) -> None:
        """Refuses a variant that llama.cpp lacks. It may raise KeyError for what a config.json leaves out."""
        config = self.config
        activation = config.get(self.activation_key, self.activations[0])
        if activation not in self.activations:
            raise not_covered(
                f"its activation is {activation!r}, and llama.cpp's {self.title} uses {self.activations[0]!r}"
            )
        for key, only in {"is_causal": True, **self.fixed}.items():
            self.require(key, (config.get(key, only) or None) == (only or None))
        self.check_blocks()
        if not self.free_head_dim and self.heads * self.head_dim != config["hidden_size"]:
            raise not_covered(
                f"its {self.heads} heads have a `head_dim` of {self.head_dim}, and llama.cpp's {self.title} "
                f"needs them to add up to the hidden size of {config['hidden_size']}"
            )

    def check_blocks(self) -> None:
        self.require("per_layer_config", not self.config.get("per_layer_config"))

    def require(self, key: str, holds: object) -> None:
        """Refuses the value of a setting, unless something holds."""
        if not holds:
            value = f"{self.config[key]!r:.80}"
            raise not_covered(f"it sets `{key}` to {value}, which llama.cpp's {self.title} cannot do")

    def period(self, usual: int) -> int:
        """The n for which every n-th block, and no other, attends to the whole text."""
        full = [kind == FULL for kind in self.config["layer_types"]]
        found = full.index(True) + 1 if any(full) else max(usual, len(full) + 1)
        self.require("layer_types", full == [(n + 1) % found == 0 for n in range(len(full))])
        return found

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        """Adds the model's sizes and settings, except for those of `rope`."""
        config = self.config
        writer.add_context_length(self.context_length)
        writer.add_block_count(self.blocks)
        writer.add_embedding_length(config["hidden_size"])
        if "intermediate_size" in config:
            writer.add_feed_forward_length(config["intermediate_size"] or 4 * config["hidden_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_vocab_size(config["vocab_size"])
        if self.rms_norm:
            writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        else:
            writer.add_layer_norm_eps(config["layer_norm_eps"])
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(config.get("num_experts_per_tok") or config["top_k_experts"])
            if width := config.get("moe_intermediate_size"):
                writer.add_expert_feed_forward_length(width)
            if width := config.get("shared_expert_intermediate_size"):
                writer.add_expert_shared_feed_forward_length(width)

    def differences(self) -> list[str]:
        """Sentences on where llama.cpp departs from transformers."""
        if self.context_length == (longest := self.config["max_position_embeddings"]):
            return []
        return [
            "llama.cpp does not apply this model's sliding window, so the file declares a context of "
            f"{self.context_length} tokens, the length of the window, and not {longest}."
        ]

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        """The file's tensors for a parameter, from the one that is a plain copy of it. A role is like `attn_q`."""
        if self.shifted_norms and role.endswith("norm"):
            return [replace(tensor, change=PLUS_ONE)]
        if self.interleaved_rope and role in ("attn_q", "attn_k"):
            heads = self.heads if role == "attn_q" else self.key_value_heads
            return [replace(tensor, rows=swapped(heads, 2, tensor.shape[0] // heads // 2))]
        if role == "ffn_gate_up_exps":
            return gate_and_up(tensor, alternating=False)
        return [tensor]


@functools.cache
def swapped(outer: int, first: int, second: int, inner: int = 1) -> np.ndarray:
    """The order in which rows that lie as [outer, first, second, inner] come when the middle two change places."""
    count = outer * first * second * inner
    return np.arange(count, dtype=np.int32).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()


def gate_and_up(tensor: GgufTensor, alternating: bool) -> list[GgufTensor]:
    """Parts the experts' two projections. They are the halves of each expert's rows, or take turns."""
    experts, rows, *width = tensor.shape
    half = rows // 2
    order = swapped(1, experts * half, 2) if alternating else swapped(1, experts, 2, half)
    return [
        replace(tensor, name=tensor.name.replace("gate_up", part), shape=(experts, half, *width), rows=own)
        for part, own in zip(("gate", "up"), np.split(order, 2), strict=True)
    ]
