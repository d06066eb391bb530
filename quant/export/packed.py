"""The packed format: each stored weight's tensors as they are held, in safetensors."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from quant.config import Kernel
from quant.config.functions import parts as function_parts
from quant.errors import InputError
from quant.export.manifest import FORMAT_VERSION, MANIFEST, TENSORS, Manifest, SavedLayer, SavedWeight
from quant.export.parts import quantized_modules, stored_in, unquantized
from quant.formats.activations import WithRoundedInputs
from quant.formats.curved import CurvedFormat
from quant.formats.kernels.operands import operands
from quant.formats.packed import PackedFormat, PackedWeight
from quant.formats.torchao import AoWeight, Fp8Weight, Int4Weight, Int8Weight, Nf4Weight
from quant.formats.uniform import UniformFormat
from quant.models.kv_cache import quantize_cache, quantized_caches
from quant.models.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from quant.stored import StoredWeight

_TORCHAO: dict[str, type[AoWeight]] = {
    cls.kernel: cls for cls in (Int4Weight, Int8Weight, Fp8Weight, Nf4Weight)
}
_KINDS = {QuantizedLinear: "linear", QuantizedEmbedding: "embedding", QuantizedExperts: "experts"}


def write_packed(model: Any, folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    layers, weights, ties = {}, {}, {}
    keys: dict[int, str] = {}
    for path, layer in quantized_modules(model).items():
        stored = stored_in(layer)
        for index, weight in enumerate(stored):
            key = keys.setdefault(
                id(weight), f"{path}.{index}" if isinstance(layer, QuantizedExperts) else path
            )
            if key not in weights:
                weights[key], parts = _taken_apart(key, weight)
                tensors |= {f"{key}:{name}": part for name, part in parts.items()}
        own = [keys[id(weight)] for weight in stored]
        layers[path] = SavedLayer.model_validate(
            {"kind": _KINDS[type(layer)], "transposed": layer.transposed, "weights": own}
        )
    for name, tensor in unquantized(model).items():
        if (first := keys.setdefault(id(tensor), name)) == name:
            tensors[name] = tensor
        else:
            ties[name] = first

    dtype = str(model.dtype).removeprefix("torch.")
    kind = "speech" if model.config.is_encoder_decoder else "text"
    content = {"kind": kind, "dtype": dtype, "layers": layers, "weights": weights, "ties": ties}
    manifest = Manifest.model_validate({"format_version": FORMAT_VERSION, **content})
    save_file(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, folder / TENSORS
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(exclude_defaults=True), encoding="utf-8")
    if model._auto_class is not None:  # it came with code of its own
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _taken_apart(key: str, weight: StoredWeight) -> tuple[SavedWeight, dict[str, Tensor]]:
    if type(weight) is PackedWeight:
        storage, parts = "packed", dict(weight.named_buffers())
    elif isinstance(weight, AoWeight):
        storage, parts = weight.kernel, weight.portable()
    else:
        raise InputError(
            f"{key} is stored as a {type(weight).__name__}, which the packed format cannot hold; "
            "the hf format takes any method"
        )
    fields = {name: getattr(weight, name) for name in SavedWeight.model_fields if name != "storage"}
    return SavedWeight.model_validate({"storage": storage, **fields}), parts


def prepare_unquantized(model: Any, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """Gives the saved tensors their type in the model, and the model a place for the scales of its cache."""
    for path in manifest.quantized_caches:
        quantize_cache(model.get_submodule(path))
    if manifest.widened:
        narrow = getattr(torch, manifest.widened)
        tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.dtype == narrow}


def require_weights_only(model: Any) -> None:
    """Refuses a model that its restored weights alone would not reproduce."""
    if quantized_caches(model) or any(isinstance(module, WithRoundedInputs) for module in model.modules()):
        raise InputError(
            "the hf format holds weights alone, and this model also quantizes its activations or its KV cache; "
            "use the compressed-tensors or packed format"
        )


def put_together(saved: SavedWeight, parts: dict[str, Tensor], kernel: Kernel) -> StoredWeight:
    """The stored weight that was saved so, on the device of its parts."""
    if saved.storage != "packed":
        cls = _TORCHAO[saved.storage]
        return cls.from_portable(saved.rows, saved.columns, saved.bits, saved.group_size, **parts)
    if saved.function is None:
        format: PackedFormat = UniformFormat(saved.bits, saved.group_size, has_offset="zero" in parts)
    else:
        function_parts(saved.function)
        format = CurvedFormat(saved.bits, saved.group_size, function=saved.function)
    weight = PackedWeight(format, saved.columns, parts, kernel)
    operands(weight, weight.codes.device)
    return weight
