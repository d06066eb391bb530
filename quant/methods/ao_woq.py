"""`ao_woq`: torchao's own weight-only quantization, at 4 or 8 bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig, PerGroup, PerRow, quantize_
from torchao.quantization.quantize_.workflows import Int4ChooseQParamsAlgorithm, Int4PackingFormat

from quant.errors import UnsupportedError
from quant.formats.torchao import INT4_ROW_MULTIPLE, Int4Weight, Int8Weight
from quant.methods.contract import Job, Method
from quant.models.layers import Layer
from quant.stored import StoredWeight

_INT4_GROUP_SIZES = (128, 64, 32)  # in order of preference
_CUDA_ONLY_GROUP_SIZE = 256


def ao_tensor(matrix: Tensor, config: Any) -> Tensor:
    """What torchao makes of a matrix.

    It is shown one plain `nn.Linear` at a time. Shown a model, it would pass over `Conv1D` layers and fused
    experts, and take the tied head.
    """
    holder = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    holder.weight = nn.Parameter(matrix.contiguous(), requires_grad=False)
    config.set_inductor_config = False  # else it turns on TF32 for the whole process, and so for later trials
    quantize_(holder, config)
    if type(holder.weight) is nn.Parameter:
        raise UnsupportedError(f"torchao leaves a {matrix.shape[0]} × {matrix.shape[1]} layer unquantized")
    return holder.weight


class AoWoq(Method):
    """8 bits per row, or 4 bits in the largest group of torchao's that divides all the model's widths."""

    algorithm = Int4ChooseQParamsAlgorithm.TINYGEMM

    def prepare(self, layers: Sequence[Layer]) -> None:
        if self.config.bits == 4:
            self.compute_dtype = torch.bfloat16
            self.group_size = self._int4_group_size(layers)
        if self.group_size and (left := [layer.name for layer in layers if layer.columns % self.group_size]):
            raise UnsupportedError(
                f"torchao needs widths that groups of {self.group_size} divide, and would leave these layers "
                f"unquantized: {', '.join(left)}"
            )

    def _int4_group_size(self, layers: Sequence[Layer]) -> int:
        on_cuda = self.device.type != "cpu"
        if on_cuda and torch.cuda.get_device_capability(self.device) < (8, 0):
            raise UnsupportedError("torchao's 4-bit kernel needs a GPU of compute capability 8.0 or later")
        if self.group_size is None:
            fitting = (size for size in _INT4_GROUP_SIZES if all(one.columns % size == 0 for one in layers))
            return next(fitting, _INT4_GROUP_SIZES[-1])
        sizes = sorted((*_INT4_GROUP_SIZES, _CUDA_ONLY_GROUP_SIZE) if on_cuda else _INT4_GROUP_SIZES)
        if self.group_size not in sizes:
            raise UnsupportedError(
                f"torchao's 4-bit kernel on {self.device.type} takes groups of {', '.join(map(str, sizes))}, "
                f"not {self.group_size}"
            )
        return self.group_size

    def quantize(self, job: Job) -> StoredWeight:
        matrix = job.weight.to(self.compute_dtype)
        size = self.group_size or job.layer.columns
        if job.bits == 8:
            config = Int8WeightOnlyConfig(granularity=PerGroup(size) if self.group_size else PerRow())
            return Int8Weight.holding(ao_tensor(matrix, config), matrix.shape, 8, size)
        settings = {"group_size": size, "int4_choose_qparams_algorithm": self.algorithm}
        if self.device.type != "cpu":  # the one format that needs no library besides torch
            config = Int4WeightOnlyConfig(int4_packing_format=Int4PackingFormat.TILE_PACKED_TO_4D, **settings)
        else:
            config = PrototypeInt4WeightOnlyConfig(**settings)
        padded = nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % INT4_ROW_MULTIPLE))
        return Int4Weight.holding(ao_tensor(padded, config), matrix.shape, 4, size)
