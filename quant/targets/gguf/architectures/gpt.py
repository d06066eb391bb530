"""OpenAI's GPT-2 and GPT-OSS."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import gguf

from quant.targets.gguf.architectures.base import TANH_GELU, Architecture, Config, gate_and_up
from quant.targets.gguf.tensors import GgufTensor

_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "num_key_value_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
}


class Gpt2(Architecture):
    title = "GPT-2"
    arch = gguf.MODEL_ARCH.GPT2
    model_types = ("gpt2",)
    activations = TANH_GELU
    activation_key = "activation_function"
    rope_types = ()
    rms_norm = False
    fixed: ClassVar[Config] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    lost_window = None

    def __init__(self, config: Config) -> None:
        super().__init__({**config, **{key: config[own] for key, own in _GPT2_KEYS.items() if own in config}})


class GptOss(Architecture):
    title = "GPT-OSS"
    arch = gguf.MODEL_ARCH.GPT_OSS
    model_types = ("gpt_oss",)
    free_head_dim = rounds_yarn = True
    fixed: ClassVar[Config] = {
        "attention_bias": True,
        "tie_word_embeddings": False,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    renamed: ClassVar[Mapping[str, str]] = {
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }
    lost_window = None

    def check(self) -> None:
        super().check()
        if self.config["layer_types"] is not None:
            self.require("layer_types", self.period(2) == 2)

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_sliding_window(self.config["sliding_window"])
        writer.add_expert_feed_forward_length(self.config["intermediate_size"])

    def placed(self, tensor: GgufTensor, role: str) -> Sequence[GgufTensor]:
        return gate_and_up(tensor, alternating=True) if role == "ffn_gate_up_exps" else [tensor]
