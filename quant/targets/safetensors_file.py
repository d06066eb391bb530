"""The size of a safetensors file, from the names, types and shapes of its tensors."""

import json
import math

import torch

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]

# In the order in which the library lays them out.
_NAMES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def safetensors_bytes(shapes: Shapes, metadata: dict[str, str] | None = None) -> int:
    """Its header and its data."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    ranks, end = {dtype: rank for rank, dtype in enumerate(_NAMES)}, 0
    for name, (dtype, shape) in sorted(shapes.items(), key=lambda item: (ranks.get(item[1][0], 0), item[0])):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _NAMES.get(dtype, "F32"), "shape": shape, "data_offsets": [start, end]}
    length = len(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())
    return 8 + length + -length % 8 + end
