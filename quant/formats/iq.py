"""Implements llama.cpp's types of 1 to 3 bits, whose codes stand for vectors. The grids are the `gguf` package's."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from quant.formats.base import Parameters, codebook_on, looked_up
from quant.formats.blocks import GgufFormat
from quant.formats.levels import Levels
from quant.formats.vectors import SIGN_RUN, VectorFormat
from quant.stored import narrowed

_SHIFT = 0.125


class _Bits(NamedTuple):
    """The next `bits` bits of the next value of `name`, from its bit `first` up."""

    name: str
    bits: int
    first: int = 0


@dataclass(frozen=True, kw_only=True)
class GridFormat(VectorFormat, GgufFormat):
    """A group's scale is an odd number of `unit`s times its block's float16 `d`."""

    block: int = 256
    unit: float
    scale_bits: int
    layout: tuple[_Bits, ...] = field(compare=False, repr=False)
    """The block as one little-endian stream of bits."""

    def grid(self) -> Tensor:
        points = torch.bucketize(_points(self.name), torch.tensor(_levels(self.name), device="cpu"))
        if self.signs != "none":
            return points[None]
        shifted = torch.stack([points, points + 3])
        return shifted if self._count("shifts") == self._count("scales") else shifted.flatten(0, 1)[None]

    def parameters(self, scale: Tensor, offset: Tensor) -> Parameters:
        blocks = scale.unflatten(1, (-1, self._count("scales"))) / self.unit
        d = narrowed(blocks.amax(dim=-1) / (2 ** (self.scale_bits + 1) - 1), torch.float16).float()
        return self.rounded({"d": d, "scales": ((blocks / d[..., None] - 1) / 2).nan_to_num_(0).flatten(1)})

    def rounded(self, parameters: Parameters) -> Parameters:
        return {
            "d": narrowed(parameters["d"], torch.float16).float(),
            "scales": parameters["scales"].round().clamp(0, 2**self.scale_bits - 1),
        }

    def levels(self, parameters: Parameters) -> Levels:
        odd = (2 * parameters["scales"] + 1).unflatten(1, (-1, self._count("scales")))
        scale = (parameters["d"][..., None] * self.unit * odd).flatten(1)
        return Levels(codebook_on(self, scale.device), scale, torch.zeros_like(scale))

    def scale_choices(self, parameters: Parameters) -> Tensor:
        d = parameters["d"].repeat_interleave(self._count("scales"), dim=1)
        return d[..., None] * self.unit * torch.arange(1, 2 ** (self.scale_bits + 1), 2, device=d.device)

    def with_choices(self, parameters: Parameters, choices: Tensor) -> Parameters:
        return parameters | {"scales": choices.float()}

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        step = max(1, (1 << (20 if codes.is_cpu else 26)) // codes.shape[1])
        parts = zip(
            *(each.split(step) for each in (codes, parameters["d"], parameters["scales"])), strict=True
        )
        return {"blocks": torch.cat([self._encoded(*part) for part in parts])}

    def _encoded(self, codes: Tensor, d: Tensor, scales: Tensor) -> Tensor:
        tables = _tables(self, codes.device)
        levels = len(self.entries) // 2
        vectors = codes.reshape(d.numel(), self._count("points"), -1).int()
        keys = (vectors % levels * levels ** torch.arange(vectors.shape[-1], device=d.device)).sum(dim=-1)
        upper = (vectors >= levels).view(d.numel(), -1, SIGN_RUN).int()
        found = {
            "d": d.half().contiguous().view(torch.int16).view(-1, 1),
            "scales": scales.reshape(d.numel(), -1),
            "points": looked_up(tables.places, keys),
            "signs": (upper << torch.arange(SIGN_RUN, device=d.device)).sum(dim=-1),
            "shifts": upper[:, :: upper.shape[1] // (self._count("shifts") or 1), 0],
        }
        values = torch.cat([found[name].int() for name in self._names], dim=1)
        pieces = (values.index_select(1, tables.value) >> tables.first & tables.mask) << tables.bit
        # A piece reaches at most into the next byte, and no two overlap.
        blocks = pieces.new_zeros(len(pieces), sum(piece.bits for piece in self.layout) // 8 + 1)
        blocks.index_add_(1, tables.byte, pieces & 255).index_add_(1, tables.byte + 1, pieces >> 8)
        return blocks[:, :-1].to(torch.uint8).reshape(len(codes), -1)

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        rows = len(tensors["blocks"])
        # With the blocks along the last axis, each step moves whole runs of memory.
        blocks = tensors["blocks"].reshape(rows * columns // self.block, -1).T.contiguous().int()
        tables, counts = _tables(self, blocks.device), [self._count(name) for name in self._names]
        words = blocks | blocks.roll(-1, dims=0) << 8
        pieces = words.index_select(0, tables.byte) >> tables.bit[:, None] & tables.mask[:, None]
        values = blocks.new_zeros(sum(counts), blocks.shape[1])
        values.index_add_(0, tables.value, pieces << tables.first[:, None])
        found = {name: part.T for name, part in zip(self._names, values.split(counts), strict=True)}
        codes = looked_up(tables.points, found["points"]).view(torch.uint8).view(rows, -1)
        if self.signs == "none":
            upper = (
                found["shifts"].to(torch.uint8).repeat_interleave(self.block // self._count("shifts"), dim=1)
            )
        else:
            upper = looked_up(tables.signs, found["signs"]).view(torch.uint8)
        return codes.add_(upper.reshape(rows, -1), alpha=len(self.entries) // 2), {
            "d": found["d"].short().reshape(rows, -1).view(torch.float16).float(),
            "scales": found["scales"].reshape(rows, -1).float(),
        }

    @property
    def _names(self) -> tuple[str, ...]:
        return ("d", "scales", "points", "shifts" if self.signs == "none" else "signs")

    def _count(self, name: str) -> int:
        return _counts(self)[name]


class _Tables(NamedTuple):
    value: Tensor
    """For each piece of the layout, which of the block's values it is of. The next four are for each piece too."""
    first: Tensor
    mask: Tensor
    byte: Tensor
    bit: Tensor
    points: Tensor
    """Each grid point's codes, as the bytes of one integer."""
    places: Tensor
    """Each point's place in the grid, by its codes read as the digits of a number."""
    signs: Tensor
    """For each stored pattern of signs, eight bytes that are 1 for a negative weight."""


