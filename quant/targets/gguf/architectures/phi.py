"""Microsoft's Phi."""

from typing import ClassVar

import gguf

from quant.targets.gguf.architectures.base import TANH_GELU, Architecture, Config


class Phi2(Architecture):
    title = "Phi-2"
    arch = gguf.MODEL_ARCH.PHI2
    model_types = ("phi",)
    activations = TANH_GELU
    rms_norm = False
    partial_rotary = True
    fixed: ClassVar[Config] = {"qk_layernorm": False, "tie_word_embeddings": False}
    lost_window = None


class Phi3(Architecture):
    """Phi-4 and Phi-4-mini are of this architecture too."""

    title = "Phi-3"
    arch = gguf.MODEL_ARCH.PHI3
    model_types = ("phi3",)
    rope_types = ("default", "longrope")
    partial_rotary = True

    @property
    def rope(self) -> Config:
        given = super().rope
        early_name = given.get("rope_type", given.get("type")) in ("su", "yarn")
        return {**given, "rope_type": "longrope"} if early_name else given
