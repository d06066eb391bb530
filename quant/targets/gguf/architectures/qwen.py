"""Qwen, with and without experts, and with the linear attention of Qwen3-Next and Qwen3.5."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import gguf
import numpy as np

from quant.targets.gguf.architectures.base import FULL, Architecture, Config, not_covered, swapped
from quant.targets.gguf.tensors import NEGATIVE_EXP, GgufTensor

_ALL_BLOCKS_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}


class Qwen2(Architecture):
    title = "Qwen2"
    arch = gguf.MODEL_ARCH.QWEN2
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)


class Qwen3(Architecture):
    title = "Qwen3"
    arch = gguf.MODEL_ARCH.QWEN3
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    free_head_dim = True
    fixed: ClassVar[Config] = {"attention_bias": False}


class Qwen3Moe(Qwen3):
    title = "Qwen3-MoE"
    arch = gguf.MODEL_ARCH.QWEN3MOE
    model_types = ("qwen3_moe",)
    fixed: ClassVar[Config] = {**Qwen3.fixed, **_ALL_BLOCKS_SPARSE}


class _Hybrid(Qwen3):
    """Most blocks have a gated delta rule in place of attention."""

    shifted_norms = partial_rotary = True
    renamed: ClassVar[Mapping[str, str]] = {
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.in_proj_qkvz.weight": "attn_qkvz.weight",
    }
    lost_window = None

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The number of key heads, of value heads for each of them, and the size of a head."""
        keys = self.config["linear_num_key_heads"]
        return keys, self.config["linear_num_value_heads"] // keys, self.config["linear_key_head_dim"]

    def check(self) -> None:
        super().check()
        size = self.config["linear_key_head_dim"]
        self.require("linear_value_head_dim", self.config["linear_value_head_dim"] == size)
        if self.config["layer_types"] is not None:
            self.period(4)

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        keys, repeats, size = self._sizes
        writer.add_ssm_conv_kernel(self.config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(size)
        writer.add_ssm_group_count(keys)
        writer.add_ssm_time_step_rank(keys * repeats)
        writer.add_ssm_inner_size(keys * repeats * size)
        writer.add_full_attention_interval(self.period(4))
        recurrent = [kind != FULL for kind in self.config["layer_types"]]
        writer.add_array(f"{self.name}.attention.recurrent_layers", recurrent)

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        if role == "ssm_a":
            return [replace(tensor, change=NEGATIVE_EXP)]
        if role == "ssm_conv1d":
            return [replace(tensor, shape=(tensor.shape[0], tensor.shape[-1]))]
        return [tensor] if role == "ssm_norm" else super().placed(tensor, role)


class Qwen3Next(_Hybrid):
    title = "Qwen3-Next"
    arch = gguf.MODEL_ARCH.QWEN3NEXT
    model_types = ("qwen3_next",)
    fixed = Qwen3Moe.fixed

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        if role != "attn_qkvz":
            return super().placed(tensor, role)
        # Each key head has its queries, keys, values and gates together.
        keys, repeats, size = self._sizes
        by_head = np.arange(tensor.shape[0]).reshape(keys, -1)
        *qkv, gates = (part.ravel() for part in np.split(by_head, [size, 2 * size, (2 + repeats) * size], 1))
        return [
            replace(tensor, name=tensor.name.replace(role, part), shape=(len(rows), tensor.width), rows=rows)
            for part, rows in {"attn_qkv": np.concatenate(qkv), "attn_gate": gates}.items()
        ]


class Qwen35(_Hybrid):
    title = "Qwen3.5"
    arch = gguf.MODEL_ARCH.QWEN35
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    drafts = True

    @property
    def _sections(self) -> list[int]:
        """How many frequencies turn with time, height and width."""
        return [*self.rope.get("mrope_section", (11, 11, 10)), 0][:4]

    def check(self) -> None:
        super().check()
        sections, pairs = self._sections, int(self.head_dim * self.rope["partial_rotary_factor"]) // 2
        # The three take turns, and llama.cpp does not rotate a pair whose section has run out.
        if any(n >= 3 * sections[n % 3] for n in range(min(pairs, sum(sections)))):
            raise not_covered(f"its `mrope_section` is {sections[:3]}, and llama.cpp needs even sections")

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_rope_dimension_sections(self._sections)

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        """llama.cpp has the first value head of each key head, then the second of each, and so on."""
        tensors, (keys, repeats, size) = super().placed(tensor, role), self._sizes
        if 1 in (keys, repeats):
            return tensors
        values, before = swapped(1, keys, repeats, size), 2 * keys * size
        if role == "ssm_out":
            return [replace(tensors[0], columns=values)]
        orders = {
            "attn_gate": values,
            **dict.fromkeys(("attn_qkv", "ssm_conv1d"), np.concatenate([np.arange(before), before + values])),
            **dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), swapped(1, keys, repeats)),
        }
        return [replace(tensors[0], rows=orders[role])] if role in orders else tensors


class Qwen35Moe(Qwen35):
    title = "Qwen3.5-MoE"
    arch = gguf.MODEL_ARCH.QWEN35MOE
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
