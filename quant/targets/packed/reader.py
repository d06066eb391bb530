"""Loads a packed checkpoint."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from quant.config import Kernel
from quant.errors import DeviceError, InputError, suggest
from quant.models.kv_cache import quantize_cache
from quant.models.layers import Layer
from quant.models.loading import auto_class, loading_errors
from quant.models.modules import quantized_modules, unquantized
from quant.models.parts import fill, without_weights
from quant.models.swap import install
from quant.stored import StoredWeight
from quant.targets.packed.manifest import TENSORS, Manifest, read_manifest
from quant.targets.packed.weights import put_together


def load_quantized(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    kernel: Kernel = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """Loads a packed export as a transformers model. Its quantized layers never exist in full precision.

    Args:
        folder: A folder that `quantsweep export` or `save_quantized` wrote.
        device: Where the model runs.
        kernel: How packed weights are multiplied. It takes the values of `eval.kernel` in a spec.
        trust_remote_code: Lets a model that came with code of its own run it.
    """
    path, device = Path(folder).expanduser(), torch.device(device)
    if kernel not in get_args(Kernel):
        raise InputError(f"unknown kernel {kernel!r}; {suggest(kernel, get_args(Kernel))}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} finds no CUDA device")
    if kernel == "triton" and device.type != "cuda":
        raise DeviceError("the triton kernel needs device='cuda'")
    manifest = read_manifest(path)
    model = _skeleton(path, manifest, trust_remote_code)
    try:
        tensors = load_file(path / TENSORS, device=str(device))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path / TENSORS} is missing, damaged or incomplete: {error}") from error
    try:
        install(model, _stored_weights(model, manifest, tensors, kernel))
        _fill_unquantized(model, manifest, tensors)
    except (AttributeError, IndexError, KeyError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} does not fit the model that its config.json describes: {cause}") from error
    for layer in quantized_modules(model).values():
        layer.like = torch.empty(0, dtype=getattr(torch, manifest.dtype), device=device)
    return model.to(device).eval()


def _skeleton(folder: Path, manifest: Manifest, trust: bool) -> Any:
    dtype = getattr(torch, manifest.dtype)
    with loading_errors(f"cannot build the model in {folder}", "pass trust_remote_code=True"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        auto = auto_class(manifest.kind, config, whole=True)
        with without_weights():
            model = auto.from_config(config, dtype=dtype, trust_remote_code=trust)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _stored_weights(
    model: Any, manifest: Manifest, tensors: dict[str, Tensor], kernel: Kernel
) -> dict[Layer, StoredWeight]:
    """Builds each layer's stored weight, and removes the parts that it used from `tensors`."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in [name for name in tensors if ":" in name]:
        key, _, part = name.rpartition(":")
        parts[key][part] = tensors.pop(name)
    weights = {key: put_together(saved, parts.pop(key), kernel) for key, saved in manifest.weights.items()}
    placed = {}
    for path, saved in manifest.layers.items():
        fused = saved.kind == "experts"
        if len(saved.weights) != (len(model.get_parameter(path)) if fused else 1):
            raise InputError(f"{path} has {len(saved.weights)} matrices")
        for index, key in enumerate(saved.weights):
            weight = weights[key]
            layer = Layer(
                key, path, saved.kind, weight.rows, weight.columns, saved.transposed, index if fused else None
            )
            if (expected := tuple(layer.matrix(model).shape)) != (weight.rows, weight.columns):
                raise InputError(f"{key} is {(weight.rows, weight.columns)}, not {expected}")
            placed[layer] = weight
    return placed


def _fill_unquantized(model: Any, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    for path in manifest.quantized_caches:  # it makes a place for their scales
        quantize_cache(model.get_submodule(path))
    if manifest.widened:
        narrow = getattr(torch, manifest.widened)
        tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.dtype == narrow}
    tensors |= {name: tensors[first] for name, first in manifest.ties.items()}
    expected = unquantized(model)
    for name, empty in expected.items():
        if tensors[name].shape != empty.shape:
            raise InputError(f"{name} is {tuple(tensors[name].shape)}, not {tuple(empty.shape)}")
    if extra := sorted(tensors.keys() - expected.keys()):
        raise InputError(f"there is no place for {extra[0]}")
    fill(model, tensors)
