"""`nf4`: torchao's 4-bit NormalFloat with quantized scales (Dettmers et al., "QLoRA", 2023)."""

import math
from collections.abc import Sequence

import torch
from torchao.quantization import NF4Tensor

from quant.errors import UnsupportedError
from quant.formats.torchao import Nf4Weight
from quant.methods.contract import Job, Method
from quant.models.layers import Layer
from quant.stored import StoredWeight

_BLOCK = 64
_SCALE_BLOCK = 256


class Nf4(Method):
    """Blocks of 64 weights. Their scales come in blocks of 256, or the largest that the layer allows."""

    def prepare(self, layers: Sequence[Layer]) -> None:
        self.group_size = _BLOCK
        if left := [layer.name for layer in layers if layer.rows * layer.columns % _BLOCK]:
            raise UnsupportedError(
                f"torchao's nf4 needs a multiple of {_BLOCK} weights, unlike: {', '.join(left)}"
            )

    def quantize(self, job: Job) -> StoredWeight:
        # torchao keeps the scales' reciprocals in the matrix's type, and they overflow float16.
        dtype = torch.float32 if self.compute_dtype == torch.float16 else self.compute_dtype
        matrix = job.weight.to(dtype).contiguous()
        tensor = NF4Tensor.from_tensor(matrix, _BLOCK, math.gcd(matrix.numel() // _BLOCK, _SCALE_BLOCK))
        return Nf4Weight.holding(tensor, matrix.shape, 4, _BLOCK)
