"""What all of llama.cpp's block types share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from quant.formats.base import CodedWeight, Format
from quant.stored import SIMULATED


@dataclass(frozen=True, kw_only=True)
class GgufFormat(Format):
    """A row is held in `blocks`, as exactly the bytes that a GGUF file holds for it."""

    name: str
    entries: Sequence[float]
    block: int = 32
    coarse = ("scales", "mins")

    def codebook(self) -> Sequence[float]:
        return self.entries

    def stored(self, columns: int, tensors: dict[str, Tensor], **options: Any) -> CodedWeight:
        weight = CodedWeight(self, columns, tensors)
        weight.kernel = SIMULATED
        return weight
