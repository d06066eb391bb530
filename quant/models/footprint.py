"""The memory that a model and the work on it take, by arithmetic on its shapes. It imports no torch.

A worker and a plan both decide by it whether a model is streamed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from quant.config.model import ModelShape
from quant.models.blocks import block_heads

USABLE_SHARE = (
    0.92  # of a GPU's free memory. The rest is for the allocator's gaps and the libraries' own needs.
)
_MOST_STORED_BYTES = 9 / 8  # of one quantized weight
# The least that must be free beside a model to run it: that many tokens' activations, and as much for logits.
_LEAST_TOKENS = 2048
# Float32 copies of one matrix that exist while it is quantized, and of one Hessian while it is factored.
_MATRIX_COPIES, _HESSIAN_COPIES = 12, 6
MOST_BATCH_BYTES = 1 << 32  # for the experts that are quantized at once
# Activations of the widest layer's size that a token has at the peak of a block.
_ACTIVATION_COPIES = 6


def quantizing_bytes(weights: int, hessian_entries: int) -> int:
    """What it takes to quantize a matrix under its Hessian."""
    return 4 * (_MATRIX_COPIES * weights + _HESSIAN_COPIES * hessian_entries)


@dataclass(frozen=True)
class Footprint:
    """Counts of numbers, which the methods turn into bytes. They take the bytes of one number as `itemsize`."""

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
    def of(cls, model: Any, blocks: Sequence[Any]) -> Self:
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
            largest_matrix=max(map(math.prod, matrices), default=0),
            widest=max(map(max, matrices), default=1),
            expert_hessians=max(experts, default=0),
            score_heads=max(each.heads for each in block_heads(config)) if eager else 0,
        )

    @classmethod
    def estimated(cls, parameters: int, shape: ModelShape | None) -> Self:
        """From what config.json tells, for a decoder with gated MLPs. Without a shape, only the weights count."""
        if shape is None:
            return cls(0, parameters, 0, 0, 0, 0, 0)
        hidden, inner, experts = shape.hidden, shape.intermediate, shape.experts
        blocks = min(parameters, shape.blocks * hidden * (4 * hidden + 3 * inner * experts))
        widest = max(hidden, inner)
        hessians = experts * (max(hidden, 2 * inner) ** 2 + widest**2) if experts > 1 else 0
        return cls(parameters - blocks, blocks, blocks // shape.blocks, hidden * widest, widest, hessians, 0)

    def stays(self, held_itemsize: int, itemsize: int, device_bytes: float) -> bool:
        """Whether the weights can stay on a device beside a quantized copy and the work. If not, they are streamed."""
        held = (self.outside + self.blocks) * held_itemsize
        return held + self.copy_bytes(held_itemsize, itemsize) + self.working_bytes(itemsize) <= device_bytes

    def copy_bytes(self, held_itemsize: int, itemsize: int) -> float:
        """What a quantized copy takes, with the widened weights if it computes in a wider type than they have."""
        widened = (self.outside + self.blocks) * itemsize * (itemsize != held_itemsize)
        return widened + self.blocks * _MOST_STORED_BYTES

    def working_bytes(self, itemsize: int) -> int:
        """What quantizing one layer or batch of experts takes beside the weights, or running them if that is more."""
        one = quantizing_bytes(self.largest_matrix, self.widest**2)
        batch = min(MOST_BATCH_BYTES, quantizing_bytes(self.largest_block, self.expert_hessians))
        work = max(one, batch) + 4 * self.expert_hessians if self.expert_hessians else one
        return max(work, self.running_bytes(itemsize))

    def running_bytes(self, itemsize: int) -> int:
        """What the smallest pass takes beside the weights."""
        return self.largest_matrix * itemsize + 2 * _LEAST_TOKENS * self.token_bytes(itemsize, 2048)

    def token_bytes(self, itemsize: int, window: int) -> int:
        """What each token of a batch takes at the peak of a forward pass."""
        return _ACTIVATION_COPIES * self.widest * itemsize + 12 * self.score_heads * window
