"""Gemma 3 and 4, whose blocks attend either to a window or to the whole text, each with a RoPE of its own."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import gguf

from quant.targets.gguf.architectures.base import FULL, SLIDING, TANH_GELU, Architecture, Config, not_covered
from quant.targets.gguf.tensors import GgufTensor


class _Gemma(Architecture):
    activations = TANH_GELU
    activation_key = "hidden_activation"
    free_head_dim = True
    lost_window = None

    @property
    def rope(self) -> Config:
        return (self.config.get("rope_parameters") or {}).get(FULL) or self.config.get("rope_scaling") or {}

    @property
    def _window_rope(self) -> Config:
        return (self.config["rope_parameters"] or {})[SLIDING]

    def check(self) -> None:
        super().check()
        local = self._window_rope
        if local["rope_type"] != "default" or local.get("partial_rotary_factor", 1) != 1:
            raise not_covered(
                f"its sliding blocks scale their RoPE, which llama.cpp's {self.title} cannot do"
            )

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_sliding_window(self.config["sliding_window"])
        writer.add_rope_freq_base_swa(self._window_rope["rope_theta"])
        writer.add_final_logit_softcapping(self.config["final_logit_softcapping"] or 0.0)


class Gemma3(_Gemma):
    title = "Gemma 3"
    arch = gguf.MODEL_ARCH.GEMMA3
    model_types = ("gemma3", "gemma3_text")
    rope_types = ("default", "linear")
    shifted_norms = True
    lost_in_wrappers = ("final_logit_softcapping",)
    fixed: ClassVar[Config] = dict.fromkeys(
        ("attention_bias", "attn_logit_softcapping", "use_bidirectional_attention")
    )

    def check(self) -> None:
        super().check()
        # llama.cpp knows the 27B model, whose scale is another, by its depth.
        scalar = self.config["hidden_size"] // self.heads if self.blocks == 62 else self.config["head_dim"]
        self.require("query_pre_attn_scalar", self.config["query_pre_attn_scalar"] == scalar)
        if self.config["layer_types"] is not None:
            self.period(6)

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_sliding_window_pattern(self.period(6))


class Gemma4(_Gemma):
    title = "Gemma 4"
    arch = gguf.MODEL_ARCH.GEMMA4
    model_types = ("gemma4", "gemma4_text")
    rope_types = ("proportional",)
    fixed: ClassVar[Config] = {"attention_bias": False}
    renamed: ClassVar[Mapping[str, str]] = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    buffers = ("layer_scalar",)

    def _each(self, key: str) -> list[int]:
        """A size in each block."""
        own = {int(block): sizes for block, sizes in (self.config["per_layer_config"] or {}).items()}
        return [own.get(block, {}).get(key) or self.config[key] for block in range(self.blocks)]

    def _head_dims(self, kind: str) -> set[int]:
        pairs = zip(self._each("head_dim"), self.config["layer_types"], strict=True)
        return {size for size, own in pairs if own == kind}

    @property
    def head_dim(self) -> int:
        return max(self._head_dims(FULL))

    @property
    def experts(self) -> int:
        return super().experts if self.config["enable_moe_block"] else 0

    def check_blocks(self) -> None:
        config = self.config
        self.require("use_bidirectional_attention", config.get("use_bidirectional_attention") != "all")
        if config["hidden_size_per_layer_input"]:
            rows = config["vocab_size_per_layer_input"]
            self.require("vocab_size_per_layer_input", rows == config["vocab_size"])
        # A block without keys of its own takes those of one of the last two blocks that have some.
        own = config["layer_types"][: self.blocks - config["num_kv_shared_layers"]]
        self.require("num_hidden_layers", self.blocks >= 2)
        self.require("num_kv_shared_layers", len(own) == self.blocks or own[-2:] == [SLIDING, FULL])
        varied = {key for sizes in (config["per_layer_config"] or {}).values() for key in sizes}
        alike = all(len(self._head_dims(kind)) <= 1 for kind in (SLIDING, FULL))
        self.require("per_layer_config", alike and varied <= {"head_dim", "num_key_value_heads"})

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        config, shared = self.config, self.config["num_kv_shared_layers"]
        writer.add_shared_kv_layers(shared)
        writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"] or 0)
        writer.add_sliding_window_pattern([kind == SLIDING for kind in config["layer_types"]])
        size = max(self._head_dims(SLIDING), default=config["head_dim"])
        for add in (
            writer.add_key_length_swa,
            writer.add_value_length_swa,
            writer.add_rope_dimension_count_swa,
        ):
            add(size)
        keys = writer.kv_data[0]
        if len(set(heads := self._each("num_key_value_heads"))) > 1 or heads[0] != self.key_value_heads:
            del keys[f"{self.name}.attention.head_count_kv"]
            writer.add_head_count_kv(heads)
        if config["use_double_wide_mlp"]:
            width = keys.pop(f"{self.name}.feed_forward_length").value
            writer.add_feed_forward_length([width] * (self.blocks - shared) + [2 * width] * shared)

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        return [tensor]  # its experts' gate and up stay one tensor
