"""The sizes of each of a language model's blocks, which need not be alike. It imports no torch.

transformers raises an error if a size that differs between blocks is read from the whole model's configuration.
"""

from typing import Any, NamedTuple


class Heads(NamedTuple):
    """The attention heads of one block."""

    heads: int
    kv_heads: int
    head_size: int
    """That of queries and keys."""
    value_size: int


def block_configs(config: Any) -> list[Any]:
    """The configuration of each block of the language model."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "num_hidden_layers", None) else [text]


def block_heads(config: Any) -> list[Heads]:
    """The heads of each block, as if all had attention."""
    return [_heads(block) for block in block_configs(config)]


def _heads(block: Any) -> Heads:
    def size(*names: str) -> int:
        return next((n for name in names if isinstance(n := getattr(block, name, None), int) and n > 0), 0)

    heads = size("num_attention_heads") or 1
    # With latent attention, `head_dim` is only the part that is rotated.
    keys = size("qk_head_dim", "head_dim") or size("hidden_size") // heads
    return Heads(heads, size("num_key_value_heads") or heads, keys, size("v_head_dim") or keys)
