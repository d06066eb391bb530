"""The rules of `llama-quantize` for its mixes of the types whose codes stand for vectors. Imports no library."""

_BASES = {"IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S", "IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"}
_LARGEST = ("IQ3_M", "IQ3_S", "IQ3_XS")


def grid_base(mix: str) -> str:
    """The block type of most of the mix's tensors. That of the mix IQ2_S is IQ2_XS."""
    return _BASES.get(mix, mix)


def grid_head(mix: str) -> str:
    """The type of the head, and of embeddings that are tied to it."""
    return "Q6_K" if mix in _LARGEST else "Q5_K"


def grid_embeddings(mix: str) -> str:
    """The type of embeddings that are only looked up."""
    return "IQ3_S" if mix.startswith("IQ3") else _raised(mix)


def grid_type(
    mix: str, role: str, layer: int, layers: int, queries_per_key: int, experts: int, downs_before: int
) -> str:
    """The type of a matrix in a block. `role` is its name's third part, or `attn_v` for any that holds values.

    The mixes of 1 and 2 bits count the down projections before this one, of which a block may have two.
    """
    base = grid_base(mix)
    if role == "attn_output" and experts == 8:
        return "Q5_K"
    if role in ("attn_v", "attn_k") and experts == 8:
        return "Q8_0" if mix.startswith("IQ3") else "Q4_K"
    if not mix.startswith("IQ3"):
        if role == "attn_v":
            return "Q4_K" if queries_per_key >= 4 or experts >= 4 else _raised(mix)
        if role == "attn_output":
            return "IQ2_XXS" if mix.startswith("IQ1") else "IQ3_S" if mix in ("IQ2_S", "IQ2_M") else base
        return _raised(mix) if role.startswith("ffn_down") and downs_before < layers // 8 else base
    if role == "attn_v":
        return "Q4_K" if queries_per_key >= 4 or mix == "IQ3_M" else base
    if role in ("attn_q", "attn_k"):
        return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(mix, base)
    if role == "attn_output":
        return {"IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}.get(mix, base)
    middle = range(layers // 8, 7 * layers // 8)
    if role.startswith("ffn_down") and mix == "IQ3_M":
        favoured = experts == 8 and (layer not in middle or layer in middle[2::3])
        return "Q4_K" if favoured or layer < middle.start else base
    if role.startswith(("ffn_up", "ffn_gate")) and mix == "IQ3_XS" and layer in middle:
        return "IQ3_XXS"
    return base


def _raised(mix: str) -> str:
    """What a mix of 1 or 2 bits gives the tensors that it favours."""
    return "IQ3_S" if mix in ("IQ2_S", "IQ2_M") else "Q2_K"
