"""The type that `llama-quantize` gives each tensor when it has an importance matrix. Imports no library."""

from typing import NamedTuple

from quant.config.gguf_types import BLOCK_TYPES, GRID_MIXES, GRID_TYPES, canonical_mix
from quant.errors import InputError
from quant.targets.gguf.grid_mixes import grid_base, grid_embeddings, grid_head, grid_type

FLOAT_TYPES = ("F16", "BF16", "F32")

# Each type with blocks of 256 weights, and the type with blocks of 32 that stands in for it.
_SMALL_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys(("IQ4_XS", *GRID_TYPES), "IQ4_NL"),
}

VALUE_ROLES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
# With eight experts attention is a small part of a model, and these mixes give its output five bits.
_FIVE_BIT_OUTPUT = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")


class Fallback(NamedTuple):
    """A tensor's type before and after its width was taken into account."""

    wanted: str
    used: str


class Layout(NamedTuple):
    """What a mix needs to know about a model."""

    architecture: str
    layers: int
    queries_per_key: int
    tied: bool
    value_blocks: tuple[int, ...] = ()
    """The blocks that have a value projection. Empty is all."""
    experts: int = 0
    downs: tuple[str, ...] = ()
    """The names of the down projections, in the order in which llama-quantize meets them."""


def base_type(name: str) -> str:
    """The block type of most of a mix's tensors."""
    mix = canonical_mix(name)
    if mix in GRID_MIXES:
        return grid_base(mix)
    return mix if mix in BLOCK_TYPES else mix.rpartition("_")[0]


def fall_back(block_type: str, columns: int) -> str:
    """The type that llama.cpp stores rows of this width in: the same, one with smaller blocks, or F16."""
    if block_type not in BLOCK_TYPES:
        raise InputError(f"{block_type!r} is not a GGUF block type; choose from {', '.join(BLOCK_TYPES)}")
    if columns % 256 == 0:
        return block_type
    return _SMALL_BLOCKS.get(block_type, block_type) if columns % 32 == 0 else "F16"


def wanted_type(name: str, tensor: str, layout: Layout, columns: int = 256) -> str:
    """The type that a mix asks for in the matrix with this GGUF name, before any fallback."""
    mix, base = canonical_mix(name), base_type(name)
    if tensor == "output.weight" or (layout.tied and tensor.endswith("token_embd.weight")):
        if mix in GRID_MIXES and columns % 256 == 0:
            return grid_head(mix)
        return "Q8_0" if base == "Q8_0" else "Q6_K"
    if not tensor.startswith("blk."):
        return grid_embeddings(mix) if mix in GRID_MIXES and tensor.endswith("token_embd.weight") else base
    _, layer, role, *_ = tensor.split(".")
    if mix in GRID_MIXES:
        role = "attn_v" if role in VALUE_ROLES else role
        before = layout.downs.index(tensor) if tensor in layout.downs else int(layer)
        chosen = grid_type(
            mix, role, int(layer), layout.layers, layout.queries_per_key, layout.experts, before
        )
        raised = role == "attn_v" and chosen == "Q4_K" and mix.startswith("IQ3") and _counts_as_70b(layout)
        return "Q5_K" if raised else chosen
    if layout.experts == 8 and role in (*VALUE_ROLES, "attn_k"):
        return "Q8_0"
    if layout.experts == 8 and role == "attn_output":
        return "Q5_K" if mix in _FIVE_BIT_OUTPUT else base
    if role in VALUE_ROLES:
        chosen = _value_types(int(layer), layout).get(mix, base)
        return "Q5_K" if chosen in ("Q3_K", "Q4_K") and _counts_as_70b(layout) else chosen
    if role.startswith("ffn_down"):
        return _down_types(int(layer), layout.layers).get(mix, base)
    if role == "attn_output":
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix, base)
    return base


def _value_types(layer: int, layout: Layout) -> dict[str, str]:
    """The mixes that give this layer's value projection more bits, and the type that each gives it."""
    blocks = layout.value_blocks or range(layout.layers)
    layer = blocks.index(layer)  # llama.cpp counts these projections, and not the blocks
    types = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
    if layout.queries_per_key >= 4:
        types.update(Q2_K="Q4_K", Q2_K_S="Q4_K", IQ4_NL="Q5_K", IQ4_XS="Q5_K")
    if layer < 4:
        types.update(Q4_K_S="Q5_K")
    if _is_favoured(layer, len(blocks)):
        types.update(Q4_K_M="Q6_K", Q5_K_M="Q6_K")
    return types


def _down_types(layer: int, layers: int) -> dict[str, str]:
    """The mixes that give this layer's down projection more bits, and the type that each gives it."""
    types = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
    if layer < layers // 8:
        types.update(Q2_K_S="Q4_K", Q4_K_S="Q5_K", Q4_0="Q4_1", Q5_0="Q5_1")
    if _is_favoured(layer, layers):
        types.update(Q4_K_M="Q6_K", Q5_K_M="Q6_K")
    return types


def _is_favoured(layer: int, layers: int) -> bool:
    """The medium mixes favour the first and last eighths of the layers, and every third layer between."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]


def _counts_as_70b(layout: Layout) -> bool:
    """llama.cpp infers a model's size from its depth."""
    grouped_llama = layout.architecture == "llama" and layout.queries_per_key > 1
    return layout.layers == 80 and (grouped_llama or layout.architecture == "qwen2")
