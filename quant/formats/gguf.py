"""Implements llama.cpp's block types. Those whose codes stand for vectors are in `iq`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quant.formats.base import Parameters, codebook_on
from quant.formats.blocks import GgufFormat
from quant.formats.iq import GRID_FORMATS
from quant.formats.levels import Levels
from quant.stored import narrowed

__all__ = ["GGUF_FORMATS", "GgufFormat"]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Field(NamedTuple):
    """A stretch of a block's bytes, which holds `bits` bits of each value of `name`, from bit `first` up.

    Values fill the lowest bits of `run` bytes in turn, then the next bits of the same bytes, and so on.
    """

    name: str
    bits: int = 16
    run: int = 1
    first: int = 0


@dataclass(frozen=True, kw_only=True)
class ScalarFormat(GgufFormat):
    """A type whose block is one group, with a float16 `scale` and perhaps an `offset`."""

    fields: tuple[_Field, ...]
    """The block's bytes, in order."""

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        count = codes.numel() // self.block
        values = self._to_fields(
            {name: part.reshape(count, -1) for name, part in {**parameters, "codes": codes}.items()}
        )
        parts = [_packed(values[field.name], field) for field in self.fields]
        return {"blocks": torch.cat(parts, dim=1).view(len(codes), -1)}

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        rows = len(tensors["blocks"])
        blocks = tensors["blocks"].reshape(rows * columns // self.block, -1)
        sizes = [self._count(field.name) * field.bits // 8 for field in self.fields]
        values: dict[str, Tensor] = {}
        for field, part in zip(self.fields, blocks.split(sizes, dim=1), strict=True):
            found = _unpacked(part, field)
            values[field.name] = values[field.name] | found if field.name in values else found
        parameters = {name: part.reshape(rows, -1) for name, part in self._from_fields(values).items()}
        return parameters.pop("codes"), parameters

    def _count(self, name: str) -> int:
        """Returns how many values of this name a block has."""
        return self.block if name == "codes" else 1

    def _to_fields(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        # 8-bit codes are signed bytes. −128 is left unused, since llama.cpp's kernels negate them.
        return values | {"codes": values["codes"] - 127} if self.bits == 8 else values

    def _from_fields(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return values | {"codes": values["codes"] + 127} if self.bits == 8 else values


@dataclass(frozen=True, kw_only=True)
class SuperBlockFormat(ScalarFormat):
    """A type with blocks of 256 weights, whose groups' scales are small integers times the block's float16 `d`.

    Those integers are signed, unless the type `has_offset`. Then they are unsigned, and a group's offset is
    −`dmin` times a second such integer.
    """

    block: int = 256
    scale_bits: int

    def constrained(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        return (scale.clamp(min=0), offset.clamp(max=0)) if self.has_offset else (scale, offset)

    def parameters(self, scale: Tensor, offset: Tensor) -> Parameters:
        end = max(self._integers, key=abs)
        found: Parameters = {}
        for whole, parts, wanted in [("d", "scales", scale), ("dmin", "mins", -offset)][
            : 1 + self.has_offset
        ]:
            blocks = wanted.unflatten(1, (-1, self._groups))
            largest = blocks.gather(-1, blocks.abs().argmax(dim=-1, keepdim=True))
            unit = narrowed(largest / end, torch.float16).float()
            found |= {whole: unit[..., 0], parts: (blocks / unit).nan_to_num_(0).flatten(1)}
        return self.rounded(found)

    def rounded(self, parameters: Parameters) -> Parameters:
        integers = {
            name: part.round().clamp(*self._integers) for name, part in parameters.items() if name[0] != "d"
        }
        return (
            super().rounded({name: part for name, part in parameters.items() if name not in integers})
            | integers
        )

    def levels(self, parameters: Parameters) -> Levels:
        def product(whole: str, parts: str) -> Tensor:
            return (
                parameters[whole][..., None] * parameters[parts].unflatten(1, (-1, self._groups))
            ).flatten(1)

        scale = product("d", "scales")
        offset = -product("dmin", "mins") if self.has_offset else torch.zeros_like(scale)
        return Levels(codebook_on(self, scale.device), scale, offset)

    @property
    def _groups(self) -> int:
        return self.block // (self.group_size or self.block)

    @property
    def _integers(self) -> tuple[int, int]:
        half = 2 ** (self.scale_bits - 1)
        return (0, 2 * half - 1) if self.has_offset else (-half, half - 1)

    def _count(self, name: str) -> int:
        if name != "scales":
            return super()._count(name)
        return 12 if self.has_offset and self.scale_bits == 6 else self._groups * (1 + self.has_offset)

    def _to_fields(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.has_offset:  # the scales are signed bytes, or six bits that count from −32
            return values | {"scales": (values["scales"].int() + 32 * (self.scale_bits == 6)).to(torch.uint8)}
        both = torch.stack([values["scales"], values["mins"]], dim=1).to(torch.uint8)
        if self.scale_bits == 4:
            return values | {"scales": both.flatten(1)}
        # Sixteen 6-bit numbers fit in 12 bytes, because the last four scales and mins are cut up to fill the gaps.
        first, last = both[..., :4], both[..., 4:]
        nibbles = (last[:, 0] & 15) | (last[:, 1] << 4)
        return values | {"scales": torch.cat([(first | (last >> 4 << 6)).flatten(1), nibbles], dim=1)}

    def _from_fields(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        held = values["scales"]
        if not self.has_offset:
            return values | {
                "scales": held.float() - 32 if self.scale_bits == 6 else held.to(torch.int8).float()
            }
        both = held[:, : 32 if self.scale_bits == 4 else 8].unflatten(1, (2, -1))
        if self.scale_bits == 6:
            nibbles = torch.stack([held[:, 8:] & 15, held[:, 8:] >> 4], dim=1)
            both = torch.cat([both & 63, (both >> 6 << 4) | nibbles], dim=-1)
        return values | {"scales": both[:, 0].float(), "mins": both[:, 1].float()}


def _packed(values: Tensor, field: _Field) -> Tensor:
    """Packs [blocks, values] into the field's bytes."""
    if field.bits == 16:
        return values.half().contiguous().view(torch.uint8)
    lanes = ((values >> field.first) & (2**field.bits - 1)).unflatten(1, (-1, 8 // field.bits, field.run))
    return (lanes << _shifts(field, values.device)).sum(dim=2, dtype=torch.uint8).flatten(1)


def _unpacked(part: Tensor, field: _Field) -> Tensor:
    if field.bits == 16:
        return part.clone(memory_format=torch.contiguous_format).view(torch.float16).float()
    lanes = part.unflatten(1, (-1, 1, field.run)) >> _shifts(field, part.device)
    values = lanes.bitwise_and_(2**field.bits - 1).flatten(1)
    return values << field.first if field.first else values


def _shifts(field: _Field, device: torch.device) -> Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8, device=device)[:, None]


def _simple(name: str, bits: int, entries: Sequence[float], *codes: _Field) -> GgufFormat:
    has_offset = entries[0] == 0
    numbers = [_Field("scale"), _Field("offset")][: 1 + has_offset]
    return ScalarFormat(bits, 32, has_offset, name=name, entries=entries, fields=(*numbers, *codes))


def _super(
    name: str, bits: int, group: int, entries: Sequence[float], scale_bits: int, *fields: _Field
) -> GgufFormat:
    return SuperBlockFormat(
        bits, group, entries[0] == 0, name=name, entries=entries, scale_bits=scale_bits, fields=fields
    )


def _codes(bits: int, run: int, first: int = 0) -> _Field:
    return _Field("codes", bits, run, first)


def _scales(bits: int, run: int = 1, first: int = 0) -> _Field:
    return _Field("scales", bits, run, first)


_D, _DMIN = _Field("d"), _Field("dmin")
GGUF_FORMATS: dict[str, GgufFormat] = {
    format.name: format
    for format in (
        _simple("Q4_0", 4, range(-8, 8), _codes(4, 16)),
        _simple("Q4_1", 4, range(16), _codes(4, 16)),
        _simple("Q5_0", 5, range(-16, 16), _codes(1, 1, first=4), _codes(4, 16)),
        _simple("Q5_1", 5, range(32), _codes(1, 1, first=4), _codes(4, 16)),
        _simple("Q8_0", 8, range(-127, 128), _codes(8, 1)),
        _simple("IQ4_NL", 4, _IQ4_LEVELS, _codes(4, 16)),
        _super("Q2_K", 2, 16, range(4), 4, _scales(4, 16), _codes(2, 32), _D, _DMIN),
        _super("Q3_K", 3, 16, range(-4, 4), 6,
               _codes(1, 32, first=2), _codes(2, 32), _scales(4, 8), _scales(2, 4, first=4), _D),
        _super("Q4_K", 4, 32, range(16), 6, _D, _DMIN, _scales(8), _codes(4, 32)),
        _super("Q5_K", 5, 32, range(32), 6, _D, _DMIN, _scales(8), _codes(1, 32, first=4), _codes(4, 32)),
        _super("Q6_K", 6, 16, range(-32, 32), 8, _codes(4, 64), _codes(2, 32, first=4), _scales(8), _D),
        _super("IQ4_XS", 4, 32, _IQ4_LEVELS, 6, _D, _scales(2, first=4), _scales(4), _codes(4, 16)),
        *GRID_FORMATS,
    )
}  # fmt: skip
