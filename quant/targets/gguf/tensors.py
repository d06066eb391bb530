"""A model's parameters under their GGUF names, in llama.cpp's layout."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from quant.config.gguf_types import BLOCK_TYPES
from quant.errors import InputError
from quant.targets.gguf.architectures import Architecture, Config, key_value_heads, refusal
from quant.targets.gguf.mixes import FLOAT_TYPES

_BLOCKS = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] for name in BLOCK_TYPES + FLOAT_TYPES}


@dataclass(frozen=True)
class GgufTensor:
    """One parameter of the model, as the file holds it."""

    name: str
    parameter: str  # its name in the transformers model
    shape: tuple[int, ...]  # (rows, columns), with a row for each output or token; a vector has one number
    quantized: bool  # whether llama.cpp quantizes it; the others are always float32
    transposed: bool = False  # whether transformers holds it as (columns, rows), as Conv1D does
    permuted_heads: int = 0  # the number of heads within which the rows are reordered, if they are

    def row_order(self) -> np.ndarray | None:
        """For each row of the file, the row of transformers that it holds. None if they are in the same order."""
        if not self.permuted_heads:
            return None
        return np.arange(self.shape[0]).reshape(self.permuted_heads, 2, -1).swapaxes(1, 2).ravel()

    def nbytes(self, type_name: str) -> int:
        """The size of its data in a type, without padding."""
        if type_name not in _BLOCKS:
            raise InputError(f"{type_name!r} is not a GGUF tensor type; choose from {', '.join(_BLOCKS)}")
        weights, size = _BLOCKS[type_name]
        if self.shape[-1] % weights:
            raise InputError(
                f"{self.parameter} cannot be stored as {type_name}: "
                f"blocks of {weights} do not divide its width of {self.shape[-1]}"
            )
        return math.prod(self.shape) // weights * size


def list_tensors(model: Any, architecture: Architecture, config: Config) -> tuple[GgufTensor, ...]:
    """Every parameter once, so a head that is tied to the embedding has no tensor of its own."""
    names = gguf.get_tensor_name_map(architecture.arch, config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"], "attn_k": key_value_heads(config)}
    tensors = []
    for parameter, value in model.named_parameters():
        name = names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise refusal(f"llama.cpp's {architecture.title} has no place for its parameter {parameter}")
        role = name.split(".")[-2]
        module = model.get_submodule(parameter.rpartition(".")[0])
        transposed = value.ndim == 2 and type(module).__name__ == "Conv1D"
        tensors.append(
            GgufTensor(
                name,
                parameter,
                shape=tuple(value.shape)[:: -1 if transposed else 1],
                quantized=value.ndim == 2 and role != "position_embd",
                transposed=transposed,
                permuted_heads=heads.get(role, 0) if architecture.interleaved_rope else 0,
            )
        )
    listed = {tensor.parameter for tensor in tensors}
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        is_leaf = next(module.children(), None) is None
        if is_leaf and module is not head and module.state_dict() and f"{path}.weight" not in listed:
            raise refusal(
                f"its layer {path} has no weight of its own, as happens when it is already quantized"
            )
    return tuple(tensors)
