"""Llama, and the architectures that differ from it in a few settings."""

from typing import ClassVar

import gguf

from quant.targets.gguf.architectures.base import Architecture, Config


class Llama(Architecture):
    title = "Llama"
    arch = gguf.MODEL_ARCH.LLAMA
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    wrappers: ClassVar[tuple[str, ...]] = ("llava",)
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn", "llama3")
    free_head_dim = interleaved_rope = True

    @property
    def lost_window(self) -> int | None:
        return None


class Mistral(Llama):
    title = "Mistral"
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    lost_window = Architecture.lost_window


class Mixtral(Mistral):
    title = "Mixtral"
    model_types = ("mixtral",)


class Mistral3(Mistral):
    """Mistral Small 3.1 is a Mistral beside a vision tower. Ministral 3 also scales its queries by their place."""

    title = "Mistral 3"
    arch = gguf.MODEL_ARCH.MISTRAL3
    model_types = ("mistral3", "ministral3")
    wrappers = ("mistral",)  # here it is the language model that has another type

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        if self.config["model_type"] == "ministral3" and (beta := self.rope.get("llama_4_scaling_beta")):
            writer.add_attn_temperature_scale(beta)
            if self.rope["rope_type"] != "yarn":  # which adds it too
                writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])


class SmolLm3(Llama):
    title = "SmolLM3"
    arch = gguf.MODEL_ARCH.SMOLLM3
    model_types = ("smollm3",)
    wrappers = ()
    rope_types = Architecture.rope_types
    fixed: ClassVar[Config] = {"attention_bias": False, "mlp_bias": False}
    lost_window = Architecture.lost_window

    @property
    def _rotates(self) -> list[bool]:
        """llama.cpp leaves RoPE out of every fourth block, whatever the file says."""
        return [(block + 1) % 4 != 0 for block in range(self.blocks)]

    def check(self) -> None:
        super().check()
        if (given := self.config["no_rope_layers"]) is not None:
            self.require("no_rope_layers", given[: self.blocks] == self._rotates)

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_array(f"{self.name}.attention.rope_pattern", self._rotates)


class Granite(Llama):
    title = "Granite"
    arch = gguf.MODEL_ARCH.GRANITE
    model_types = ("granite",)
    wrappers = ()

    def check(self) -> None:
        super().check()
        for part in ("attention", "embedding", "residual"):  # llama.cpp takes 0 for no multiplier
            self.require(f"{part}_multiplier", self.config[f"{part}_multiplier"])

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_attention_scale(self.config["attention_multiplier"])
        writer.add_embedding_scale(self.config["embedding_multiplier"])
        writer.add_residual_scale(self.config["residual_multiplier"])
        writer.add_logit_scale(self.config["logits_scaling"])
