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
_TABLE_COPIES = 4  # in float32, of the head or the embeddings while they are rounded
_WAITING_COPIES = 2  # of its hidden states that a calibration window holds in front of a block
_SCORE_BYTES = 12  # of one attention score, with its softmax and a masked copy
# What a backward pass holds in float32: copies of the matrix that it is at, and of the logits.
_BACKWARD_COPIES, _BACKWARD_LOGIT_COPIES = 6, 8
_MOST_ROUTED = 8  # experts that one token goes through
HEAD_PART = 1 << 26
"""So many of the head's weights are widened at a time on a GPU."""
TUNED_NUMBER_BYTES = 20
"""A change with its gradient, Adam's two moments and a copy that its step makes."""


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
    float32_score_heads: int = 0
    """The same in float32, for which a GPU has no fused kernel that takes grouped queries."""
    hidden: int = 0
    vocabulary: int = 0
    depth: int = 1
    layer_widths: int = 0
    """The inputs and outputs of all the layers that one token goes through."""

    @classmethod
    def of(cls, model: Any, blocks: Sequence[Any], on_gpu: bool = False, fused: bool = True) -> Self:
        """Without `fused`, the device's attention is taken to hold its scores in every type."""
        sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
        shapes = [[weight.shape for weight in block.parameters() if weight.ndim > 1] for block in blocks]
        matrices = [shape[-2:] for found in shapes for shape in found]
        experts = [sum(s[0] * max(s[1:]) ** 2 for s in found if len(s) == 3) for found in shapes]
        config = getattr(model, "config", None)
        eager = getattr(config, "_attn_implementation", None) == "eager"
        heads = block_heads(config) if hasattr(config, "get_text_config") and (eager or on_gpu) else []
        most = max((each.heads for each in heads), default=0)
        held = most if eager or not fused else 0
        head = getattr(getattr(model, "get_output_embeddings", lambda: None)(), "weight", None)
        vocabulary, hidden = head.shape if head is not None and head.ndim == 2 else (0, 0)
        return cls(
            outside=max(0, sum(weight.numel() for weight in model.parameters()) - sum(sizes)),
            blocks=sum(sizes),
            largest_block=max(sizes, default=0),
            largest_matrix=max(map(math.prod, matrices), default=0),
            widest=max(map(max, matrices), default=1),
            expert_hessians=max(experts, default=0),
            score_heads=held,
            float32_score_heads=most if any(each.kv_heads < each.heads for each in heads) else held,
            hidden=hidden,
            vocabulary=vocabulary,
            depth=max(1, len(blocks)),
            layer_widths=sum(
                sum(s[-2:]) * min(math.prod(s[:-2]), _MOST_ROUTED) for found in shapes for s in found
            ),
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
        sizes = parameters - blocks, blocks, blocks // shape.blocks, hidden * widest, widest, hessians
        return cls(*sizes, score_heads=0, hidden=hidden, vocabulary=shape.vocabulary)

    def stays(self, held_itemsize: int, itemsize: int, device_bytes: float) -> bool:
        """Whether the weights can stay on a device beside a quantized copy and the work. If not, they are streamed."""
        held = (self.outside + self.blocks) * held_itemsize
        return held + self.trial_bytes(held_itemsize, itemsize) <= device_bytes

    def writer_bits(self, room: float) -> int | None:
        """The widest codes with which the blocks fit so many bytes, and leave some for keys and values."""
        return next((bits for bits in (8, 6, 5, 4) if self.blocks * (bits + 0.5) / 8 <= 0.7 * room), None)

    def trial_bytes(self, held_itemsize: int, itemsize: int) -> float:
        """The least that a trial takes beside weights that stay. Its codes make way while the head is rounded."""
        return max(
            self.copy_bytes(held_itemsize, itemsize) + self.working_bytes(itemsize),
            self.widened_bytes(held_itemsize, itemsize) + self.table_bytes(self.vocabulary * self.hidden),
        )

    def copy_bytes(self, held_itemsize: int, itemsize: int) -> float:
        """What a quantized copy takes, with the widened weights if it computes in a wider type than they have."""
        return self.widened_bytes(held_itemsize, itemsize) + self.blocks * _MOST_STORED_BYTES

    def widened_bytes(self, held_itemsize: int, itemsize: int) -> int:
        """What a copy of all the weights takes, if it computes in a wider type than they have."""
        return (self.outside + self.blocks) * itemsize * (itemsize != held_itemsize)

    def table_bytes(self, weights: int) -> int:
        """What quantizing a head or embeddings of so many weights takes."""
        return 4 * (_TABLE_COPIES * weights + _HESSIAN_COPIES * self.hidden**2) if weights else 0

    def waiting_bytes(self, itemsize: int, tokens: int) -> int:
        """The hidden states of calibration's windows, all of which go through one block before the next."""
        return _WAITING_COPIES * tokens * self.hidden * itemsize

    def saved_bytes(self, itemsize: int, tokens: int) -> float:
        """What one window's pass keeps of all the blocks for a backward pass. Norms keep theirs in float32."""
        return tokens * (
            1.5 * self.layer_widths * itemsize + self.depth * self._score_bytes(itemsize, tokens)
        )

    def backward_bytes(self, itemsize: int, tokens: int) -> float:
        """What a backward pass to the scales takes if it runs each block again, and so keeps only their inputs."""
        matrix = max(self.largest_matrix, min(HEAD_PART, self.vocabulary * self.hidden))
        kept = self.saved_bytes(itemsize, tokens) / self.depth + tokens * self.depth * self.hidden * itemsize
        return kept + 4 * (_BACKWARD_COPIES * matrix + _BACKWARD_LOGIT_COPIES * tokens * self.vocabulary)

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
        return _ACTIVATION_COPIES * self.widest * itemsize + self._score_bytes(itemsize, window)

    def _score_bytes(self, itemsize: int, window: int) -> int:
        return _SCORE_BYTES * window * (self.float32_score_heads if itemsize == 4 else self.score_heads)
