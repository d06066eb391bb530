"""Products with a packed weight."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from quant.packed import PackedWeight


def linear(weight: "PackedWeight", x: Tensor, bias: Tensor | None) -> Tensor:
    """x · Wᵀ + bias, in x's type. Sets `weight.kernel` to what ran."""
    limit = torch.finfo(x.dtype).max  # the outermost level of a row near float16's largest lies past it
    restored = weight.restore()
    return torch.nn.functional.linear(x, restored.clamp_(-limit, limit).to(x.dtype), bias)
