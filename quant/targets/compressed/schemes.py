"""How a model is quantized, in the terms by which a server accepts or rejects it. Imports no torch."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quant.errors import UnsupportedError
from quant.models.blocks import Heads

# Servers multiply by the layers of each of these at once, where they lie in one module.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# Tensor parallelism splits the inputs of these layers, and the outputs of the others.
ALWAYS_TIED = ("Lfm2",)
"""vLLM takes the head of these architectures from the embeddings, whatever their configuration says."""
_ROW_PARALLEL = (
    *("o_proj", "out_proj", "dense", "down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h", "c_proj"),
    *("output_linear", "linear_right"),
)
_DEGREES = (1, 2, 4, 8)
_GENERATIONS = {
    75: "T4",
    80: "A30 A100 A800",
    86: "A10 A10G A40 A6000 RTX3090",
    89: "L4 L40 L40S RTX4090",
    90: "H20 H100 H200 H800 GH200",
    100: "B200 GB200",
    103: "B300 GB300",
    120: "RTX5090 RTXPRO6000",
}
GPUS = {name: capability for capability, names in _GENERATIONS.items() for name in names.split()}
"""The compute capability of NVIDIA's much used GPUs."""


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
    stacked: bool = False
    """Whether it is an expert that the original checkpoint keeps in one tensor with the others."""

    @property
    def expert(self) -> bool:
        return ".experts." in self.name

    @property
    def by_columns(self) -> bool:
        """Whether tensor parallelism splits its inputs."""
        return self.name.rpartition(".")[2] in _ROW_PARALLEL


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
    shares_cache: bool = False
    """Whether some blocks read the keys and values of others."""
    plain_heads: bool = True
    """Whether its config has one `num_key_value_heads` and one size of head for all blocks."""
    other_heads: Sequence[Heads] = ()
    """Those of the blocks that differ from the first."""
    scales_queries_past: int | None = None
    """The position from which its RoPE settings scale the queries up, as Ministral 3's do."""

    @property
    def head_sizes(self) -> set[int]:
        return {self.head_size, *(each.head_size for each in self.other_heads)}


def check_fused(model: ServedModel) -> None:
    """Refuses layers that a server fuses and that are not stored alike."""
    first: dict[str, ServedLayer] = {}
    for layer in model.layers:
        if (other := first.setdefault(fused_name(layer.name), layer)).scheme != layer.scheme:
            raise UnsupportedError(f"it fuses {other.name} with {layer.name}, which is stored otherwise")


def rotary_schemes(model: ServedModel) -> set[Scheme]:
    """The schemes of Llama 4's queries and keys, whose rows a server reorders as it loads them."""
    if not model.architecture.startswith("Llama4"):
        return set()
    return {one.scheme for one in model.layers if one.scheme and one.name.endswith((".q_proj", ".k_proj"))}


def fused_rows(model: ServedModel) -> Counter[str]:
    """The outputs of each fused layer."""
    fused: Counter[str] = Counter()
    for layer in model.layers:
        fused[fused_name(layer.name)] += layer.rows
    return fused


def tensor_parallel(model: ServedModel, misfit: Callable[[ServedModel, int], str | None]) -> str:
    """The numbers of GPUs that the model can be split over, such as `TP 1/2`. `misfit` gives a cause against one."""
    if cause := misfit(model, 1):
        raise UnsupportedError(cause)
    counts = [(model.heads, model.kv_heads), *(each[:2] for each in model.other_heads)]
    shared = (n for n in _DEGREES if not any(heads % n or (kv % n and n % kv) for heads, kv in counts))
    return "TP " + "/".join(str(degree) for degree in shared if not misfit(model, degree))
