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
from quant.formats.activations import WithRoundedInputs
from quant.formats.curved import CurvedFormat
from quant.formats.floats import FLOAT_FORMATS, FloatFormat, FloatWeight
from quant.formats.kernels.operands import operands
from quant.formats.packed import PackedFormat, PackedWeight
from quant.formats.torchao import AoWeight, Fp8Weight, Int4Weight, Int8Weight, Nf4Weight
from quant.formats.uniform import UniformFormat
from quant.models.kv_cache import quantize_cache, quantized_caches
from quant.models.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear, quantized_modules
from quant.stored import StoredWeight
from quant.targets.packed.layout import PackedLayout
from quant.targets.packed.manifest import FORMAT_VERSION, MANIFEST, TENSORS, Manifest, SavedWeight

_TORCHAO: dict[str, type[AoWeight]] = {
    cls.kernel: cls for cls in (Int4Weight, Int8Weight, Fp8Weight, Nf4Weight)
}
WEIGHTS_ONLY = (
    "the hf format holds weights alone, and this model also quantizes its activations or its KV cache; "
    "use the compressed-tensors or packed format"
)
_OF_THE_FORMAT = ("scale_dtype", "global_scale")
_KINDS = {QuantizedLinear: "linear", QuantizedEmbedding: "embedding", QuantizedExperts: "experts"}


def write_packed(model: Any, folder: Path) -> None:
    layout, weights = PackedLayout.of(model), {}
    narrow = layout.narrow_dtype() if model.dtype == torch.float32 else None
    tensors = {
        name: tensor.to(narrow) if narrow and tensor.is_floating_point() else tensor
        for name, tensor in layout.tensors.items()
    }
    for key, weight in layout.weights.items():
        weights[key], parts = _taken_apart(key, weight)
        tensors |= {f"{key}:{name}": part for name, part in parts.items()}
    manifest = Manifest.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "kind": "speech" if model.config.is_encoder_decoder else "text",
            "dtype": str(model.dtype).removeprefix("torch."),
            "layers": {
                path: {
                    "kind": _KINDS[type(layer)],
                    "transposed": layer.transposed,
                    "weights": layout.keys[path],
                }
                for path, layer in quantized_modules(model).items()
            },
            "weights": weights,
            "ties": layout.ties,
            "widened": narrow and str(narrow).removeprefix("torch."),
            "quantized_caches": list(quantized_caches(model)),
        }
    )
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, folder / TENSORS)
    (folder / MANIFEST).write_text(manifest.model_dump_json(exclude_defaults=True), encoding="utf-8")
    if model._auto_class is not None:  # it came with code of its own
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _taken_apart(key: str, weight: StoredWeight) -> tuple[SavedWeight, dict[str, Tensor]]:
    if isinstance(weight, WithRoundedInputs):
        saved, parts = _taken_apart(key, weight.weight)
        own = {name: part.clone() for name, part in weight.named_buffers(recurse=False)}
        return saved.model_copy(update={"activations": weight.number}), parts | own
    if type(weight) is PackedWeight:
        storage, parts = "packed", dict(weight.named_buffers())
    elif type(weight) is FloatWeight:
        storage, parts = weight.format.number, dict(weight.named_buffers())
    elif isinstance(weight, AoWeight):
        storage, parts = weight.kernel, weight.portable()
    else:
        raise InputError(
            f"{key} is stored as a {type(weight).__name__}, which the packed format cannot hold; "
            "the hf format takes any method"
        )
    fields = {name: getattr(weight, name) for name in ("rows", "columns", "bits", "group_size", "function")}
    fields |= {name: getattr(getattr(weight, "format", None), name, None) for name in _OF_THE_FORMAT}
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
        raise InputError(WEIGHTS_ONLY)


def put_together(saved: SavedWeight, parts: dict[str, Tensor], kernel: Kernel) -> StoredWeight:
    """The stored weight that was saved so, on the device of its parts."""
    if saved.activations:
        scale = parts.pop("input_scale", None)
        inner = put_together(saved.model_copy(update={"activations": None}), parts, kernel)
        return WithRoundedInputs(inner, saved.activations, scale)
    own = {name: value for name in _OF_THE_FORMAT if (value := getattr(saved, name))}
    if saved.storage in FLOAT_FORMATS:
        return _float_weight(saved, FLOAT_FORMATS[saved.storage](**own), parts)
    if saved.storage != "packed":
        cls = _TORCHAO[saved.storage]
        return cls.from_portable(saved.rows, saved.columns, saved.bits, saved.group_size, **parts)
    if saved.function is None:
        format: PackedFormat = UniformFormat(saved.bits, saved.group_size, has_offset="zero" in parts, **own)
    else:
        function_parts(saved.function)
        format = CurvedFormat(saved.bits, saved.group_size, function=saved.function)
    weight = PackedWeight(format, saved.columns, parts, kernel)
    operands(weight, weight.codes.device)
    return weight


def _float_weight(saved: SavedWeight, format: FloatFormat, parts: dict[str, Tensor]) -> StoredWeight:
    widths = {
        "codes": saved.columns * format.bits // 8,
        "scale": saved.columns // (format.group_size or saved.columns),
    }
    for name, width in widths.items():
        if parts[name].shape != (saved.rows, width):
            raise InputError(
                f"a weight's {name} should be {(saved.rows, width)}, not {tuple(parts[name].shape)}"
            )
    return format.stored(saved.columns, parts)
