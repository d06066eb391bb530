"""The tensors of a GGUF file, and how each is made of a model's parameters. It imports no torch."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gguf
import numpy as np

from quant.config.gguf_types import BLOCK_TYPES
from quant.errors import InputError
from quant.targets.gguf.mixes import FLOAT_TYPES

_BLOCKS = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] for name in BLOCK_TYPES + FLOAT_TYPES}
# llama-quantize leaves the matrices with these words in their names as they are.
_NEVER_QUANTIZED = (
    *("_norm.", "ffn_gate_inp.", "position_embd", "token_types", "conv", "altup", "laurel"),
    *("per_layer_model_proj", "time_mix_", "attn_rel_b"),
)


class Change(NamedTuple):
    """What llama.cpp wants done to a parameter's values, and the way back. Both take torch's tensors."""

    applied: Callable[[Any], Any]
    undone: Callable[[Any], Any]


PLUS_ONE = Change(lambda x: x + 1, lambda x: x - 1)
NEGATIVE_EXP = Change(lambda x: -x.exp(), lambda x: (-x).log())


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """A tensor whose rows are rows of the model's parameters. The experts of a parameter lie one under the other."""

    name: str
    parameter: str  # its name in the transformers model
    shape: tuple[int, ...]  # ([experts,] rows, columns), with a row for each output or token; or a vector's
    quantized: bool  # whether it can have a block type
    transposed: bool = False  # whether transformers holds it as (columns, rows), as Conv1D does
    rows: np.ndarray | None = field(default=None, repr=False)  # the parameter's row for each of the file's
    columns: np.ndarray | None = field(default=None, repr=False)  # likewise; None is all, in their order
    others: tuple[str, ...] = ()  # the parameters whose rows follow the first one's, where it joins several
    change: Change | None = None
    float_type: str = "F32"  # its type, unless it is `quantized`

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.parameter, *self.others

    @property
    def width(self) -> int:
        """The length of a row. In a vector or a bias, each number is a row."""
        return 1 if len(self.shape) == 1 or self.name.endswith(".bias") else self.shape[-1]

    def row_order(self) -> np.ndarray:
        return np.arange(math.prod(self.shape) // self.width) if self.rows is None else self.rows

    def nbytes(self, type_name: str) -> int:
        """The size of its data in a type, without padding."""
        if type_name not in _BLOCKS:
            raise InputError(f"{type_name!r} is not a GGUF tensor type; choose from {', '.join(_BLOCKS)}")
        if self.shape[-1] % (weights := _BLOCKS[type_name][0]):
            raise InputError(
                f"{self.parameter} cannot be stored as {type_name}: "
                f"blocks of {weights} do not divide its width of {self.shape[-1]}"
            )
        return data_bytes(self.shape, type_name)


class Carried(NamedTuple):
    """A tensor that no trial changes. It comes from a template, or from a checkpoint's head for drafts."""

    name: str
    shape: tuple[int, ...]
    type_name: str
    data: Callable[[], np.ndarray]
    """Gives it in that type."""


def data_bytes(shape: tuple[int, ...], type_name: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // weights * size


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Whether llama-quantize would give a tensor a block type."""
    is_matrix = math.prod(shape[:-1]) > 1 and name.endswith(".weight")
    return is_matrix and not any(word in name for word in _NEVER_QUANTIZED)


def block_of(name: str) -> int | None:
    """The number of the block that a tensor or a parameter belongs to."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


def by_parameter(tensors: Iterable[GgufTensor]) -> dict[str, list[GgufTensor]]:
    """The tensors that hold each parameter's rows."""
    found: dict[str, list[GgufTensor]] = {}
    for tensor in tensors:
        for parameter in tensor.parameters:
            found.setdefault(parameter, []).append(tensor)
    return found


def put_back(
    target: np.ndarray, parameter: str, tensor: GgufTensor, data: np.ndarray, row_counts: Mapping[str, int]
) -> None:
    """Copies the parameter's rows from a tensor's data to their places in `target`, which has a row for each."""
    before = tensor.parameters[: tensor.parameters.index(parameter)]
    places = tensor.row_order() - sum(row_counts[name] for name in before)
    own = (places >= 0) & (places < len(target))
    rows = data.reshape(len(places), -1)
    target[places[own]] = rows if own.all() else rows[own]
