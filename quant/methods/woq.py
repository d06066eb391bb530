"""`woq`: weight-only quantization onto evenly spaced levels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant.algorithms.fitting.ranges import narrowed_range
from quant.formats.base import Format, Parameters
from quant.formats.uniform import UniformFormat
from quant.methods.codebook import CodebookMethod
from quant.models.layers import Layer


class Woq(CodebookMethod):
    """The levels cover each row or group. With `weighted`, the range is narrowed where that pays."""

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        scale_dtype = self.scale_dtype if self.serves_scales else None
        return [UniformFormat(bits, self.group_size, not self.config.symmetric, scale_dtype=scale_dtype)]

    def weighted_fit(self, format: Format, groups: Tensor, importance: Tensor) -> Parameters:
        return narrowed_range(format, groups, importance)

    def round(self, format: Format, groups: Tensor, parameters: Parameters) -> Tensor:
        if format.has_offset or self.fits_weighted or self.serves_scales:
            return format.nearest(groups, parameters)
        # The largest weight lies exactly between two levels, so the order of these operations is fixed.
        largest, half = groups.abs().amax(dim=-1, keepdim=True), 2 ** (format.bits - 1)
        codes = (groups / largest.masked_fill_(largest == 0, 1)).mul_(half - 0.5).round_()
        return codes.clamp_(-half, half - 1).add_(half).to(torch.uint8)
