"""Decodes the weights of a compressed-tensors checkpoint, with that library's own decoders."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_name
from torch import Tensor, nn

from quant.errors import InputError, UnsupportedError
from quant.models.foreign import quantization_config

TABLE = re.compile(r"(embed|wte|wpe)[^.]*$")


def read_schemes(folder: Path) -> Any:
    """A checkpoint's `quantization_config`, as the library's own class."""
    raw = copy.deepcopy(quantization_config(folder))
    if raw.get("transform_config"):
        raise UnsupportedError(f"the checkpoint {folder} rotates its weights, which cannot be simulated here")
    if (raw.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError(f"the checkpoint {folder} is stored sparse, which cannot be decoded here")
    for group in (raw.get("config_groups") or {}).values():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            group["weights"].pop("actorder", None)  # `weight_g_idx` holds all that it changes
    known = {key: value for key, value in raw.items() if key in QuantizationConfig.model_fields}
    try:
        return QuantizationConfig.model_validate({"config_groups": {}, **known})
    except ValueError as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"the checkpoint {folder} has an invalid `quantization_config`: {cause}") from None


def module_scheme(config: Any, name: str, quantized: bool) -> Any:
    """The scheme that names a module most exactly: by its name, then by a pattern, then by its class."""
    if not quantized:
        return None
    targets = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    named = sorted((t for t in targets if match_name(name, t)), key=lambda t: (t.startswith("re:"), t))
    classes = ["Embedding", "Linear"] if TABLE.search(name) else ["Linear"]
    return next((targets[target] for target in [*named, *classes] if target in targets), None)


def decompressed(stored: dict[str, Tensor], scheme: Any, format: str) -> Tensor:
    """A module's weight, from its stored parts."""
    weight, scale = stored.get("weight"), stored["weight_scale"]
    if scale.dtype in (torch.bfloat16, torch.float16):  # so that the products are not rounded
        stored = stored | {"weight_scale": (scale := scale.float())}
    if weight is not None and weight.element_size() > 1:  # it was saved before it was rounded
        from compressed_tensors.quantization.lifecycle.forward import fake_quantize

        zero, outer = stored.get("weight_zero_point"), stored.get("weight_global_scale")
        return fake_quantize(weight.float(), scale.float(), zero, scheme.weights, global_scale=outer)
    format = scheme.format or (
        infer_module_format(nn.Linear, scheme) if format == "mixed-precision" else format
    )
    decoder = BaseCompressor.get_value_from_registry(getattr(format, "value", format))
    if (groups := stored.get("weight_g_idx")) is None:
        return decoder.decompress(stored, scheme)["weight"]
    # The library no longer reads groups that are not runs of columns, so it gives only the codes and zero points.
    unit = stored | {"weight_scale": torch.ones_like(scale)}
    symmetric = scheme.model_copy(update={"weights": scheme.weights.model_copy(update={"symmetric": True})})
    codes = decoder.decompress({k: v for k, v in unit.items() if k != "weight_zero_point"}, symmetric)[
        "weight"
    ]
    zero = (codes - decoder.decompress(unit, scheme)["weight"])[:, :: scheme.weights.group_size]
    return (codes - zero[:, groups.long()]) * scale[:, groups.long()]
