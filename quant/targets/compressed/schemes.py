"""How a model is quantized, in the terms by which a server accepts or rejects it. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

# Servers multiply by the layers of each of these at once, where they lie in one module.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def fused_name(path: str, expert: bool = False) -> str:
    """A name that the layers which a server fuses have in common. All of a block's experts are one such layer.

    >>> fused_name("layers.0.mlp.up_proj"), fused_name("layers.0.mlp.experts.3.w2")
    ('layers.0.mlp.gate_proj+up_proj', 'layers.0.mlp.experts')
    """
    parent, _, name = path.rpartition(".")
    if ".experts." in path:
        return path[: path.index(".experts.")] + ".experts"
    if expert:
        return parent
    return next((f"{parent}.{'+'.join(names)}" for names in _FUSED if name in names), path)


@dataclass(frozen=True)
class Scheme:
    """One layer's kind of weights and of inputs."""

    number: str
    """`int`, `fp8`, `nvfp4` or `mxfp4`."""
    bits: int
    group_size: int | None = None
    """None is a whole row."""
    symmetric: bool = True
    activations: str | None = None
    """`int8`, `fp8`, `nvfp4` or `mxfp4`."""
    static: bool = False
    """Whether the inputs have a scale from calibration."""

    @property
    def container(self) -> str:
        """The `format` of compressed-tensors that holds it."""
        if self.number != "int":
            return "float-quantized" if self.number == "fp8" else f"{self.number}-pack-quantized"
        w8a8 = (self.bits, self.group_size, self.symmetric, self.activations) == (8, None, True, "int8")
        return "int-quantized" if w8a8 else "pack-quantized"


@dataclass(frozen=True)
class ServedLayer:
    """One linear layer of a checkpoint, or one projection of one expert."""

    name: str
    """As the checkpoint names it."""
    rows: int
    columns: int
    scheme: Scheme | None
    """None if it is not quantized."""

    @property
    def expert(self) -> bool:
        return ".experts." in self.name


@dataclass(frozen=True)
class ServedModel:
    """What a runtime looks at when it loads a checkpoint."""

    architecture: str
    dtype: str
    """The type of the unquantized tensors and the scales."""
    pluggable_attention: bool
    """Whether transformers' code for it can run on a server's own attention."""
    encoder_decoder: bool
    stateful: bool
    """Whether it has the recurrent layers of Mamba or RWKV."""
    heads: int
    kv_heads: int
    head_size: int
    layers: Sequence[ServedLayer] = ()
    kv_cache: bool = False
    """Whether its KV cache is quantized."""
    kv_number: str = "fp8"
