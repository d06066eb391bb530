"""The compressed-tensors format that vLLM serves, in its `pack-quantized` form."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quant.config import MethodConfig
from quant.errors import InputError
from quant.export.hf import plain_copy
from quant.export.parts import QuantizedModule, quantized_modules, unquantized
from quant.formats.packed import PackedWeight
from quant.formats.torchao import Int8Weight
from quant.models.modules import QuantizedLinear
from quant.packing import decode_scale, pack, unpack

_NOT_UNIFORM = {"comb", "awq", "hqq", "nf4", "fp8"}


class _Uniform(NamedTuple):
    """weight = scale · (code − zero), with unsigned codes. No zero stands for the middle code."""

    bits: int
    group_size: int
    codes: Tensor
    scale: Tensor
    zero: Tensor | None


def _refusal(cause: str) -> InputError:
    return InputError(
        "compressed-tensors holds linear layers with evenly spaced levels and whole zero points, all at 4 or "
        f"all at 8 bits, but {cause}; the packed and hf formats can hold this model"
    )


def check_method(method: MethodConfig) -> None:
    """Refuses what is sure to be refused once it has been quantized."""
    if method.method in _NOT_UNIFORM or (method.method, method.bits) == ("ao_woq", 4):
        raise _refusal(f"{method.label} does not store its weights so")
    if method.column_scales:
        raise _refusal("this trial has column scales")
    if method.bits not in (4, 8, None):
        raise _refusal(f"this trial has {method.bits} bits")


def write_compressed(model: Any, folder: Path) -> None:
    layers = {path: _uniform(path, layer) for path, layer in quantized_modules(model).items()}
    scheme = _scheme(layers)
    plain = plain_copy(model, unquantized(model))
    for path, layer in layers.items():
        module = plain.get_submodule(path)
        if type(module) is not nn.Linear:
            raise _refusal(f"{path} is a {type(module).__name__}")
        module.register_buffer("weight_shape", torch.tensor(module.weight.shape))
        del module.weight
        module.register_buffer("weight_packed", _words(layer.codes, layer.bits))
        module.register_buffer("weight_scale", layer.scale.to("cpu", model.dtype, copy=True))
        if layer.zero is not None:  # packed down the rows
            module.register_buffer("weight_zero_point", _words(layer.zero.T, layer.bits).T.contiguous())
    linears = [path for path, module in plain.named_modules() if isinstance(module, nn.Linear)]
    plain.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme, "format": "pack-quantized"}},
        "ignore": [path for path in linears if path not in layers],
    }
    plain.save_pretrained(folder)


def _uniform(path: str, layer: QuantizedModule) -> _Uniform:
    if not isinstance(layer, QuantizedLinear) or layer.transposed:
        raise _refusal(f"{path} is not an nn.Linear")
    weight: Any = layer.stored
    if isinstance(weight, Int8Weight):
        codes, scale, _ = map(weight.get_buffer, weight.parts)
        return _Uniform(8, weight.group_size, (codes.short() + 128).to(torch.uint8), scale, None)
    if type(weight) is not PackedWeight or weight.function is not None:
        raise _refusal(f"{path} is not stored so")
    if weight.column_scale is not None:
        raise _refusal(f"{path} has column scales")
    codes = unpack(weight.codes, weight.bits, weight.columns)
    return _Uniform(weight.bits, weight.group_size, codes, decode_scale(weight.scale), weight.zero)


def _scheme(layers: dict[str, _Uniform]) -> dict[str, Any]:
    first = next(iter(layers.values()))
    size = next((layer.group_size for layer in layers.values() if layer.scale.shape[1] > 1), None)
    for path, layer in layers.items():
        columns = layer.codes.shape[1]
        if layer.bits not in (4, 8):
            raise _refusal(f"{path} has {layer.bits} bits")
        if size is not None and columns % size:
            raise _refusal(f"groups of {size} do not divide the {columns} inputs of {path}")
        if (layer.bits, layer.group_size, layer.zero is None) != (
            first.bits,
            size or columns,
            first.zero is None,
        ):
            raise _refusal(f"{path} is stored unlike the first layer")
    return {
        "num_bits": first.bits,
        "type": "int",
        "symmetric": first.zero is None,
        "strategy": "channel" if size is None else "group",
        "group_size": size,
        "dynamic": False,
    }


def _words(codes: Tensor, bits: int) -> Tensor:
    """The library packs a row into int32s from the low bits up, which is our own stream of bytes."""
    codes = codes.clone(memory_format=torch.contiguous_format)
    return pack(codes, bits).view(torch.int32)[:, : -(-codes.shape[1] * bits // 32)].cpu().contiguous()
