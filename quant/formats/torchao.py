"""torchao's tensors as stored weights. torchao chooses the codes and does the products."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.quantization import Float8Tensor, Int4TilePackedTo4dTensor, Int8Tensor, NF4Tensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import SubclassTensorArgs

from quant.errors import DeviceError
from quant.formats.kernels import checks, triton_serves
from quant.packing import pack, unpack
from quant.stored import StoredWeight, narrowed

INT4_ROW_MULTIPLE = 16  # of the CPU kernel; CUDA's is 8
_CUDA_COLUMN_MULTIPLE = 1024
_CUDA_INNER_TILES = 8
# torch shuffles 4-bit codes only within a band of this many rows: a multiple of each kernel's own tile.
_CPU_BAND_ROWS, _CUDA_BAND_ROWS = 64, INT4_ROW_MULTIPLE
INT4_FUSED_TOKENS = 48
"""CUDA's kernel reads the layer again for every 16 tokens. Past this many, it is restored for a dense product."""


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

    def portable_shapes(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The type and shape of each tensor that `portable` gives."""
        return {name: (part.dtype, tuple(part.shape)) for name, part in self.named_buffers()}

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

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """With a scale for each row torchao sums x · code before it scales, which overflows float16."""
        if x.dtype == torch.float16 and not x.is_cpu and self.group_size == self.columns:
            codes, scale, _ = map(self.get_buffer, self.parts)  # the zero points are 0
            matrix = torch.mul(codes, scale, out=torch.empty_like(codes, dtype=x.dtype))
            return nn.functional.linear(x, matrix, bias)
        return super().forward(x, bias)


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
        more_columns = 0 if codes.is_cpu else -columns % _CUDA_COLUMN_MULTIPLE
        codes = nn.functional.pad(codes, (0, more_columns, 0, more_rows))
        numbers = nn.functional.pad(numbers, (0, 0, 0, more_rows, 0, more_columns // group_size))
        qdata = _int4_packed(codes)
        return cls(rows, columns, bits, group_size, qdata=qdata, scale_and_zero=numbers.contiguous())

    def portable(self) -> dict[str, Tensor]:
        return {"codes": pack(self._codes(), self.bits), "scale_and_zero": self._numbers().contiguous()}

    def portable_shapes(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return {
            "codes": (torch.uint8, (self.rows, -(-self.columns // 8) * self.bits)),
            "scale_and_zero": (self.scale_and_zero.dtype, tuple(self._numbers().shape)),
        }

    def wrap(self, dtype: torch.dtype) -> Any:
        self._check_device()
        cls = Int4OpaqueTensor if self.qdata.is_cpu else Int4TilePackedTo4dTensor
        return cls(
            self.qdata, self.scale_and_zero, [1, self.group_size], torch.Size((self.rows, self.columns))
        )

    def restore(self) -> Tensor:
        return self.restore_as(torch.float32)

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        """The matrix, rounded once to this type as in CUDA's kernel. With Triton it takes one launch."""
        self._check_device()
        if not self.qdata.is_cpu and dtype in (torch.float32, torch.bfloat16):
            variant, check = (
                (self.columns, self.group_size, dtype),
                functools.partial(self._check_kernel, dtype),
            )
            if triton_serves("torchao's int4", self.qdata.device, variant, check):
                return self._by_kernel(dtype)
        return narrowed(self.restore_plain(), dtype)

    def restore_plain(self) -> Tensor:
        scale, zero = self._numbers().float().transpose(0, 1).split(1, dim=-1)
        codes = self._codes().reshape(self.rows, -1, self.group_size)
        return ((codes.float() - 8) * scale + zero).flatten(1)

    def _check_kernel(self, dtype: torch.dtype) -> str | None:
        """Compares the kernel with the plain path on the first two bands of rows."""
        rows, tile = 2 * _CUDA_BAND_ROWS, self.scale_and_zero.shape[1] // len(self.qdata)
        parts = {
            "qdata": self.qdata[: rows // tile],
            "scale_and_zero": self.scale_and_zero[:, :rows].contiguous(),
        }
        top = Int4Weight(min(rows, self.rows), self.columns, self.bits, self.group_size, **parts)
        plain = top.restore_plain()
        return checks.difference(top._by_kernel(dtype), plain, 1e-6 * plain.abs().amax(dim=1, keepdim=True))

    def _by_kernel(self, dtype: torch.dtype) -> Tensor:
        from quant.formats.kernels.gpu.shuffled import shuffled_call

        device = self.qdata.device
        places = _int4_places(_CUDA_BAND_ROWS, self._padded_columns(), device)
        out = self.qdata.new_empty((self.rows, self.columns), dtype=dtype)
        shuffled_call(self.qdata, places, self.scale_and_zero, self.group_size, out).run(device)
        return out

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype != torch.bfloat16:
            return self.forward(x.bfloat16(), None if bias is None else bias.bfloat16()).to(x.dtype)
        if x.is_cpu or x.numel() <= INT4_FUSED_TOKENS * self.columns:
            return super().forward(x, bias)
        return nn.functional.linear(x, self.restore_as(x.dtype), None if bias is None else bias.to(x.dtype))

    def _numbers(self) -> Tensor:
        return self.scale_and_zero[: self.columns // self.group_size, : self.rows]

    def _padded_columns(self) -> int:
        return len(self.scale_and_zero) * self.group_size

    def _codes(self) -> Tensor:
        self._check_device()
        return _int4_unpacked(self.qdata, self._padded_columns())[: self.rows, : self.columns]

    def _check_device(self) -> None:
        if (self.qdata.ndim == 4) == self.qdata.is_cpu:
            raise DeviceError(
                "torchao's 4-bit weights run on the kind of device that they were made for; "
                "quantize or load the model on that device instead of moving it"
            )


def _int4_packed(codes: Tensor) -> Tensor:
    """Padded uint8 codes [rows, columns] in the layout of their device's kernel."""
    if codes.is_cpu:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
    return torch.ops.aten._convert_weight_to_int4pack(pairs, _CUDA_INNER_TILES)


def _int4_unpacked(qdata: Tensor, columns: int) -> Tensor:
    """The codes that `_int4_packed` was given."""
    halves = _half_bytes(qdata).view(-1, columns)
    band = _CPU_BAND_ROWS if qdata.is_cpu else _CUDA_BAND_ROWS
    whole = len(halves) - len(halves) % band
    parts = [
        _in_order(part, _int4_places(min(band, len(part)), columns, qdata.device))
        for part in (halves[:whole], halves[whole:])
        if len(part)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@functools.cache
def _int4_places(rows: int, columns: int, device: torch.device) -> Tensor:
    """[rows, columns]: which half-byte of a packed band holds each code.

    The layout differs between processors and is torch's own affair, so it is learnt by having torch pack each
    code's index, one hexadecimal digit at a time.
    """
    index = torch.arange(rows * columns, dtype=torch.int32, device=device).view(rows, columns)
    held = torch.zeros_like(index).flatten()
    for shift in range(0, (index.numel() - 1).bit_length(), 4):
        held |= _half_bytes(_int4_packed((index >> shift & 15).to(torch.uint8))).int() << shift
    places = held.argsort().int().view(rows, columns)
    if device.type != "meta":
        bands = 5 if rows == (_CPU_BAND_ROWS if device.type == "cpu" else _CUDA_BAND_ROWS) else 1
        generator = torch.Generator(device).manual_seed(0)
        codes = torch.randint(
            16, (bands * rows, columns), dtype=torch.uint8, device=device, generator=generator
        )
        if not torch.equal(_in_order(_half_bytes(_int4_packed(codes)), places), codes):
            raise DeviceError(f"torch packs 4-bit weights on {device} in a layout that cannot be read back")
    return places


def _half_bytes(qdata: Tensor) -> Tensor:
    """Flat, with the low half of each byte first."""
    data = qdata.flatten().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=1).flatten()


def _in_order(halves: Tensor, places: Tensor) -> Tensor:
    """The codes [rows, columns] of whole bands."""
    return halves.view(-1, places.numel()).index_select(1, places.flatten()).view(-1, places.shape[1])
