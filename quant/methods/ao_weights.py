"""torchao's tensors as stored weights. torchao chooses the codes and does the products."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.quantization import Float8Tensor, Int4TilePackedTo4dTensor, Int8Tensor, NF4Tensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import SubclassTensorArgs

from quant.errors import DeviceError
from quant.packing import pack, unpack
from quant.stored import StoredWeight

INT4_ROW_MULTIPLE = 16  # of the CPU kernel; CUDA's is 8
_CUDA_COLUMN_MULTIPLE = 1024
_CUDA_INNER_TILES = 8


class AoWeight(StoredWeight):
    """Holds the plain tensors inside one of torchao's, which can then be moved, copied and saved."""

    parts: tuple[str, ...]
    """Their names, in torchao's tensor and here."""

    def __init__(self, rows: int, columns: int, bits: int, group_size: int, **parts: Tensor) -> None:
        super().__init__(rows, columns, bits)
        self.group_size = group_size
        for name in self.parts:
            self.register_buffer(name, parts[name].detach())
        self._wrapped: dict[torch.dtype, Tensor] = {}

    @classmethod
    def holding(cls, tensor: Tensor, shape: torch.Size, bits: int, group_size: int) -> Self:
        """Takes over a tensor that torchao made from a matrix of this shape."""
        parts = {name: getattr(tensor, name) for name in cls.parts}
        return cls(shape[0], shape[1], bits, group_size, **parts)

    @classmethod
    def from_portable(cls, rows: int, columns: int, bits: int, group_size: int, **parts: Tensor) -> Self:
        """The weight whose `portable` gave these tensors, on their device."""
        return cls(rows, columns, bits, group_size, **parts)

    def portable(self) -> dict[str, Tensor]:
        """Its tensors, laid out the same on all hardware."""
        return dict(self.named_buffers())

    @abstractmethod
    def wrap(self, dtype: torch.dtype) -> Any:
        """torchao's tensor around the parts, for inputs of this type."""

    def restore(self) -> Tensor:
        return self.wrap(torch.float32).dequantize()

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype not in self._wrapped:
            self._wrapped[x.dtype] = self.wrap(x.dtype)
        return nn.functional.linear(x, self._wrapped[x.dtype], bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `model.to(device)`. A cast would round the scales, so it is ignored."""
        self._wrapped = {}
        return super()._apply(lambda part: part.to(fn(part.new_empty(0)).device), recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapped": {}}


class Int8Weight(AoWeight):
    """8-bit integers with a scale for each row or group."""

    kernel = "torchao-int8"
    parts = ("qdata", "scale", "zero_point")

    def wrap(self, dtype: torch.dtype) -> Any:
        return Int8Tensor(self.qdata, self.scale, [1, self.group_size], dtype, zero_point=self.zero_point)


class Fp8Weight(AoWeight):
    """float8 e4m3 numbers with a scale for each row."""

    kernel = "torchao-fp8"
    parts = ("qdata", "scale")

    def wrap(self, dtype: torch.dtype) -> Any:
        return Float8Tensor(self.qdata, self.scale, [1, self.group_size], dtype=dtype)


class Nf4Weight(AoWeight):
    """Codes of 16 normal quantiles, with a scale for each block that is itself quantized."""

    kernel = "torchao-nf4"
    parts = ("quantized_scalers", "quantization_factor", "scaler_mean", "quantized_data", "nf4")

    def wrap(self, dtype: torch.dtype) -> Any:
        scalers, factors, mean, codes, table = map(self.get_buffer, self.parts)
        shape = torch.Size((self.rows, self.columns))
        meta = SubclassTensorArgs(shape, (self.columns, 1), 0, table.dtype, codes.device, False)
        sizes = (self.group_size, len(scalers), len(scalers) // len(factors))
        return NF4Tensor(meta, *sizes, scalers, factors, mean, codes, table)

    def restore(self) -> Tensor:
        return self.wrap(torch.float32).get_original_weight()


class Int4Weight(AoWeight):
    """(code − 8) · scale + zero for each group, in the layout of this processor's or GPU's own kernel."""

    kernel = "torchao-int4"
    parts = ("qdata", "scale_and_zero")
    qdata: Tensor
    scale_and_zero: Tensor
    """[groups, rows, 2] in bfloat16, with the padding of `qdata`."""

    @classmethod
    def from_portable(cls, rows: int, columns: int, bits: int, group_size: int, **parts: Tensor) -> Self:
        codes, numbers = unpack(parts["codes"], bits, columns), parts["scale_and_zero"]
        more_rows = -rows % INT4_ROW_MULTIPLE
        more_columns = -columns % _CUDA_COLUMN_MULTIPLE if codes.is_cuda else 0
        codes = nn.functional.pad(codes, (0, more_columns, 0, more_rows))
        numbers = nn.functional.pad(numbers, (0, 0, 0, more_rows, 0, more_columns // group_size))
        if codes.is_cuda:
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
            qdata = torch.ops.aten._convert_weight_to_int4pack(pairs, _CUDA_INNER_TILES)
        else:
            qdata = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
        return cls(rows, columns, bits, group_size, qdata=qdata, scale_and_zero=numbers.contiguous())

    def portable(self) -> dict[str, Tensor]:
        return {"codes": pack(self._codes(), self.bits), "scale_and_zero": self._numbers().contiguous()}

    def wrap(self, dtype: torch.dtype) -> Any:
        return self._around(self.scale_and_zero)

    def restore(self) -> Tensor:
        scale, zero = self._numbers().float().transpose(0, 1).split(1, dim=-1)
        codes = self._codes().reshape(self.rows, -1, self.group_size)
        return ((codes.float() - 8) * scale + zero).flatten(1)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype == torch.bfloat16:
            return super().forward(x, bias)
        return super().forward(x.bfloat16(), None if bias is None else bias.bfloat16()).to(x.dtype)

    def _numbers(self) -> Tensor:
        return self.scale_and_zero[: self.columns // self.group_size, : self.rows]

    def _codes(self) -> Tensor:
        """The layout is the kernel's own affair, so the kernel reads them: at scale 1, times the identity."""
        unit = self.scale_and_zero.new_tensor([1, 0]).expand_as(self.scale_and_zero).contiguous()
        identity = torch.eye(self.columns, dtype=unit.dtype, device=unit.device)
        return (nn.functional.linear(identity, self._around(unit)).T + 8).to(torch.uint8)

    def _around(self, numbers: Tensor) -> Any:
        tiled = self.qdata.ndim == 4
        if tiled != self.qdata.is_cuda:
            raise DeviceError(
                "torchao's 4-bit weights run on the kind of device that they were made for; "
                "quantize or load the model on that device instead of moving it"
            )
        cls = Int4TilePackedTo4dTensor if tiled else Int4OpaqueTensor
        return cls(self.qdata, numbers, [1, self.group_size], torch.Size((self.rows, self.columns)))
