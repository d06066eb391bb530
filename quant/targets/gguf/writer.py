"""Writing a GGUF file, one tensor at a time."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from quant.config.gguf_types import canonical_mix
from quant.errors import InputError
from quant.targets.gguf.arranging import arranged, picked
from quant.targets.gguf.description import GgufModel
from quant.targets.gguf.tensors import GgufTensor, data_bytes

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Reader = Callable[[GgufTensor], Tensor | np.ndarray]


def write_gguf(
    path: Path, description: GgufModel, types: Mapping[str, str], file_type: str, read: Reader
) -> None:
    """Writes a file of exactly `description.size(types)` bytes, which appears only once it is complete.

    `file_type` is the mix or floating-point type that llama.cpp shows for the file. `read` is called once for
    each parameter of each tensor, in order. For one that is stored in floating point, it gives the parameter as
    transformers holds it. For one in a block type, it gives uint8 [rows, bytes per row], with a row for each output
    of each expert in the order of transformers, and with the file's order of columns.
    """
    stored = list(zip(description.tensors, description.stored_types(types), strict=True))
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    writer = gguf.GGUFWriter(partial, description.layout.architecture)
    label = gguf.GGUFValue(_file_type(file_type), gguf.GGUFValueType.UINT32)
    writer.kv_data[0] = {**description.metadata, gguf.Keys.General.FILE_TYPE: label}
    for name, constant in description.constants.items():
        writer.add_tensor_info(name, constant.shape, constant.dtype, constant.nbytes)
    listed = [
        (tensor.name, tensor.shape, type_name, tensor.nbytes(type_name)) for tensor, type_name in stored
    ]
    listed += [(name, shape, kind, data_bytes(shape, kind)) for name, shape, kind, _ in description.carried]
    for name, shape, type_name, size in listed:
        # With any dtype but uint8, the writer takes the shape to count weights and not bytes.
        writer.add_tensor_info(name, shape, np.dtype("float32"), size, gguf.GGMLQuantizationType[type_name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for constant in description.constants.values():
            writer.write_tensor_data(constant)
        for tensor, type_name in stored:
            writer.write_tensor_data(_file_bytes(tensor, type_name, read))
        for each in description.carried:
            writer.write_tensor_data(each.data())
        writer.close()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        writer.close()


def _file_type(name: str) -> gguf.LlamaFileType:
    if name == "F32":
        return gguf.LlamaFileType.ALL_F32
    return gguf.LlamaFileType[f"MOSTLY_{name if name in _DTYPES else canonical_mix(name)}"]


def _file_bytes(tensor: GgufTensor, type_name: str, read: Reader) -> np.ndarray:
    """The tensor's data in llama.cpp's layout."""
    parts = (replace(tensor, parameter=name, others=()) for name in tensor.parameters)
    values = [torch.as_tensor(read(part)).detach().cpu() for part in parts]
    if type_name in _DTYPES:
        value = arranged(tensor, values).to(_DTYPES[type_name])
        if not value.isfinite().all():
            raise InputError(f"{tensor.parameter} has values that are not finite in {type_name}")
        return value.contiguous().view(torch.uint8).numpy()
    rows = math.prod(tensor.shape[:-1])
    width = tensor.nbytes(type_name) // rows
    for value in values:
        if value.dtype != torch.uint8 or value.shape[-1] != width:
            raise ValueError(
                f"{tensor.parameter} in {type_name} must be uint8 {[rows, width]}, "
                f"but it is {value.dtype} {list(value.shape)}"
            )
    return picked(tensor, [value.reshape(-1, width) for value in values]).contiguous().numpy()
