"""Stored weights as the schemes and the tensors of compressed-tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quant.formats.activations import WithRoundedInputs, unwrapped
from quant.formats.floats import FloatWeight
from quant.formats.packed import PackedWeight
from quant.formats.torchao import Fp8Weight, Int8Weight
from quant.formats.uniform import UniformFormat
from quant.packing import decode_scale, pack
from quant.stored import StoredWeight, narrowed
from quant.targets.compressed.schemes import Scheme
from quant.targets.safetensors_file import Shapes


def scheme_of(stored: StoredWeight) -> Scheme | None:
    """None for a weight that compressed-tensors has no scheme for, such as one on a curve or with column scales."""
    if isinstance(stored, WithRoundedInputs):
        scheme = scheme_of(stored.weight)
        return scheme and replace(scheme, activations=stored.number, static=stored.input_scale is not None)
    if getattr(stored, "column_scale", None) is not None:
        return None
    if isinstance(stored, FloatWeight):
        return Scheme(stored.format.number, stored.bits, stored.format.group_size)
    if isinstance(stored, Fp8Weight):
        return Scheme("fp8", 8)
    if isinstance(stored, Int8Weight) or (
        isinstance(stored, PackedWeight) and isinstance(stored.format, UniformFormat)
    ):
        size = stored.group_size if stored.group_size < stored.columns else None
        return Scheme("int", stored.bits, size, getattr(stored, "zero", None) is None)
    return None


def has_exact_scales(stored: StoredWeight, dtype: torch.dtype) -> bool:
    """Whether a checkpoint of this type holds the weight's scales as they are."""
    weight = unwrapped(stored)
    if dtype == torch.float32 or isinstance(weight, FloatWeight):
        return True
    if isinstance(weight, PackedWeight):
        return dtype == torch.float16 or getattr(weight.format, "scale_dtype", None) is not None
    return False  # torchao's are float32


def shapes(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> Shapes:
    """The type and shape of each tensor that `tensors` gives."""
    groups = columns // (scheme.group_size or columns)
    found: Shapes = {"weight_scale": (dtype, (rows, groups))}
    if scheme.container == "pack-quantized":
        found["weight_packed"] = torch.int32, (rows, -(-columns * scheme.bits // 32))
        found["weight_shape"] = torch.int64, (2,)
        if not scheme.symmetric:
            found["weight_zero_point"] = torch.int32, (-(-rows * scheme.bits // 32), groups)
    elif scheme.bits == 8:
        found["weight"] = torch.int8 if scheme.number == "int" else torch.float8_e4m3fn, (rows, columns)
    else:
        found["weight_packed"] = torch.uint8, (rows, columns // 2)
        found["weight_scale"] = torch.uint8, (rows, groups)
    if scheme.number == "nvfp4":
        found["weight_scale"] = torch.float8_e4m3fn, (rows, groups)
        found["weight_global_scale"] = torch.float32, (1,)
    if scheme.activations == "nvfp4":
        found["input_global_scale"] = torch.float32, (1,)
    elif scheme.static:
        found["input_scale"] = dtype, (1,)
    return found


def tensors(stored: StoredWeight, scheme: Scheme, rows: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Some rows of a weight as a layer of the checkpoint, in host memory."""
    weight: Any = unwrapped(stored)
    parts = {name: part.cpu() for name, part in weight.named_buffers()}
    codes = parts["qdata" if "qdata" in parts else "codes"].view(torch.uint8).index_select(0, rows)
    scale = parts["scale"].index_select(0, rows)
    if isinstance(weight, PackedWeight):
        scale = decode_scale(scale)
    elif isinstance(weight, Int8Weight):
        codes = codes + 128
    elif isinstance(weight, FloatWeight) and scheme.bits == 8:
        scale = weight.format.scales(scale)

    found = {"weight_scale": narrowed(scale, dtype) if scale.is_floating_point() else scale}
    if scheme.container == "pack-quantized":
        found["weight_packed"] = _words(codes, weight.columns * scheme.bits)
        found["weight_shape"] = torch.tensor([len(rows), weight.columns])
        if not scheme.symmetric:  # packed down the rows
            zeros = pack(parts["zero"][rows].T.contiguous(), scheme.bits)
            found["weight_zero_point"] = _words(zeros, len(rows) * scheme.bits).T
    elif scheme.bits == 8:
        codes = codes[:, : weight.columns]
        found["weight"] = (
            (codes - 128).view(torch.int8) if scheme.number == "int" else codes.view(torch.float8_e4m3fn)
        )
    else:
        found["weight_packed"] = codes
    if scheme.number == "nvfp4":
        found["weight_scale"] = scale.view(torch.float8_e4m3fn)
        found["weight_global_scale"] = torch.tensor([weight.format.global_scale])
    if isinstance(stored, WithRoundedInputs) and (static := stored.static_scale) is not None:
        name, kind = (
            ("input_global_scale", torch.float32) if stored.number == "nvfp4" else ("input_scale", dtype)
        )
        found[name] = static.to("cpu", kind, copy=True)
    return {name: tensor.contiguous() for name, tensor in found.items()}


def _words(packed: Tensor, row_bits: int) -> Tensor:
    """The library packs a row into int32s from the low bits up, which is our own stream with other padding."""
    count = -(-row_bits // 32)
    if missing := 4 * count - packed.shape[1]:
        packed = torch.nn.functional.pad(packed, (0, missing))
    return packed.flatten().view(torch.int32).view(-1, count)