@functools.cache
def _counts(format: GridFormat) -> Counter[str]:
    """How many values of each name a block has."""
    return Counter(piece.name for piece in format.layout if not piece.first)


@functools.cache
def _tables(format: GridFormat, device: torch.device) -> _Tables:
    starts, total = {}, 0
    for name in format._names:
        starts[name], total = total, total + format._count(name)
    pieces, place = [], 0
    seen: dict[tuple[str, int], int] = {}
    for name, bits, first in format.layout:
        seen[name, first] = seen.get((name, first), -1) + 1
        pieces.append((starts[name] + seen[name, first], first, 2**bits - 1, *divmod(place, 8)))
        place += bits
    with torch.inference_mode(False), torch.device("cpu"):
        levels, points = len(format.entries) // 2, format.grid().flatten(0, 1)[: len(_points(format.name))]
        places = torch.zeros(levels ** points.shape[1], dtype=torch.int32)
        places[points @ levels ** torch.arange(points.shape[1])] = torch.arange(
            len(points), dtype=torch.int32
        )
        signs = torch.arange(256)[:, None] >> torch.arange(SIGN_RUN) & 1
        if format.signs == "even":
            signs[:, -1] = signs[:, :-1].sum(dim=1) % 2
        found = (
            *torch.tensor(pieces, dtype=torch.int32).T.contiguous(),
            points.to(torch.uint8).view(torch.int64 if points.shape[1] == 8 else torch.int32)[:, 0],
            places,
            signs.to(torch.uint8).view(torch.int64)[:, 0],
        )
        return _Tables(*(table.to(device) for table in found))


def _levels(name: str) -> Sequence[float]:
    return getattr(gguf.quants, name).grid_map


def _points(name: str) -> Tensor:
    decoder = getattr(gguf.quants, name)
    decoder.init_grid()
    return torch.tensor(decoder.grid[0, 0], device="cpu")


def _type(name: str, group: int, unit: float, *layout: _Bits) -> GridFormat:
    bits, levels = {piece.name: piece.bits for piece in layout}, _levels(name)
    if "signs" in bits:
        entries = (*levels, *(-level for level in levels))
    else:
        entries = tuple(level + shift for shift in (_SHIFT, -_SHIFT) for level in levels)
    return GridFormat(
        int(name[2]),
        group,
        name=name,
        entries=entries,
        signs="none" if "shifts" in bits else "free" if bits["signs"] == SIGN_RUN else "even",
        unit=unit,
        scale_bits=bits["scales"],
        layout=layout,
    )


_D, _POINT, _SCALE, _SHIFT_BIT = _Bits("d", 16), _Bits("points", 8), _Bits("scales", 4), _Bits("shifts", 1)
_SIGNS, _EVEN_SIGNS = _Bits("signs", 8), _Bits("signs", 7)
_HIGH, _SHORT_SCALE = _Bits("points", 3, first=8), _Bits("scales", 3)
GRID_FORMATS = (
    _type("IQ3_S", 32, 1, _D, *[_POINT] * 64, *[_Bits("points", 1, first=8)] * 64, *[_SIGNS] * 32, *[_SCALE] * 8),
    _type("IQ3_XXS", 32, 1 / 4, _D, *[_POINT] * 64, *[*[_EVEN_SIGNS] * 4, _SCALE] * 8),
    _type("IQ2_S", 16, 1 / 8, _D, *[_POINT] * 32, *[_SIGNS] * 32, *[_Bits("points", 2, first=8)] * 32,
          *[_SCALE] * 16),
    _type("IQ2_XS", 16, 1 / 8, _D, *[_Bits("points", 9), _EVEN_SIGNS] * 32, *[_SCALE] * 16),
    _type("IQ2_XXS", 32, 1 / 8, _D, *[*[_POINT] * 4, *[_EVEN_SIGNS] * 4, _SCALE] * 8),
    _type("IQ1_M", 16, 1, *[_POINT] * 32, *[_HIGH, _SHIFT_BIT] * 32,
          *(piece for first in range(0, 16, 4) for piece in (*[_SHORT_SCALE] * 4, _Bits("d", 4, first)))),
    _type("IQ1_S", 32, 1, _D, *[_POINT] * 32, *[*[_HIGH] * 4, _SHORT_SCALE, _SHIFT_BIT] * 8),
)  # fmt: skip
