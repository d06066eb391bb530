"""What a format is: a codebook, a scale and an offset for each group of weights, and the bytes that hold them."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quant.formats.levels import Levels, grouped
from quant.packing import decode_scale, encode_scale, pack, unpack
from quant.stored import StoredWeight, narrowed

Parameters = dict[str, Tensor]
"""What a format keeps beside the codes, by name, in float32 and with the rows along the first axis."""


@dataclass(frozen=True)
class Format:
    """One way to store a matrix at one width. A new format needs only `codebook`.

    By default a group has a float16 scale of either sign, with a float16 offset if `has_offset`, and the codes are
    packed by `quant.packing.pack`. The algorithms use nothing but the methods here.
    """

    bits: int
    group_size: int | None = None
    """None is a whole row."""
    has_offset: bool = False

    fixed: ClassVar[tuple[str, ...]] = ()
    """The parameters that are no scales, which tuning leaves alone."""
    coarse: ClassVar[tuple[str, ...]] = ()
    """Scales that are small integers. Tuning could hardly move them, and they are most of all the parameters."""

    def codebook(self) -> Sequence[float]:
        """What each code stands for, before the scale and the offset. It may be in any order."""
        raise NotImplementedError

    def constrained(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest scales and offsets of a kind that a group can have. Fitting judges its tries by these."""
        return scale, offset

    def parameters(self, scale: Tensor, offset: Tensor) -> Parameters:
        """What is stored for these wanted scales and offsets [rows, groups]."""
        return self.rounded({"scale": scale, "offset": offset} if self.has_offset else {"scale": scale})

    def rounded(self, parameters: Parameters) -> Parameters:
        """The nearest values that the bytes can hold."""
        return {name: narrowed(value, torch.float16).float() for name, value in parameters.items()}

    def levels(self, parameters: Parameters) -> Levels:
        """The values of each group's codes."""
        scale = parameters["scale"]
        offset = parameters["offset"] if self.has_offset else torch.zeros_like(scale)
        return Levels(codebook_on(self, scale.device), scale, offset)

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """The tensors that are stored for uint8 codes [rows, columns]. Each has the rows along its first axis."""
        halves = {name: value.half().view(torch.int16) for name, value in parameters.items()}
        return {"codes": pack(codes, self.bits), **halves}

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        """The codes and parameters that `encode` was given."""
        parameters = {
            name: part.view(torch.float16).float() for name, part in tensors.items() if name != "codes"
        }
        return unpack(tensors["codes"], self.bits, columns), parameters

    def covering(self, low: Tensor, high: Tensor) -> Parameters:
        """The parameters under which the levels just span each group's range."""
        least, most = min(self.codebook()), max(self.codebook())
        if self.has_offset:
            low = self.constrained(high - low, low)[1]
            scale = (high - low) / (most - least)
            return self.parameters(*self.constrained(scale, low - scale * least))
        # The weight of the largest size goes to the codebook's longer end, whatever sign of scale that takes.
        largest, end = torch.where(high >= -low, high, low), max(least, most, key=abs)
        scale = largest.abs() / most if -least == most else largest / end
        return self.parameters(*self.constrained(scale, torch.zeros_like(scale)))

    def nearest(self, groups: Tensor, parameters: Parameters) -> Tensor:
        """The uint8 code of the level nearest to each weight of [rows, groups, size]."""
        codebook, scale, offset = self.levels(parameters)
        ascending, names = codebook.sort()
        place = (groups - offset[..., None]).div_(scale[..., None]).nan_to_num_(0)
        found = torch.bucketize(place, (ascending[1:] + ascending[:-1]) / 2, out_int32=True)
        return looked_up(names.to(torch.uint8), found)

    def values(self, codes: Tensor, parameters: Parameters) -> Tensor:
        """The float32 weights that codes [rows, groups, size] stand for. Gradients reach the parameters."""
        codebook, scale, offset = self.levels(parameters)
        scaled = looked_up(codebook, codes) * scale[..., None]
        return scaled + offset[..., None] if self.has_offset else scaled

    def matrix(self, codes: Tensor, parameters: Parameters) -> Tensor:
        """The same for codes [rows, columns]."""
        return self.values(grouped(codes, self.group_size), parameters).flatten(1)[:, : codes.shape[1]]

    def stored(self, columns: int, tensors: dict[str, Tensor], **options: Any) -> "CodedWeight":
        """The stored weight around what `encode` gave. A format with kernels returns a class that calls them."""
        return CodedWeight(self, columns, tensors)

    def row_bytes(self, columns: int) -> int:
        """What one row of this width takes."""
        ends = torch.zeros(1, -(-columns // (self.group_size or columns)), device="cpu")
        codes = torch.zeros(1, columns, dtype=torch.uint8, device="cpu")
        return sum(part.nbytes for part in self.encode(codes, self.covering(ends, ends)).values())


@functools.cache
def codebook_on(format: Format, device: torch.device) -> Tensor:
    """A format's codebook, which is uploaded once."""
    with torch.inference_mode(False):
        return torch.tensor(format.codebook(), dtype=torch.float32, device="cpu").to(device)


def looked_up(table: Tensor, places: Tensor) -> Tensor:
    """table[places], by the operation that is fastest for a short table."""
    return table.index_select(0, places.flatten().int()).view(places.shape)


_BY_COLUMN = ("column_scale", "column_places")


class CodedWeight(StoredWeight):
    """A matrix in a format's bytes, times a 16-bit scale for each column if it has a `column_scale`."""

    column_scale: Tensor | None
    column_places: Tensor | None
    """Each column's place among the codes, where a runtime's file has the columns in another order."""

    def __init__(self, format: Format, columns: int, tensors: dict[str, Tensor]) -> None:
        super().__init__(len(next(iter(tensors.values()))), columns, format.bits)
        self.format, self.group_size = format, min(format.group_size or columns, columns)
        for name, tensor in {**tensors, **{name: tensors.get(name) for name in _BY_COLUMN}}.items():
            self.register_buffer(name, tensor)

    @property
    def format_name(self) -> str | None:
        return getattr(self.format, "name", None)

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """A copy that holds other bytes of the same format."""
        other = copy.copy(self)
        other._buffers = self._buffers | tensors
        return other

    def scale_columns(self, scale: Tensor) -> None:
        """Multiplies each column by its float32 scale, rounded to 16 bits."""
        self.column_scale = encode_scale(scale)

    def decoded(self, rows: Tensor | slice = slice(None)) -> tuple[Tensor, Parameters]:
        """The codes and parameters of some rows."""
        tensors = {name: part[rows] for name, part in self.named_buffers() if name not in _BY_COLUMN}
        return self.format.decode(tensors, self.columns)

    def restore_rows(self, index: Tensor | slice) -> Tensor:
        return self.matrix_of(*self.decoded(index))

    def matrix_of(self, codes: Tensor, parameters: Parameters) -> Tensor:
        """The rows that these would stand for."""
        weight = self.format.matrix(codes, parameters)
        weight = weight if self.column_places is None else weight[:, self.column_places]
        return weight if self.column_scale is None else weight * decode_scale(self.column_scale)

    def restore_plain(self) -> Tensor:
        """The float32 matrix by torch's own operations, a part at a time. Every kernel is checked against it."""
        return self._by_parts(torch.float32)

    def _by_parts(self, dtype: torch.dtype) -> Tensor:
        device = next(self.buffers()).device
        step = max(1, (1 << (20 if device.type == "cpu" else 26)) // self.columns)
        if step >= self.rows:
            return narrowed(self.restore_rows(slice(None)), dtype).contiguous()
        weight = torch.empty(self.rows, self.columns, dtype=dtype, device=device)
        for start in range(0, self.rows, step):
            weight[start : start + step] = narrowed(self.restore_rows(slice(start, start + step)), dtype)
        return weight

    def restore(self) -> Tensor:
        return self.restore_plain()

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        return self._by_parts(dtype)
