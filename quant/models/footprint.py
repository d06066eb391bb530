"""The memory that a model and the work on it take, by arithmetic on its shapes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from quant.models.streaming import find_blocks

# Float32 copies of one matrix that exist while it is quantized, and of one Hessian while it is factored.
_MATRIX_COPIES, _HESSIAN_COPIES = 12, 6
# Activations of the widest layer's size that a token has at the peak of a block.
_ACTIVATION_COPIES = 6


@dataclass(frozen=True)
class Footprint:
    """Counts of numbers, which the methods turn into bytes."""

    outside: int
    """The weights outside the blocks, chiefly the embeddings and the head."""
    blocks: int
    largest_block: int
    largest_matrix: int
    widest: int
    """The most inputs or outputs of a layer in a block."""
    expert_hessians: int
    """The entries of one block's experts' Hessians, which are gathered together."""
    score_heads: int
    """The attention heads whose scores are held for a whole window, as fused attention never does."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        blocks = list(find_blocks(model))
        sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
        shapes = [[weight.shape for weight in block.parameters() if weight.ndim > 1] for block in blocks]
        matrices = [shape[-2:] for found in shapes for shape in found]
        experts = [sum(s[0] * max(s[1:]) ** 2 for s in found if len(s) == 3) for found in shapes]
        config = getattr(model, "config", None)
        eager = getattr(config, "_attn_implementation", None) == "eager"
        return cls(
            outside=max(0, sum(weight.numel() for weight in model.parameters()) - sum(sizes)),
            blocks=sum(sizes),
            largest_block=max(sizes, default=0),
            largest_matrix=max(map(torch.Size.numel, matrices), default=0),
            widest=max(map(max, matrices), default=1),
            expert_hessians=max(experts, default=0),
            score_heads=getattr(config, "num_attention_heads", 0) if eager else 0,
        )

    @property
    def quantizing_bytes(self) -> int:
        """What calibrating and quantizing one layer take, beside the weights."""
        return 4 * (
            _MATRIX_COPIES * self.largest_matrix + _HESSIAN_COPIES * self.widest**2 + self.expert_hessians
        )

    def token_bytes(self, dtype: torch.dtype, window: int) -> int:
        """What each token of a batch takes at the peak of a forward pass."""
        return _ACTIVATION_COPIES * self.widest * dtype.itemsize + 12 * self.score_heads * window
