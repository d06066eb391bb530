"""The names of llama.cpp's block types and mixes."""

from quant.errors import InputError

_SCALAR_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS"),
)
GRID_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
"""The types whose codes stand for vectors."""
GRID_MIXES = (*GRID_TYPES, "IQ2_M", "IQ3_XS", "IQ3_M")
BLOCK_TYPES = (*_SCALAR_TYPES, *GRID_TYPES)
MIX_NAMES = (
    *_SCALAR_TYPES,
    *GRID_MIXES,
    *("Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M"),
)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def canonical_mix(name: str) -> str:
    """Returns the mix that `llama-quantize` means by a name. For example, Q4_K stands for Q4_K_M."""
    if name not in MIX_NAMES:
        raise InputError(f"{name!r} is not a GGUF type or mix; choose from {', '.join(MIX_NAMES)}")
    return _ALIASES.get(name, name)
