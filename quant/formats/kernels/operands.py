"""Checks the tensors of a packed weight before a kernel is given their bare addresses."""

from typing import Protocol

import torch
from torch import Tensor

from quant.config import Kernel
from quant.errors import InputError


class Packed(Protocol):
    """What the kernels read of a `quant.formats.packed.PackedWeight`."""

    rows: int
    columns: int
    bits: int
    group_size: int
    function: str | None
    kernel: str
    kernel_choice: Kernel
    codes: Tensor
    _buffers: dict[str, Tensor | None]

    def restore_plain(self) -> Tensor: ...

    def restore_rows(self, index: Tensor) -> Tensor: ...


def operands(
    weight: Packed, device: torch.device, x: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor | None]:
    """Returns the codes, the scales, the zero points or forms, and the column scales as contiguous tensors."""
    rows, columns, size = weight.rows, weight.columns, weight.group_size
    if size % 8 and size != columns:
        raise InputError(f"a packed weight's group size is a multiple of 8 or its whole width, not {size}")
    if x is not None and x.shape[-1] != columns:
        raise InputError(f"a layer with {columns} inputs was given {x.shape[-1]}")
    if bias is not None and (bias.shape != (rows,) or bias.device != device):
        raise InputError(
            f"a layer with {rows} outputs on {device} has a bias {tuple(bias.shape)} on {bias.device}"
        )
    groups = -(-columns // size)
    curved = weight.function is not None
    found: list[Tensor | None] = []
    for name, dtype, shape, needed in (
        ("codes", torch.uint8, (rows, -(-columns // 8) * weight.bits), True),
        ("scale", torch.int16, (rows, groups), True),
        ("form", torch.int16, (rows, groups, 3), True)
        if curved
        else ("zero", torch.uint8, (rows, groups), False),
        ("column_scale", torch.int16, (columns,), False),
    ):
        tensor = weight._buffers[name]  # an attribute lookup costs as much as a small layer's product
        if tensor is None and not needed:
            found.append(tensor)
        elif (
            tensor is not None and tensor.shape == shape and tensor.dtype is dtype and tensor.device == device
        ):
            found.append(tensor.contiguous())
        else:
            actual = tensor if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
            raise InputError(f"a packed weight's {name} should be {dtype} {shape} on {device}, not {actual}")
    return found
