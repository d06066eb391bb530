"""From the values of parameters to those of the file's tensors, and back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quant.targets.gguf.tensors import GgufTensor, put_back


def as_rows(value: Tensor, transposed: bool, width: int) -> Tensor:
    """A parameter as [rows, width], with its experts one under the other."""
    return (value.mT if transposed else value).reshape(-1, width)


def picked(tensor: GgufTensor, parts: Sequence[Tensor]) -> Tensor:
    """The tensor's rows, from those of its parameters. They may be values, or the bytes of blocks."""
    rows = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return rows if tensor.rows is None else rows[torch.from_numpy(tensor.rows)]


def arranged(tensor: GgufTensor, values: Sequence[Tensor]) -> Tensor:
    """The tensor, from its parameters as transformers holds them."""
    rows = picked(tensor, [as_rows(value, tensor.transposed, tensor.width) for value in values])
    if tensor.columns is not None:
        rows = rows[:, torch.from_numpy(tensor.columns)]
    return (tensor.change.applied(rows.float()) if tensor.change else rows).reshape(tensor.shape)


def restored(tensors: Sequence[GgufTensor], values: Sequence[np.ndarray], shape: Sequence[int]) -> Tensor:
    """A parameter of this shape, from the float32 values of the tensors that it alone was parted into."""
    first = tensors[0]
    rows = np.empty((int(np.prod(shape)) // first.width, first.width), np.float32)
    for tensor, data in zip(tensors, values, strict=True):
        put_back(rows, first.parameter, tensor, data, {})
    value = torch.from_numpy(rows if first.columns is None else rows[:, first.columns.argsort()])
    value = first.change.undone(value) if first.change else value
    return value.view(*shape[:-2], shape[-1], shape[-2]).mT if first.transposed else value.reshape(*shape)
